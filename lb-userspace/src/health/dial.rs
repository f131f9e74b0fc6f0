//! Sends one probe to one backend, and classifies the result.

use std::{io, net::SocketAddr, time::Duration};

use futures::{StreamExt, future::join, stream::FuturesUnordered};
use lb_common::BYPASS_PRIORITY;
use serde::{Deserialize, Serialize};
use socket2::{Domain, Socket, Type};
use tokio::{
    io::Interest,
    net::{TcpSocket, TcpStream, UdpSocket},
    time::{sleep, timeout},
};

use super::{dns, http};
use crate::plan::{Check, Target};

/// The timeout leaves time for TCP to resend a lost SYN once, which it does after one second (RFC
/// 6298).
pub const PROBE_TIMEOUT: Duration = Duration::from_millis(1500);
/// A SYN or a datagram is sent again after this long, so that a lossy link does not fail a probe.
const RESEND_INTERVAL: Duration = Duration::from_millis(300);
const SLOW_RESEND_INTERVAL: Duration = Duration::from_secs(1);
const URGENT_HANDSHAKES: u32 = 4;

/// The layer of a backend that a success or a failure is about. A success overrules failures up to
/// its own layer, and none above it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Layer {
    /// The pod's kernel is reached, and the port is open.
    Transport,
    /// The server sends something in reply to a request.
    Application,
    /// The reply says that the server is well. Clients' traffic never shows this.
    Status,
}

/// What came back from a probed address. The variants' names appear in the JSON of `explain`.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum Reply {
    Answers,
    Refuses,
    Unreachable,
    Silent,
    /// It accepts the connection, but does not answer the request.
    Hangs,
    /// It gives an answer that `nearside/health-check` does not accept.
    Fails,
    /// This node could not send the probe, so nothing was learned about the backend.
    Unknown,
}

impl From<io::Error> for Reply {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            io::ErrorKind::ConnectionRefused | io::ErrorKind::ConnectionReset => Self::Refuses,
            io::ErrorKind::AddrNotAvailable | io::ErrorKind::OutOfMemory => Self::Unknown,
            _ => Self::Unreachable,
        }
    }
}

/// The request that a finding is about.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Request {
    Handshake,
    Datagram,
    Dns,
    Http,
    /// The request of `http:PORT/path`.
    HealthPage,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Finding {
    pub request: Request,
    pub reply: Reply,
    /// The status of an HTTP response.
    pub status: Option<u16>,
}

impl Request {
    pub fn ended(self, reply: Reply) -> Finding {
        Finding { request: self, reply, status: None }
    }
}

impl Finding {
    /// A UDP server need not answer an empty datagram.
    pub fn has_passed(self) -> bool {
        self.reply == Reply::Answers || self == Request::Datagram.ended(Reply::Silent)
    }

    pub fn layer(self) -> Layer {
        match (self.request, self.reply) {
            // A handshake at the backend's own port says nothing about another port.
            (_, Reply::Fails) | (Request::HealthPage, Reply::Refuses) => Layer::Status,
            (Request::Handshake, _) => Layer::Transport,
            (Request::HealthPage, _) | (_, Reply::Answers | Reply::Hangs | Reply::Silent) => {
                Layer::Application
            }
            (_, Reply::Refuses | Reply::Unreachable | Reply::Unknown) => Layer::Transport,
        }
    }

    /// Whether nothing at all came back from the pod, as when its node cannot be reached.
    pub fn is_unreachable(self) -> bool {
        matches!(self.reply, Reply::Silent | Reply::Unreachable) && !self.has_passed()
    }
}

/// Which of a target's requests a probe makes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Depth {
    /// Only what shows that the port can be reached. A TCP server does not notice this probe.
    Reach,
    /// Only the health page, because the port itself may be that of a one-way UDP server.
    HealthPage,
    Full,
}

#[derive(Clone, Debug)]
pub struct Probe {
    /// This tells the probes of one backend apart.
    pub number: u32,
    pub target: Target,
    pub depth: Depth,
    /// How long the server may take to answer a request.
    pub timeout: Duration,
    /// Whether a backend that is in use depends on the result. Such a probe tries harder, and never
    /// waits behind the others.
    pub is_urgent: bool,
}

/// Probes a backend in full, once.
pub async fn dial(target: Target) -> Reply {
    Probe { number: 0, target, depth: Depth::Full, timeout: PROBE_TIMEOUT, is_urgent: false }
        .send()
        .await
        .reply
}

impl Probe {
    pub async fn send(&self) -> Finding {
        let Some((port, path)) = self.target.health_page().filter(|_| self.depth != Depth::Reach)
        else {
            return self.ask_port().await;
        };
        let page = async {
            let address = SocketAddr::new(self.target.address.ip_addr(), port);
            let finding = match self.connect(address, true).await {
                Ok(stream) => http::get(stream, address, path, self.timeout).await,
                Err(reply) => Request::Http.ended(reply),
            };
            Finding { request: Request::HealthPage, ..finding }
        };
        if self.depth == Depth::HealthPage {
            return page.await;
        }
        let (own, page) = join(self.ask_port(), page).await;
        // A network policy may admit the backend's own port and no other.
        let may_be_blocked =
            !self.target.is_local && (page.is_unreachable() || page.reply == Reply::Refuses);
        if own.has_passed() && !may_be_blocked { page } else { own }
    }

