//! A server that speaks a cell's protocol, and can be given the cell's fault.

use std::{
    collections::BTreeSet,
    io::{self, BufRead, BufReader, Read, Write},
    net::{Ipv4Addr, Shutdown, SocketAddr, TcpStream},
    sync::{Arc, Mutex},
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use nearside_lab::Host;
use socket2::{Domain, SockRef, Socket, Type};

use super::cell::{Fault, Protocol, RATE};

/// Only a request with this word takes an overloaded backend's time. At a real server's rates, the
/// cost of a probe or a session's heartbeat would be too small to see.
pub const WORK: &str = "work";
const SLOW_ANSWER: Duration = Duration::from_secs(2);
/// An overloaded backend sheds every request that would wait longer than this.
const MAX_QUEUE: Duration = Duration::from_millis(800);

pub struct Backend {
    pub ip: Ipv4Addr,
    shared: Arc<Shared>,
    running: Mutex<Vec<(Socket, JoinHandle<()>)>>,
}

struct Shared {
    /// The index of the backend's node, which every answer ends with.
    node: u8,
    protocol: Protocol,
    fault: Mutex<Fault>,
    busy_until: Mutex<Instant>,
    /// The datagrams that a one-way server has received.
    received: Mutex<BTreeSet<Vec<u8>>>,
}

enum Treatment {
    AnswerAfter(Duration),
    Shed,
    Ignore,
}

impl Backend {
    pub fn start(pod: &Host, ip: Ipv4Addr, node: usize, protocol: Protocol) -> Self {
        let shared = Arc::new(Shared {
            node: node as u8,
            protocol,
            fault: Mutex::new(Fault::None),
            busy_until: Mutex::new(Instant::now()),
            received: Mutex::default(),
        });
        let running = protocol.ports().iter().map(|&(_, transport, port)| {
            let is_tcp = transport == "TCP";
            let socket = pod.socket(Domain::IPV4, if is_tcp { Type::STREAM } else { Type::DGRAM });
            socket.bind(&SocketAddr::from((ip, port)).into()).unwrap();
            if is_tcp {
                socket.listen(511).unwrap();
            }
            let (copy, shared) = (socket.try_clone().unwrap(), shared.clone());
            let serve = if is_tcp { Shared::accept } else { Shared::receive };
            (socket, thread::spawn(move || serve(shared, copy)))
        });
        Self { ip, running: Mutex::new(running.collect()), shared }
    }

    pub fn set_fault(&self, fault: Fault) {
        *self.shared.fault.lock().unwrap() = fault;
        if fault == Fault::Killed {
            for (socket, thread) in self.running.lock().unwrap().drain(..) {
                // Shutting down wakes the thread, even where the call fails with ENOTCONN.
                let _ = socket.shutdown(Shutdown::Both);
                let _ = thread.join();
            }
        }
    }

    pub fn has_received(&self, datagram: &[u8]) -> bool {
        self.shared.received.lock().unwrap().contains(datagram)
    }
}

impl Drop for Backend {
    fn drop(&mut self) {
        self.set_fault(Fault::Killed);
    }
}

impl Shared {
    fn treat(&self, request: &[u8]) -> Treatment {
        match *self.fault.lock().unwrap() {
            Fault::Hung | Fault::Killed => Treatment::Ignore,
            Fault::Slow => Treatment::AnswerAfter(SLOW_ANSWER),
            Fault::Overloaded | Fault::AllOverloaded => {
                let (now, mut busy_until) = (Instant::now(), self.busy_until.lock().unwrap());
                let wait = busy_until.saturating_duration_since(now);
                if wait > MAX_QUEUE {
                    return Treatment::Shed;
                }
                if request.windows(WORK.len()).any(|word| word == WORK.as_bytes()) {
                    *busy_until = now + wait + Duration::from_secs(4) / RATE;
                }
                Treatment::AnswerAfter(wait)
            }
            Fault::None | Fault::Lossy => Treatment::AnswerAfter(Duration::ZERO),
        }
    }

    /// Returns the query with its response bit set, which makes it an answer without records, and
    /// with the node's index appended.
    fn dns_answer(&self, query: &[u8]) -> Vec<u8> {
        let mut answer = [query, &[self.node]].concat();
        answer.iter_mut().skip(2).take(1).for_each(|flags| *flags |= 0x80);
        answer
    }

    fn receive(self: Arc<Self>, socket: Socket) {
        let (socket, mut buffer) = (Arc::new(std::net::UdpSocket::from(socket)), [0; 512]);
        // A socket that has been shut down reports no sender, which ends the loop.
        while SockRef::from(&*socket).peek_sender().is_ok_and(|sender| sender.as_socket().is_some())
            && let Ok((length, sender)) = socket.recv_from(&mut buffer)
        {
            let datagram = &buffer[..length];
            if self.protocol == Protocol::OneWay {
                self.received.lock().unwrap().insert(datagram.into());
            } else if let Treatment::AnswerAfter(delay) = self.treat(datagram) {
                let (socket, answer) = (Arc::downgrade(&socket), self.dns_answer(datagram));
                thread::spawn(move || {
                    thread::sleep(delay);
                    socket.upgrade().map(|socket| socket.send_to(&answer, sender))
                });
            }
        }
    }

    fn accept(self: Arc<Self>, listener: Socket) {
        while let Ok((stream, _)) = listener.accept() {
            let shared = self.clone();
            thread::spawn(move || shared.answer(&stream.into()));
        }
    }

    fn answer(&self, mut stream: &TcpStream) -> io::Result<()> {
        stream.set_read_timeout(Some(Duration::from_secs(10)))?;
        let (mut reader, mut request) = (BufReader::new(stream), Vec::new());
        if self.protocol == Protocol::Dns {
            let mut length = [0; 2];
            reader.read_exact(&mut length)?;
            reader.by_ref().take(u16::from_be_bytes(length).into()).read_to_end(&mut request)?;
        } else {
            while !request.ends_with(b"\r\n\r\n") && reader.read_until(b'\n', &mut request)? > 0 {}
        }
        let http = |status| {
            let head = "Connection: close\r\nContent-Length: 1";
            [format!("HTTP/1.1 {status}\r\n{head}\r\n\r\n").as_bytes(), &[self.node]].concat()
        };
        match (self.treat(&request), self.protocol) {
            (Treatment::AnswerAfter(delay), Protocol::Http) => {
                thread::sleep(delay);
                stream.write_all(&http("200 OK"))
            }
            (Treatment::AnswerAfter(delay), Protocol::Dns) => {
                thread::sleep(delay);
                let answer = self.dns_answer(&request);
                stream.write_all(&[&(answer.len() as u16).to_be_bytes(), &answer[..]].concat())
            }
            (Treatment::Shed, Protocol::Http) => stream.write_all(&http("503 Service Unavailable")),
            _ => io::copy(&mut reader, &mut io::sink()).map(drop),
        }
    }
}
