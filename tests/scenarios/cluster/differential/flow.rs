//! A non-blocking TCP connection or connected UDP socket, so that one thread can drive many.

use std::{
    io::{self, ErrorKind, Read},
    net::SocketAddr,
    time::Duration,
};

use nearside_lab::Host;
use socket2::{Domain, Socket, Type};

pub struct Flow {
    socket: Socket,
    pub is_udp: bool,
    /// How many requests have been sent. `answered` counts the answers received.
    pub asked: usize,
    pub answered: usize,
    /// The received start of a line whose end has not arrived yet.
    unfinished: String,
}

impl Flow {
    pub fn open(client: &Host, address: SocketAddr, is_udp: bool) -> io::Result<Self> {
        let kind = if is_udp { Type::DGRAM } else { Type::STREAM };
        let socket = client.socket(Domain::for_address(address), kind);
        socket.set_nonblocking(true)?;
        if !is_udp {
            // Closing by reset leaves no TIME_WAIT, which would use up the ports in a long run.
            socket.set_linger(Some(Duration::ZERO))?;
            socket.set_tcp_nodelay(true)?;
        }
        match socket.connect(&address.into()) {
            Err(error) if error.raw_os_error() != Some(libc::EINPROGRESS) => Err(error),
            _ => Ok(Self { socket, is_udp, asked: 0, answered: 0, unfinished: String::new() }),
        }
    }

    pub fn source(&self) -> SocketAddr {
        self.socket.local_addr().unwrap().as_socket().unwrap()
    }

    /// Asks for the backend's name and the client address that it sees. Sends nothing while the
    /// connection is still opening.
    pub fn ask(&mut self) -> io::Result<()> {
        // An ICMPv6 error that arrives during `connect` fails no call until the SYN is
        // retransmitted, so it is fetched here.
        self.socket.take_error()?.map_or(Ok(()), Err)?;
        let question: &[u8] = if self.is_udp { b"client" } else { b"GET /client HTTP/1.1\r\n\r\n" };
        match self.socket.send_with_flags(question, libc::MSG_NOSIGNAL) {
            Ok(_) => self.asked += 1,
            // netfilter fails a local send with EPERM for both `reject` and `drop`. Only a later
            // ICMP error tells the two apart.
            Err(e) if matches!(e.kind(), ErrorKind::WouldBlock | ErrorKind::PermissionDenied) => {}
            Err(error) => return Err(error),
        }
        Ok(())
    }

    /// Returns the answers that have arrived since the last call.
    pub fn take_answers(&mut self) -> io::Result<Vec<String>> {
        let mut buffer = [0; 2048];
        loop {
            match self.socket.read(&mut buffer) {
                Ok(0) => return Err(ErrorKind::ConnectionReset.into()),
                Ok(length) => self.unfinished += &String::from_utf8_lossy(&buffer[..length]),
                Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                Err(error) => return Err(error),
            }
            self.unfinished.extend(self.is_udp.then_some('\n'));
        }
        let end = self.unfinished.rfind('\n').map_or(0, |last| last + 1);
        let lines = self.unfinished.drain(..end);
        // The lines of an HTTP head end in a carriage return, and the body does not.
        let bodies = lines.as_str().split_terminator('\n').filter(|line| !line.ends_with('\r'));
        let answers = Vec::from_iter(bodies.map(String::from));
        self.answered += answers.len();
        Ok(answers)
    }
}
