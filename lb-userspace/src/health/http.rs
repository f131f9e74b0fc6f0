//! The HTTP probes. They read only the status line, so they need no HTTP client.

use std::{io, net::SocketAddr, time::Duration};

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
    time::timeout,
};

use super::dial::{Finding, Reply, Request};
use crate::{cluster::HealthCheck, plan::Target};

const STATUS_LINE_START: usize = "HTTP/1.1 200".len();
/// Closing a socket with unread data resets the connection, which some servers log. So the rest of
/// a response is read, within these limits.
const MAX_RESPONSE_BYTES: u64 = 64 << 10;
const DRAIN_TIMEOUT: Duration = Duration::from_millis(100);

/// The path that the annotation wants requested from the backend's own port.
pub fn declared_path(target: &Target) -> Option<&str> {
    match target.declared.as_deref()? {
        HealthCheck::Http { port: None, path } => Some(path),
        _ => None,
    }
}

/// The probe of `nearside/health-check`. As with the kubelet's probes, a status of 400 or more
/// fails.
pub async fn get(
    mut stream: TcpStream,
    address: SocketAddr,
    path: &str,
    limit: Duration,
) -> Finding {
    let mut start = [0; STATUS_LINE_START];
    let request = format!("GET {path}");
    let Ok(read) = timeout(limit, ask(&mut stream, &request, address, &mut start)).await else {
        return Request::Http.ended(Reply::Hangs);
    };
    drain(stream).await;
    let status = read.ok().and_then(|()| status(&start));
    let reply =
        if status.is_some_and(|status| status < 400) { Reply::Answers } else { Reply::Fails };
    Finding { request: Request::Http, reply, status }
}

/// The inferred probe. The port may not speak HTTP at all, so any answer passes, and so does
/// hanging up.
pub async fn head(mut stream: TcpStream, address: SocketAddr, limit: Duration) -> Finding {
    if timeout(limit, ask(&mut stream, "HEAD /", address, &mut [0])).await.is_err() {
        return Request::Http.ended(Reply::Hangs);
    }
    drain(stream).await;
    Request::Http.ended(Reply::Answers)
}

async fn ask(
    stream: &mut TcpStream,
    request: &str,
    host: SocketAddr,
    start: &mut [u8],
) -> io::Result<()> {
    let head = format!(
        "{request} HTTP/1.1\r\nHost: {host}\r\nUser-Agent: nearside-probe\r\nConnection: close\r\n\r\n"
    );
    stream.write_all(head.as_bytes()).await?;
    stream.read_exact(start).await.map(drop)
}

async fn drain(stream: TcpStream) {
    let (mut rest, mut sink) = (stream.take(MAX_RESPONSE_BYTES), tokio::io::sink());
    let _ = timeout(DRAIN_TIMEOUT, tokio::io::copy(&mut rest, &mut sink)).await;
}

fn status(start: &[u8]) -> Option<u16> {
    let (version, status) = str::from_utf8(start).ok()?.split_once(' ')?;
    status.parse().ok().filter(|status| version.starts_with("HTTP/1.") && *status >= 100)
}
