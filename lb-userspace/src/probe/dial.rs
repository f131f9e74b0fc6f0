//! One probe of one address.

use std::{io, net::SocketAddr, time::Duration};

use lb_common::{Address, BYPASS_PRIORITY, Protocol};
use socket2::{Domain, Socket, Type};
use tokio::{
    io::Interest,
    net::{TcpSocket, UdpSocket},
    time::timeout,
};

/// Leaves time for TCP to repeat a lost SYN once.
const PATIENCE: Duration = Duration::from_millis(1500);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Outcome {
    Passed,
    Failed,
    /// The fault lay with this node.
    Unknown,
}

/// TCP passes if it connects. UDP gets an empty datagram, and passes unless that is refused.
pub async fn probe(target: Address) -> Outcome {
    let is_tcp = target.has_protocol(Protocol::Tcp);
    let address = target.socket_addr();
    let Ok(socket) = open(address, is_tcp) else { return Outcome::Unknown };
    let attempt = async {
        if is_tcp {
            return TcpSocket::from_std_stream(socket.into()).connect(address).await.map(drop);
        }
        let socket = UdpSocket::from_std(socket.into())?;
        socket.connect(address).await?;
        socket.send(&[]).await?;
        socket.ready(Interest::READABLE | Interest::ERROR).await?;
        socket.take_error()?.map_or(Ok(()), Err)
    };
    use io::ErrorKind::{AddrNotAvailable, OutOfMemory};
    match timeout(PATIENCE, attempt).await {
        Ok(Ok(())) => Outcome::Passed,
        Ok(Err(error)) if matches!(error.kind(), AddrNotAvailable | OutOfMemory) => {
            Outcome::Unknown
        }
        Err(_) if !is_tcp => Outcome::Passed,
        _ => Outcome::Failed,
    }
}

fn open(address: SocketAddr, is_tcp: bool) -> io::Result<Socket> {
    let kind = if is_tcp { Type::STREAM } else { Type::DGRAM };
    let socket = Socket::new(Domain::for_address(address), kind.nonblocking(), None)?;
    socket.set_priority(BYPASS_PRIORITY)?;
    Ok(socket)
}
