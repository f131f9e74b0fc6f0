//! Backends that answer with a name.

use std::{
    io::{self, BufRead, BufReader, Write},
    net::{Ipv6Addr, Shutdown, SocketAddr, TcpStream, UdpSocket},
    sync::{Arc, Mutex},
    thread::{self, JoinHandle},
};

use socket2::{Domain, Socket, Type};

use crate::Host;

/// HTTP and UDP on one port, over IPv4 and IPv6, until it is dropped.
pub struct Server {
    sockets: [Socket; 2],
    threads: Vec<JoinHandle<()>>,
    heard: Arc<Mutex<Vec<SocketAddr>>>,
}

impl Host {
    /// Answers with this host's name.
    pub fn serve(&self, port: u16) -> Server {
        self.serve_as(port, &self.name)
    }

    pub fn serve_as(&self, port: u16, answer: &str) -> Server {
        let sockets = [Type::STREAM, Type::DGRAM].map(|kind| {
            let socket = self.socket(Domain::IPV6, kind);
            socket.set_reuse_address(true).unwrap();
            socket.bind(&SocketAddr::from((Ipv6Addr::UNSPECIFIED, port)).into()).unwrap();
            socket
        });
        sockets[0].listen(1024).unwrap();
        let [listener, datagrams] = sockets.each_ref().map(|socket| socket.try_clone().unwrap());
        let heard = Arc::default();
        let answer: Arc<str> = answer.into();
        let threads = vec![
            thread::spawn({
                let (answer, heard) = (answer.clone(), Arc::clone(&heard));
                move || answer_datagrams(&datagrams.into(), &answer, &heard)
            }),
            thread::spawn(move || {
                while let Ok((stream, _)) = listener.accept() {
                    let answer = answer.clone();
                    thread::spawn(move || answer_requests(&stream.into(), &answer));
                }
            }),
        ];
        Server { sockets, threads, heard }
    }
}

impl Server {
    /// The sender of each datagram since the last call.
    pub fn take_senders(&self) -> Vec<SocketAddr> {
        std::mem::take(&mut self.heard.lock().unwrap())
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        // This wakes the threads, even where it reports that the socket is not connected.
        self.sockets.iter().for_each(|socket| drop(socket.shutdown(Shutdown::Both)));
        self.threads.drain(..).for_each(|thread| drop(thread.join()));
    }
}

fn answer_datagrams(socket: &UdpSocket, answer: &str, heard: &Mutex<Vec<SocketAddr>>) {
    while let Ok((1.., sender)) = socket.recv_from(&mut [0; 64]) {
        heard.lock().unwrap().push(SocketAddr::new(sender.ip().to_canonical(), sender.port()));
        let _ = socket.send_to(answer.as_bytes(), sender);
    }
}

fn answer_requests(mut stream: &TcpStream, answer: &str) -> io::Result<()> {
    let response =
        format!("HTTP/1.1 200 OK\r\nContent-Length: {}\r\n\r\n{answer}\n", answer.len() + 1);
    for line in BufReader::new(stream).lines() {
        if line?.is_empty() {
            stream.write_all(response.as_bytes())?;
        }
    }
    Ok(())
}
