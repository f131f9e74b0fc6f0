//! A minimal gRPC client: unary calls over HTTP/2 on a Unix socket, as in gRPC's
//! `PROTOCOL-HTTP2.md`.

use std::{fmt, io, path::Path, time::Duration};

use bytes::{BufMut, Bytes};
use h2::client::SendRequest;
use http::{HeaderMap, Request};
use prost::Message;
use tokio::{net::UnixStream, task::AbortHandle, time::timeout};

pub const CALL_TIMEOUT: Duration = Duration::from_secs(5);
/// The kubelet accepts no larger message from the runtime either, so every working node stays below
/// this limit.
pub const MAX_MESSAGE: usize = 16 << 20;
const MAX_HEADER_BYTES: u32 = 16 << 10;
/// Each gRPC message is preceded by one byte that says whether it is compressed, and four that give
/// its length.
const PREFIX_BYTES: usize = 5;
const UNIMPLEMENTED: u32 = 12;

#[derive(Debug)]
pub enum Error {
    Connect(io::Error),
    Http(h2::Error),
    Status { code: u32, message: String },
    Malformed,
    TooLong,
    Timeout,
}

impl Error {
    /// Whether the error means that no CRI runtime is at the socket. Either nothing listens there,
    /// or the server has no CRI service, like the containerd that Docker runs.
    pub fn is_not_a_runtime(&self) -> bool {
        use io::ErrorKind::{ConnectionRefused, NotFound};
        match self {
            Self::Connect(error) => matches!(error.kind(), NotFound | ConnectionRefused),
            Self::Status { code, .. } => *code == UNIMPLEMENTED,
            _ => false,
        }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Connect(error) => write!(f, "connect: {error}"),
            Self::Http(error) => write!(f, "HTTP/2: {error}"),
            Self::Status { code, message } => write!(f, "gRPC status {code}: {message}"),
            Self::Malformed => write!(f, "the answer is malformed"),
            Self::TooLong => write!(f, "the answer is longer than {} MiB", MAX_MESSAGE >> 20),
            Self::Timeout => write!(f, "no answer in {} s", CALL_TIMEOUT.as_secs()),
        }
    }
}

impl From<h2::Error> for Error {
    fn from(error: h2::Error) -> Self {
        Self::Http(error)
    }
}

pub struct Channel {
    requests: SendRequest<Bytes>,
    connection: AbortHandle,
}

impl Channel {
    pub async fn open(socket: &Path) -> Result<Self, Error> {
        let open = async {
            let stream = UnixStream::connect(socket).await.map_err(Error::Connect)?;
            let mut http = h2::client::Builder::new();
            http.enable_push(false).max_header_list_size(MAX_HEADER_BYTES);
            let (requests, connection) = http.handshake(stream).await?;
            Ok(Self { requests, connection: tokio::spawn(connection).abort_handle() })
        };
        timeout(CALL_TIMEOUT, open).await.unwrap_or(Err(Error::Timeout))
    }

    pub async fn call<T: Message + Default>(
        &self,
        method: &str,
        request: &impl Message,
    ) -> Result<T, Error> {
        let exchange = self.exchange(method, frame(request));
        let body = timeout(CALL_TIMEOUT, exchange).await.unwrap_or(Err(Error::Timeout))?;
        T::decode(unframe(&body).ok_or(Error::Malformed)?).map_err(|_| Error::Malformed)
    }

    async fn exchange(&self, method: &str, request: Bytes) -> Result<Vec<u8>, Error> {
        let head = Request::post(format!("http://localhost{method}"))
            .header("content-type", "application/grpc")
            .header("te", "trailers")
            .header("grpc-timeout", format!("{}S", CALL_TIMEOUT.as_secs()))
            .body(())
            .map_err(|_| Error::Malformed)?;
        let (response, mut sending) =
            self.requests.clone().ready().await?.send_request(head, false)?;
        sending.send_data(request, true)?;

        let (head, mut receiving) = response.await?.into_parts();
        // A call that fails at once has its status in the headers, and no body follows (gRPC's
        // "Trailers-Only" response).
        if let Some(Err(error)) = grpc_status(&head.headers) {
            return Err(error);
        }
        let mut body = Vec::new();
        while let Some(chunk) = receiving.data().await.transpose()? {
            if body.len() + chunk.len() > PREFIX_BYTES + MAX_MESSAGE {
                return Err(Error::TooLong);
            }
            body.extend_from_slice(&chunk);
            receiving.flow_control().release_capacity(chunk.len())?;
        }
        let trailers = receiving.trailers().await?;
        trailers.as_ref().and_then(grpc_status).ok_or(Error::Malformed)??;
        Ok(body)
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        self.connection.abort();
    }
}

fn grpc_status(headers: &HeaderMap) -> Option<Result<(), Error>> {
    let text = |name| headers.get(name)?.to_str().ok();
    Some(match text("grpc-status")?.parse().ok()? {
        0 => Ok(()),
        code => Err(Error::Status { code, message: text("grpc-message").unwrap_or("").into() }),
    })
}

fn frame(message: &impl Message) -> Bytes {
    let message = message.encode_to_vec();
    let mut framed = vec![0];
    framed.put_u32(message.len() as u32);
    framed.extend(message);
    framed.into()
}

pub fn unframe(body: &[u8]) -> Option<&[u8]> {
    let (&[compressed, length @ ..], message) = body.split_first_chunk::<PREFIX_BYTES>()?;
    (compressed == 0 && u32::from_be_bytes(length) as usize == message.len()).then_some(message)
}