    async fn ask_port(&self) -> Finding {
        let Self { target, timeout, .. } = self;
        let (address, is_strict) = (target.address.socket_addr(), target.is_strict());
        if !target.is_tcp() {
            return match target.check {
                Check::Dns => {
                    Request::Dns.ended(self.ask_dns_by_udp().await.unwrap_or_else(|reply| reply))
                }
                _ => self.send_empty_datagram().await,
            };
        }
        let check = if self.depth == Depth::Reach { Check::Plain } else { target.check };
        match (self.connect(address, check != Check::Plain).await, check) {
            (Err(reply), _) => Request::Handshake.ended(reply),
            (Ok(_), Check::Plain) => Request::Handshake.ended(Reply::Answers),
            (Ok(stream), Check::Dns) => {
                Request::Dns.ended(dns::ask_by_tcp(stream, is_strict, *timeout).await)
            }
            (Ok(stream), Check::Http | Check::GuessedHttp) => match http::declared_path(target) {
                Some(path) => http::get(stream, address, path, *timeout).await,
                None => http::head(stream, address, *timeout).await,
            },
        }
    }

    async fn connect(&self, address: SocketAddr, sends_request: bool) -> Result<TcpStream, Reply> {
        let attempts =
            (0..if self.is_urgent { URGENT_HANDSHAKES } else { 1 }).map(|number| async move {
                sleep(RESEND_INTERVAL * number).await;
                handshake(address, sends_request).await
            });
        let first = timeout(PROBE_TIMEOUT, FuturesUnordered::from_iter(attempts).next()).await;
        first.ok().flatten().unwrap_or(Err(Reply::Silent))
    }

    async fn ask_dns_by_udp(&self) -> Result<Reply, Reply> {
        let socket = connect_udp(self.target.address.socket_addr()).await?;
        let interval = if self.is_urgent { RESEND_INTERVAL } else { SLOW_RESEND_INTERVAL };
        let mut reply = Reply::Silent;
        let exchange = async {
            loop {
                for query in dns::QUERIES {
                    socket.send(query).await?;
                }
                while let Ok(answer) = timeout(interval, receive(&socket)).await {
                    if dns::is_acceptable(&answer?, self.target.is_strict()) {
                        return Ok(Reply::Answers);
                    }
                    reply = Reply::Fails;
                }
            }
        };
        timeout(self.timeout, exchange).await.unwrap_or(Ok(reply))
    }

    /// Silence is no failure, unless the pod's TCP port shows that the pod cannot be reached.
    async fn send_empty_datagram(&self) -> Finding {
        let address = self.target.address.socket_addr();
        let own = async {
            match exchange(address, &[], SLOW_RESEND_INTERVAL).await {
                Reply::Silent => exchange(address, &[], PROBE_TIMEOUT - SLOW_RESEND_INTERVAL).await,
                reply => reply,
            }
        };
        let beside = async {
            let port = self.target.tcp_port?;
            self.connect(SocketAddr::new(address.ip(), port), false).await.err()
        };
        // The UDP port's result takes precedence. Only its silence waits for the TCP port's result.
        let (mut own, mut beside) = (std::pin::pin!(own), std::pin::pin!(beside));
        let replies = tokio::select! {
            own = &mut own => (own, if own == Reply::Silent { beside.await } else { None }),
            beside = &mut beside => (own.await, beside),
        };
        Request::Datagram.ended(match replies {
            (Reply::Silent, Some(Reply::Silent | Reply::Unreachable)) => Reply::Unreachable,
            (own, _) => own,
        })
    }
}

pub async fn handshake(address: SocketAddr, sends_request: bool) -> Result<TcpStream, Reply> {
    let socket = open(address, Type::STREAM)?;
    // The last ACK of the handshake is delayed, and a reset takes its place. The server therefore
    // never gets the connection, which it might log, or count against this node as MySQL does.
    if !sends_request {
        socket
            .set_tcp_quickack(false)
            .and(socket.set_linger(Some(Duration::ZERO)))
            .map_err(|_| Reply::Unknown)?;
    }
    Ok(TcpSocket::from_std_stream(socket.into()).connect(address).await?)
}

pub async fn exchange(address: SocketAddr, request: &[u8], limit: Duration) -> Reply {
    let exchange = async {
        let socket = connect_udp(address).await?;
        socket.send(request).await?;
        receive(&socket).await.map(|_| Reply::Answers)
    };
    timeout(limit, exchange).await.unwrap_or(Ok(Reply::Silent)).unwrap_or_else(|reply| reply)
}

async fn connect_udp(address: SocketAddr) -> Result<UdpSocket, Reply> {
    let socket =
        UdpSocket::from_std(open(address, Type::DGRAM)?.into()).map_err(|_| Reply::Unknown)?;
    socket.connect(address).await?;
    Ok(socket)
}

/// Returns the start of the next datagram, or the ICMP error that has come in its place.
async fn receive(socket: &UdpSocket) -> Result<[u8; dns::HEADER_START], Reply> {
    let mut start = [0; dns::HEADER_START];
    loop {
        socket.ready(Interest::READABLE | Interest::ERROR).await?;
        socket.take_error()?.map_or(Ok(()), Err)?;
        match socket.try_recv(&mut start) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                tokio::task::yield_now().await
            }
            outcome => return Ok(outcome.map(|_| start)?),
        }
    }
}

fn open(address: SocketAddr, kind: Type) -> Result<Socket, Reply> {
    let socket = Socket::new(Domain::for_address(address), kind.nonblocking(), None);
    let socket = socket.map_err(|_| Reply::Unknown)?;
    socket.set_priority(BYPASS_PRIORITY).map_err(|_| Reply::Unknown)?;
    Ok(socket)
}
