//! A stand-in for a container runtime, which tells an agent over CRI where the lab's pods are.

use std::{
    collections::BTreeMap,
    net::IpAddr,
    os::unix::net::UnixListener,
    path::PathBuf,
    sync::{Arc, Mutex},
    thread,
};

use h2::{RecvStream, server::SendResponse};
use prost::{Message, bytes::Bytes};
use tokio::sync::oneshot;
use ureq::http::{HeaderMap, Request, Response};

/// By UID.
type Pods = Arc<Mutex<BTreeMap<String, IpAddr>>>;

pub struct Runtime {
    pub socket: PathBuf,
    pods: Pods,
    _stop: oneshot::Sender<()>,
}

impl Runtime {
    pub fn start(socket: PathBuf) -> Self {
        let (listener, pods) = (UnixListener::bind(&socket).unwrap(), Pods::default());
        listener.set_nonblocking(true).unwrap();
        let ((_stop, stopped), shared) = (oneshot::channel(), pods.clone());
        thread::spawn(move || {
            let runtime =
                tokio::runtime::Builder::new_current_thread().enable_io().build().unwrap();
            runtime.spawn(serve(listener, shared));
            runtime.block_on(stopped)
        });
        Self { socket, pods, _stop }
    }

    pub fn set_pods(&self, pods: impl IntoIterator<Item = (String, IpAddr)>) {
        *self.pods.lock().unwrap() = pods.into_iter().collect();
    }
}

async fn serve(listener: UnixListener, pods: Pods) {
    let listener = tokio::net::UnixListener::from_std(listener).unwrap();
    while let Ok((stream, _)) = listener.accept().await {
        let pods = pods.clone();
        tokio::spawn(async move {
            let Ok(mut connection) = h2::server::handshake(stream).await else { return };
            while let Some(Ok((request, respond))) = connection.accept().await {
                tokio::spawn(answer(request, respond, pods.clone()));
            }
        });
    }
}

/// A sandbox's id holds its address, which a real one keeps for life.
async fn answer(
    mut request: Request<RecvStream>,
    mut respond: SendResponse<Bytes>,
    pods: Pods,
) -> Option<()> {
    let body = request.body_mut().data().await?.ok()?;
    let message = if request.uri().path().ends_with("/ListPodSandbox") {
        let sandbox = |(uid, ip): (&String, _)| Sandbox {
            id: format!("{uid} {ip}"),
            metadata: Metadata { uid: uid.clone() },
        };
        Sandboxes { items: pods.lock().unwrap().iter().map(sandbox).collect() }.encode_to_vec()
    } else {
        let id = Text::decode(&body[5..]).unwrap().text;
        let network = Text { text: id.split_once(' ')?.1.into() };
        StatusResponse { status: Status { network } }.encode_to_vec()
    };
    let mut stream = respond.send_response(Response::new(()), false).ok()?;
    let frame = [&[0][..], &(message.len() as u32).to_be_bytes(), &message].concat();
    stream.send_data(frame.into(), false).ok()?;
    stream.send_trailers(HeaderMap::from_iter([("grpc-status".parse().unwrap(), 0.into())])).ok()
}

#[derive(Message)]
struct Text {
    #[prost(string, tag = "1")]
    text: String,
}

#[derive(Message)]
struct Sandboxes {
    #[prost(message, repeated, tag = "1")]
    items: Vec<Sandbox>,
}

#[derive(Message)]
struct Sandbox {
    #[prost(string, tag = "1")]
    id: String,
    #[prost(message, required, tag = "2")]
    metadata: Metadata,
}

#[derive(Message)]
struct Metadata {
    #[prost(string, tag = "2")]
    uid: String,
}

#[derive(Message)]
struct StatusResponse {
    #[prost(message, required, tag = "1")]
    status: Status,
}

#[derive(Message)]
struct Status {
    #[prost(message, required, tag = "5")]
    network: Text,
}
