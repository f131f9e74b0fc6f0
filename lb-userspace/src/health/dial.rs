//! One probe of one address.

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

/// `version.bind CH TXT`, which a server answers or refuses without its upstream.
const DNS_QUESTION: &[u8] = b"ns\0\0\0\x01\0\0\0\0\0\0\x07version\x04bind\0\0\x10\0\x03";
const REPEAT_AFTER: Duration = Duration::from_secs(1);
/// Leaves time for TCP to repeat a lost SYN once.
const PATIENCE: Duration = Duration::from_millis(1500);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Outcome {
    Passed,
    Failed,
    /// The fault lay with this node.
    Unknown,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum Reply {
    Answers,
    Refuses,
    Unreachable,
    Silent,
    Unknown,
}

/// TCP passes if it connects, and DNS if it answers. Other UDP gets an empty datagram, and passes
/// unless that is refused.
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
        // A question that is lost gets a second chance, as a SYN does.
        loop {
            socket.send(if target.is_dns { DNS_QUESTION } else { &[] }).await?;
            let ready = socket.ready(Interest::READABLE | Interest::ERROR);
            if timeout(REPEAT_AFTER, ready).await.is_ok() {
                return socket.take_error()?.map_or(Ok(()), Err);
            }
        }
    };
    use io::ErrorKind::{AddrNotAvailable, ConnectionRefused, OutOfMemory};
    match timeout(PATIENCE, attempt).await.map(|outcome| outcome.map_err(|error| error.kind())) {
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
