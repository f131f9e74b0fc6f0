//! Open TCP and UDP flows, which a scenario can run with a cold or a warm flow cache.

use std::{
    fmt,
    io::{self, Read},
    net::SocketAddr,
};

use nearside_lab::{Host, Http, StackCounter, Udp};
use socket2::SockRef;

use super::Target;

/// Whether a scenario's flows are in the flow cache when something happens to them.
#[derive(Clone, Copy, PartialEq)]
pub enum Cache {
    Cold,
    Warm,
}

impl Cache {
    /// Calls `exchange` once if cold, or until `node` has cached the flows if warm.
    #[track_caller]
    pub fn prepare(self, node: &Host, mut exchange: impl FnMut()) {
        match self {
            Self::Cold => exchange(),
            Self::Warm => StackCounter::on(node).warm(exchange),
        }
    }
}

/// A TCP connection or a connected UDP socket, and the backend that must answer it.
pub struct Flow<'a> {
    transport: Transport,
    pub target: Target<'a>,
}

enum Transport {
    Tcp(Http),
    Udp(Udp),
}

impl<'a> Flow<'a> {
    #[track_caller]
    pub fn tcp(client: &Host, target: Target<'a>) -> Self {
        let connection = client.connect(target.frontend).unwrap_or_else(|error| {
            panic!("{} to {} at {}: {error}", client.name, target.backend.name, target.frontend)
        });
        connection.0.set_nodelay(true).unwrap();
        Self { transport: Transport::Tcp(connection), target }
    }

    pub fn udp(client: &Host, target: Target<'a>) -> Self {
        Self { transport: Transport::Udp(client.connect_udp(target.frontend)), target }
    }

    /// Opens a TCP and a UDP flow to each target.
    #[track_caller]
    pub fn to_each(client: &Host, targets: &[Target<'a>]) -> Vec<Self> {
        let both = |&target| [Self::tcp(client, target), Self::udp(client, target)];
        targets.iter().flat_map(both).collect()
    }

    /// Makes one exchange on each flow, which the flow's backend must answer.
    #[track_caller]
    pub fn check_all(flows: &[Self]) {
        for flow in flows {
            let answer = flow.ask().map_err(|error| error.kind());
            assert_eq!(answer.as_ref(), Ok(&flow.target.backend.name), "{flow}");
        }
    }

    pub fn ask(&self) -> io::Result<String> {
        match &self.transport {
            Transport::Tcp(connection) => connection.ask(),
            Transport::Udp(socket) => socket.ask().map(|(name, _)| name),
        }
    }

    /// Sends a request without waiting for the answer.
    pub fn send(&self) {
        let question: &[u8] = match self.transport {
            Transport::Tcp(_) => b"GET / HTTP/1.1\r\n\r\n",
            Transport::Udp(_) => b"?",
        };
        // A send can report an earlier ICMP error. The flow carries on regardless, so the error is
        // ignored.
        let _ = self.socket().send_with_flags(question, libc::MSG_DONTWAIT);
    }

    /// Returns whatever has been received since the last call.
    pub fn take_answers(&self) -> String {
        let (socket, mut answers, mut buffer) = (self.socket(), String::new(), [0; 4096]);
        socket.set_nonblocking(true).unwrap();
        while let Ok(length @ 1..) = (&*socket).read(&mut buffer) {
            answers += &String::from_utf8_lossy(&buffer[..length]);
        }
        socket.set_nonblocking(false).unwrap();
        answers
    }

    pub fn client(&self) -> SocketAddr {
        self.socket().local_addr().unwrap().as_socket().unwrap()
    }

    fn socket(&self) -> SockRef<'_> {
        match &self.transport {
            Transport::Tcp(connection) => SockRef::from(&connection.0),
            Transport::Udp(socket) => SockRef::from(&**socket),
        }
    }
}

impl fmt::Display for Flow<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let protocol = match self.transport {
            Transport::Tcp(_) => "TCP",
            Transport::Udp(_) => "UDP",
        };
        let Target { frontend, backend } = self.target;
        write!(formatter, "{protocol} from {} to {} at {frontend}", self.client(), backend.name)
    }
}
