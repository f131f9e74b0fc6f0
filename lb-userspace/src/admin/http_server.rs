//! A small HTTP server for the health and metrics ports, and for `nearside ui`. Anyone on the
//! network may be able to reach it, so it limits the number, duration and size of requests.

use std::{
    convert::Infallible,
    io,
    net::{Ipv4Addr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use futures::{FutureExt, future::BoxFuture};
use http::{HeaderValue, Response, StatusCode, header::CONTENT_TYPE, request::Parts};
use hyper::{server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use ipnet::IpNet;
use tokio::{
    net::TcpListener,
    task::{AbortHandle, JoinHandle, JoinSet},
    time::{sleep, timeout},
};

const MAX_CONNECTIONS: usize = 32;
const CONNECTION_TIMEOUT: Duration = Duration::from_secs(5);
const RETRY_INTERVAL: Duration = Duration::from_secs(1);

/// Answers a request, given its head. It is boxed so that the binary has only one copy of hyper's
/// server.
pub type Handler = Arc<dyn Fn(Parts) -> BoxFuture<'static, Response<String>> + Send + Sync>;

/// A running server, which stops when this handle is dropped.
pub struct Server(JoinHandle<()>);

impl Server {
    /// Starts a server that calls `handler` with each request's path. If the port is in use, for
    /// example by kube-proxy, the server waits until it is free. If `ranges` is not empty, the
    /// server answers only at the node's addresses in those ranges.
    pub fn start<Responding: Future<Output = Response<String>> + Send + 'static>(
        address: SocketAddr,
        ranges: Vec<IpNet>,
        handler: impl Fn(&str) -> Responding + Send + Sync + 'static,
    ) -> Self {
        let handler: Handler = Arc::new(move |head| handler(head.uri.path()).boxed());
        Self(tokio::spawn(async move {
            serve(listen_when_free(address).await, ranges, CONNECTION_TIMEOUT, handler).await;
        }))
    }
}

/// Serves until the future is dropped. A connection takes one request, and lasts at most
/// `lifetime`.
pub async fn serve(
    listener: TcpListener,
    ranges: Vec<IpNet>,
    lifetime: Duration,
    handler: Handler,
) {
    let mut connections = JoinSet::new();
    let mut open = std::collections::VecDeque::new();
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            sleep(RETRY_INTERVAL).await;
            continue;
        };
        let is_in =
            |own: SocketAddr| ranges.iter().any(|range| range.contains(&own.ip().to_canonical()));
        if !ranges.is_empty() && !stream.local_addr().is_ok_and(is_in) {
            continue;
        }
        while connections.try_join_next().is_some() {}
        let handler = handler.clone();
        let service = service_fn(move |request: http::Request<_>| {
            handler(request.into_parts().0).map(Ok::<_, Infallible>)
        });
        let connection = http1::Builder::new()
            .keep_alive(false)
            .max_buf_size(16 << 10)
            .serve_connection(TokioIo::new(stream), service);
        open.retain(|other: &AbortHandle| !other.is_finished());
        open.push_back(connections.spawn(timeout(lifetime, connection)));
        // The oldest connection is closed, so that idle clients cannot lock out a health probe.
        if open.len() > MAX_CONNECTIONS {
            open.pop_front().inspect(|oldest| oldest.abort());
        }
    }
}

pub fn respond(status: StatusCode, content_type: &'static str, body: String) -> Response<String> {
    let mut response = Response::new(body);
    *response.status_mut() = status;
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    response
}

pub fn not_found() -> Response<String> {
    respond(StatusCode::NOT_FOUND, "text/plain", String::new())
}

impl Drop for Server {
    fn drop(&mut self) {
        self.0.abort();
    }
}

async fn listen_when_free(address: SocketAddr) -> TcpListener {
    let mut is_reported = false;
    loop {
        match listen(address).await {
            Ok(listener) => return listener,
            Err(error) if !std::mem::replace(&mut is_reported, true) => {
                tracing::warn!("cannot listen on {address} yet: {error}");
            }
            Err(_) => {}
        }
        sleep(RETRY_INTERVAL).await;
    }
}

async fn listen(address: SocketAddr) -> io::Result<TcpListener> {
    match TcpListener::bind(address).await {
        // This error means that IPv6 is turned off in the kernel, so the server listens on IPv4
        // alone.
        Err(error)
            if error.raw_os_error() == Some(libc::EAFNOSUPPORT)
                && address.ip().is_unspecified() =>
        {
            TcpListener::bind((Ipv4Addr::UNSPECIFIED, address.port())).await
        }
        outcome => outcome,
    }
}

#[cfg(test)]
mod tests {
    use tokio::{
        io::{AsyncReadExt, AsyncWriteExt},
        net::TcpStream,
    };

    use super::*;

    async fn ask(mut stream: TcpStream) -> String {
        let mut reply = String::new();
        stream.write_all(b"GET / HTTP/1.1\r\n\r\n").await.unwrap();
        stream.read_to_string(&mut reply).await.unwrap();
        reply
    }

    #[tokio::test]
    async fn connections_that_have_ended_do_not_push_out_a_slow_one() {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await.unwrap();
        let address = listener.local_addr().unwrap();
        let handler: Handler = Arc::new(|_| async { not_found() }.boxed());
        tokio::spawn(serve(listener, Vec::new(), Duration::from_secs(600), handler));
        let slow = TcpStream::connect(address).await.unwrap();
        for _ in 0..2 * MAX_CONNECTIONS {
            ask(TcpStream::connect(address).await.unwrap()).await;
        }
        assert!(ask(slow).await.starts_with("HTTP/1.1 404"));
    }
}
