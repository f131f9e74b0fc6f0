//! TCP and UDP clients that report which backend answered.

use std::{
    collections::BTreeSet,
    io::{self, BufRead, BufReader, ErrorKind, Read, Write},
    net::{SocketAddr, TcpStream, UdpSocket},
    ops::Deref,
    os::fd::AsFd,
    time::Duration,
};

use serde_json::Value;
use socket2::{Domain, SockRef, Type};

use crate::{Host, eventually, eventually_eq};

/// How long to wait for an answer that must come.
pub(crate) const TIMEOUT: Duration = Duration::from_secs(20);
/// How long each attempt waits when polling. It is short, because a frontend that does not exist
/// yet stays silent.
const POLL_TIMEOUT: Duration = Duration::from_millis(300);

pub fn at(address: &str) -> SocketAddr {
    address.parse().unwrap()
}

/// Binds the socket, retrying until the address is free. A socket that has just been closed can
/// stay open for a moment in a child process that another scenario has forked.
#[track_caller]
pub fn bind(socket: &impl AsFd, address: SocketAddr) {
    eventually(&format!("{address} free"), || SockRef::from(socket).bind(&address.into()));
}

pub struct Http(pub TcpStream);

impl Http {
    pub fn ask(&self) -> io::Result<String> {
        self.request("GET / HTTP/1.1\r\nHost: lab")
    }

    /// Returns the backend's name and the client address that the backend sees.
    pub fn ask_for_client(&self) -> io::Result<String> {
        self.request("GET /client HTTP/1.1")
    }

    /// Sends a request with this head, and returns the first line of the response's body.
    pub fn request(&self, head: &str) -> io::Result<String> {
        (&self.0).write_all(format!("{head}\r\n\r\n").as_bytes())?;
        let lines = BufReader::new(&self.0).lines();
        let mut body = lines.skip_while(|line| line.as_ref().is_ok_and(|line| !line.is_empty()));
        body.next().transpose()?;
        body.next().unwrap_or(Err(ErrorKind::UnexpectedEof.into()))
    }
}

pub struct Udp(UdpSocket);

impl Udp {
    /// Sends a request on the connected socket, and returns the answer and its apparent sender.
    pub fn ask(&self) -> io::Result<(String, SocketAddr)> {
        self.send(b"?")?;
        self.answer()
    }

    pub fn ask_at(&self, address: SocketAddr) -> io::Result<(String, SocketAddr)> {
        self.send_to(b"?", address)?;
        self.answer()
    }

    pub fn answer(&self) -> io::Result<(String, SocketAddr)> {
        let mut buffer = [0; 64];
        // With a timeout set, the signal from another scenario's exiting child can interrupt the
        // wait.
        let (length, sender) = loop {
            match self.recv_from(&mut buffer) {
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                outcome => break outcome?,
            }
        };
        Ok((String::from_utf8_lossy(&buffer[..length]).into(), sender))
    }

    /// Repeats `ask` until it returns `answer`. If `answer` is `None`, it waits until nothing
    /// answers.
    #[track_caller]
    pub fn wait_for_answer(
        &self,
        answer: Option<&str>,
        ask: impl Fn(&Self) -> io::Result<(String, SocketAddr)>,
    ) {
        self.set_read_timeout(Some(POLL_TIMEOUT)).unwrap();
        eventually_eq(|| ask(self).ok().map(|(name, _)| name), answer.map(String::from));
        self.set_read_timeout(Some(TIMEOUT)).unwrap();
    }
}

impl From<socket2::Socket> for Udp {
    fn from(socket: socket2::Socket) -> Self {
        Self(socket.into())
    }
}

impl Deref for Udp {
    type Target = UdpSocket;

    fn deref(&self) -> &UdpSocket {
        &self.0
    }
}

impl Host {
    pub fn connect(&self, address: SocketAddr) -> io::Result<Http> {
        self.connect_within(address, TIMEOUT)
    }

    pub fn connect_within(&self, address: SocketAddr, timeout: Duration) -> io::Result<Http> {
        let socket = self.socket(Domain::for_address(address), Type::STREAM);
        // Closing by reset leaves no TIME_WAIT, which would use up the ports in a long run.
        socket.set_linger(Some(Duration::ZERO))?;
        socket.set_read_timeout(Some(TIMEOUT))?;
        socket.connect_timeout(&address.into(), timeout)?;
        Ok(Http(socket.into()))
    }

    /// Sends one request on a new connection, and returns the name of the backend that answered.
    pub fn ask(&self, address: SocketAddr) -> io::Result<String> {
        self.connect(address)?.ask()
    }

    /// Sends one HTTP request, and returns the response's status, head and JSON body.
    pub fn get(&self, address: SocketAddr, path: &str) -> io::Result<(u16, String, Value)> {
        let (mut stream, mut response) = (self.connect(address)?.0, String::new());
        stream.write_all(format!("GET {path} HTTP/1.1\r\nHost: lab\r\n\r\n").as_bytes())?;
        stream.read_to_string(&mut response)?;
        let (head, body) = response.split_once("\r\n\r\n").ok_or(ErrorKind::UnexpectedEof)?;
        Ok((
            head[9..12].parse().unwrap(),
            head.into(),
            serde_json::from_str(body).unwrap_or_default(),
        ))
    }

    /// Returns a UDP socket that closes when it is dropped. The pod's process keeps no copy, so the
    /// agent cannot find the socket.
    pub fn transient_udp(&self, address: SocketAddr, timeout: Duration) -> Udp {
        let socket = self.socket(Domain::for_address(address), Type::DGRAM);
        socket.set_read_timeout(Some(timeout)).unwrap();
        Udp(socket.into())
    }

    /// Returns an unconnected UDP socket of `address`'s family, which the pod's process also holds
    /// open.
    pub fn udp(&self, address: SocketAddr) -> Udp {
        let socket = self.held_socket(Domain::for_address(address), Type::DGRAM);
        socket.set_read_timeout(Some(TIMEOUT)).unwrap();
        Udp(socket.into())
    }

    #[track_caller]
    pub fn connect_udp(&self, address: SocketAddr) -> Udp {
        let socket = self.udp(address);
        socket.connect(address).unwrap();
        socket
    }

    /// Waits until a series of new connections is answered by all of `names` and by no other
    /// backend.
    #[track_caller]
    pub fn reaches(&self, address: SocketAddr, names: &[&str]) {
        let wanted: BTreeSet<_> = names.iter().map(|&name| name.to_string()).collect();
        eventually(&format!("{} reach {names:?} at {address}", self.name), || {
            let answers = (0..24).map(|_| self.connect_within(address, POLL_TIMEOUT)?.ask());
            match answers.collect::<io::Result<BTreeSet<_>>>() {
                Ok(seen) if seen == wanted => Ok(()),
                other => Err(other),
            }
        });
    }

    /// Waits until a connection fails with `ECONNREFUSED`.
    #[track_caller]
    pub fn is_refused(&self, address: SocketAddr) {
        let outcome = || self.connect_within(address, POLL_TIMEOUT).map(drop).map_err(|e| e.kind());
        eventually_eq(outcome, Err(ErrorKind::ConnectionRefused));
    }
}
