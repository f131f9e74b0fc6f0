//! Backend servers that answer each request with their name.

use std::{
    io::{self, BufRead, BufReader, Write},
    net::{Shutdown, SocketAddr, TcpStream, UdpSocket},
    sync::{Arc, Mutex},
    thread::{self, JoinHandle},
};

use rustix::net::sockopt::set_socket_recv_buffer_size_force;
use socket2::{Domain, SockRef, Socket, Type};

use crate::{Host, at, has_ipv6};

/// The default buffer overflows in a burst of a few hundred datagrams. The agent would rightly
/// degrade a server that loses requests in that way.
const UDP_RECEIVE_BUFFER: usize = 16 << 20;

/// Serves HTTP and UDP on one port, over IPv4 and IPv6, until it is dropped.
pub struct Server {
    sockets: [Socket; 2],
    threads: Vec<JoinHandle<()>>,
    heard: Arc<Mutex<Vec<SocketAddr>>>,
    answer: Arc<Mutex<String>>,
}

impl Host {
    /// Starts a server that answers with this host's name.
    pub fn serve(&self, port: u16) -> Server {
        self.serve_as(port, &self.name)
    }

    pub fn serve_as(&self, port: u16, answer: &str) -> Server {
        let mut any = at(if has_ipv6() { "[::]:0" } else { "0.0.0.0:0" });
        any.set_port(port);
        let sockets = [Type::STREAM, Type::DGRAM].map(|kind| {
            let socket = self.socket(Domain::for_address(any), kind);
            socket.set_reuse_address(true).unwrap();
            socket.bind(&any.into()).unwrap();
            socket
        });
        sockets[0].listen(1024).unwrap();
        set_socket_recv_buffer_size_force(&sockets[1], UDP_RECEIVE_BUFFER).unwrap();
        let [listener, datagrams] = sockets.each_ref().map(|socket| socket.try_clone().unwrap());
        let heard = Arc::default();
        let answer = Arc::new(Mutex::new(answer.to_string()));
        let for_streams = answer.clone();
        let threads = vec![
            thread::spawn({
                let (answer, heard) = (answer.clone(), Arc::clone(&heard));
                move || answer_datagrams(&datagrams.into(), &answer, &heard)
            }),
            thread::spawn(move || {
                while let Ok((stream, _)) = listener.accept() {
                    let answer = for_streams.lock().unwrap().clone();
                    thread::spawn(move || answer_requests(&stream.into(), &answer));
                }
            }),
        ];
        Server { sockets, threads, heard, answer }
    }
}

impl Server {
    /// Changes the answer. Connections that are already open keep the old answer.
    pub fn answer_as(&self, answer: &str) {
        *self.answer.lock().unwrap() = answer.into();
    }

    /// Returns the sender of each datagram since the last call. Empty datagrams are left out,
    /// because the agent may probe a port of unknown protocol with one at any time.
    pub fn take_senders(&self) -> Vec<SocketAddr> {
        std::mem::take(&mut self.heard.lock().unwrap())
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        // Shutting down wakes the threads, even where the call fails with ENOTCONN.
        self.sockets.iter().for_each(|socket| drop(socket.shutdown(Shutdown::Both)));
        self.threads.drain(..).for_each(|thread| drop(thread.join()));
    }
}

/// Answers `?` with the server's name, and `client` with the name and the sender's address. Any
/// other datagram is echoed.
fn answer_datagrams(socket: &UdpSocket, answer: &Mutex<String>, heard: &Mutex<Vec<SocketAddr>>) {
    let mut buffer = vec![0; 1 << 16];
    // A socket that has been shut down reports no sender, which ends the loop.
    while SockRef::from(socket).peek_sender().is_ok_and(|sender| sender.as_socket().is_some())
        && let Ok((length, sender)) = socket.recv_from(&mut buffer)
    {
        let (client, answer) = (sender.ip().to_canonical(), answer.lock().unwrap().clone());
        if length > 0 {
            heard.lock().unwrap().push(SocketAddr::new(client, sender.port()));
        }
        let _ = match &buffer[..length] {
            b"?" => socket.send_to(answer.as_bytes(), sender),
            b"client" => socket.send_to(format!("{answer} {client}").as_bytes(), sender),
            long => socket.send_to(long, sender),
        };
    }
}

fn answer_requests(mut stream: &TcpStream, answer: &str) -> io::Result<()> {
    let mut body = answer.to_string();
    for line in BufReader::new(stream).lines() {
        match line?.as_str() {
            "GET /client HTTP/1.1" => {
                body = format!("{answer} {}", stream.peer_addr()?.ip().to_canonical())
            }
            "" => stream.write_all(
                format!("HTTP/1.1 200 OK\r\nContent-Length: {}\r\n\r\n{body}\n", body.len() + 1)
                    .as_bytes(),
            )?,
            echoed if echoed.starts_with("Echo: ") => body = echoed.into(),
            _ => {}
        }
    }
    Ok(())
}
