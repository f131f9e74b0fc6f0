//! Sends one probe to one address, and classifies the result.

use std::{io, net::SocketAddr, time::Duration};

use lb_common::{BYPASS_PRIORITY, Protocol};
use serde::{Deserialize, Serialize};
use socket2::{Domain, Socket, Type};
use tokio::{
    io::Interest,
    net::{TcpSocket, UdpSocket},
    time::timeout,
};

use crate::plan::Target;

/// A DNS query for `version.bind CH TXT`. A server answers or refuses it without asking its
/// upstream, so the probe also works while the site is offline.
const DNS_QUERY: &[u8] = b"ns\0\0\0\x01\0\0\0\0\0\0\x07version\x04bind\0\0\x10\0\x03";
const UDP_RESEND_INTERVAL: Duration = Duration::from_secs(1);
/// The timeout leaves time for TCP to resend a lost SYN once, which it does after one second (RFC
/// 6298).
const PROBE_TIMEOUT: Duration = Duration::from_millis(1500);

/// What a probe says about a backend's health.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Outcome {
    Passed,
    Failed,
    /// This node could not send the probe, so nothing was learned about the backend.
    Unknown,
}

/// What came back from a probed address. The variants' names appear in the JSON of
/// `explain --probe`.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum Reply {
    Answers,
    Refuses,
    Unreachable,
    Silent,
    Unknown,
}

/// Probes a backend. A TCP probe passes if it connects, and a DNS probe if it gets an answer. Any
/// other UDP backend gets an empty datagram, and passes unless an ICMP error comes back.
pub async fn probe(target: Target) -> Outcome {
    match dial(target).await {
        Reply::Answers => Outcome::Passed,
        Reply::Silent if !target.must_answer() => Outcome::Passed,
        Reply::Unknown => Outcome::Unknown,
        Reply::Refuses | Reply::Unreachable | Reply::Silent => Outcome::Failed,
    }
}

pub async fn dial(target: Target) -> Reply {
    let is_tcp = target.address.has_protocol(Protocol::Tcp);
    let address = target.address.socket_addr();
    let Ok(socket) = open(address, is_tcp) else { return Reply::Unknown };
    let attempt = async {
        if is_tcp {
            return TcpSocket::from_std_stream(socket.into()).connect(address).await.map(drop);
        }
        let socket = UdpSocket::from_std(socket.into())?;
        socket.connect(address).await?;
        // The datagram is sent again in case it was lost, just as TCP resends a SYN.
        loop {
            socket.send(if target.is_dns { DNS_QUERY } else { &[] }).await?;
            let ready = socket.ready(Interest::READABLE | Interest::ERROR);
            if timeout(UDP_RESEND_INTERVAL, ready).await.is_ok() {
                return socket.take_error()?.map_or(Ok(()), Err);
            }
        }
    };
    use io::ErrorKind::{AddrNotAvailable, ConnectionRefused, OutOfMemory};
    match timeout(PROBE_TIMEOUT, attempt).await.map(|outcome| outcome.map_err(|error| error.kind()))
    {
        Ok(Ok(())) => Reply::Answers,
        Ok(Err(ConnectionRefused)) => Reply::Refuses,
        Ok(Err(AddrNotAvailable | OutOfMemory)) => Reply::Unknown,
        Ok(Err(_)) => Reply::Unreachable,
        Err(_) => Reply::Silent,
    }
}

fn open(address: SocketAddr, is_tcp: bool) -> io::Result<Socket> {
    let kind = if is_tcp { Type::STREAM } else { Type::DGRAM };
    let socket = Socket::new(Domain::for_address(address), kind.nonblocking(), None)?;
    socket.set_priority(BYPASS_PRIORITY)?;
    Ok(socket)
}
