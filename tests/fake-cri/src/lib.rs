//! A fake container runtime, which answers CRI calls with the sandboxes that a test gives it.
//!
//! It shares no code with the agent's CRI client, so a mistake there cannot cancel itself out.

pub mod messages;

use std::{
    path::{Path, PathBuf},
    sync::{Arc, Mutex, MutexGuard},
};

use bytes::Bytes;
use h2::{RecvStream, server::SendResponse};
use http::{HeaderMap, Request, Response};
use messages::*;
use prost::Message;
use tokio::{
    net::{UnixListener, UnixStream},
    task::{AbortHandle, JoinSet},
};

const GRPC_OK: u32 = 0;
const GRPC_UNKNOWN: u32 = 2;

/// A sandbox as it is listed, and its status. Without a status, `PodSandboxStatus` fails for it.
pub type Sandbox = (PodSandbox, Option<PodSandboxStatus>);

/// What the runtime answers, and how often it has been called.
#[derive(Default)]
pub struct Script {
    pub sandboxes: Vec<Sandbox>,
    /// If set, every call gets this raw body or this gRPC error status instead of its answer.
    pub fault: Option<Result<Bytes, u32>>,
    /// The number of `ListPodSandbox` calls so far.
    pub lists: usize,
    /// The number of `PodSandboxStatus` calls so far.
    pub statuses: usize,
}

/// A running server. Dropping it closes its connections and removes its socket.
pub struct Fake {
    pub socket: PathBuf,
    script: Arc<Mutex<Script>>,
    task: AbortHandle,
}

impl Fake {
    /// Starts serving as a task of the current tokio runtime, so a test can pause its clock.
    pub fn at(socket: &Path, sandboxes: Vec<Sandbox>) -> Self {
        let listener = UnixListener::bind(socket).unwrap();
        let script = Arc::new(Mutex::new(Script { sandboxes, ..Script::default() }));
        let task = tokio::spawn(serve(listener, script.clone())).abort_handle();
        Self { socket: socket.into(), script, task }
    }

    pub fn script(&self) -> MutexGuard<'_, Script> {
        self.script.lock().unwrap()
    }
}

impl Drop for Fake {
    fn drop(&mut self) {
        self.task.abort();
        std::fs::remove_file(&self.socket).unwrap();
    }
}

/// Returns a ready sandbox of the pod `uid`. `attempt` counts the pod's earlier sandboxes.
pub fn ready(uid: &str, attempt: u32, ips: &[&str]) -> Sandbox {
    let metadata = PodSandboxMetadata { uid: uid.into(), attempt, ..Default::default() };
    let mut status = PodSandboxStatus::default();
    let mut ips = ips.iter().map(|&ip| String::from(ip));
    status.network.ip = ips.next().unwrap_or_default();
    status.network.additional_ips = ips.map(|ip| PodIp { ip }).collect();
    // Later attempts get earlier timestamps, as if the node's clock had been set back.
    let created_at = -i64::from(attempt);
    let id = format!("{uid}-{attempt}");
    (PodSandbox { id, metadata, state: SANDBOX_READY, created_at }, Some(status))
}

async fn serve(listener: UnixListener, script: Arc<Mutex<Script>>) {
    // Aborting this task drops the set, which closes the connections too.
    let mut connections = JoinSet::new();
    while let Ok((stream, _)) = listener.accept().await {
        connections.spawn(serve_connection(stream, script.clone()));
        while connections.try_join_next().is_some() {}
    }
}

async fn serve_connection(stream: UnixStream, script: Arc<Mutex<Script>>) {
    let Ok(mut connection) = h2::server::handshake(stream).await else { return };
    while let Some(Ok((request, respond))) = connection.accept().await {
        tokio::spawn(answer(request, respond, script.clone()));
    }
}

async fn answer(
    mut request: Request<RecvStream>,
    mut respond: SendResponse<Bytes>,
    script: Arc<Mutex<Script>>,
) -> Option<()> {
    let body = request.body_mut().data().await?.ok()?;
    let answer = script.lock().unwrap().answer(request.uri().path(), unframe(&body)?);
    let status = |code: u32| HeaderMap::from_iter([("grpc-status".parse().unwrap(), code.into())]);
    let mut head = Response::new(());
    match answer {
        Ok(body) => {
            let mut stream = respond.send_response(head, false).ok()?;
            stream.send_data(body, false).ok()?;
            stream.send_trailers(status(GRPC_OK)).ok()
        }
        Err(code) => {
            *head.headers_mut() = status(code);
            respond.send_response(head, true).ok().map(drop)
        }
    }
}

impl Script {
    fn answer(&mut self, method: &str, request: &[u8]) -> Result<Bytes, u32> {
        if let Some(fault) = &self.fault {
            return fault.clone();
        }
        if method.ends_with("/ListPodSandbox") {
            self.lists += 1;
            let items = self.sandboxes.iter().map(|(sandbox, _)| sandbox.clone()).collect();
            return Ok(frame(&ListPodSandboxResponse { items }));
        }
        self.statuses += 1;
        let id = PodSandboxStatusRequest::decode(request).unwrap().pod_sandbox_id;
        let found = self.sandboxes.iter().find(|(sandbox, _)| sandbox.id == id);
        let status = found.and_then(|(_, status)| status.clone()).ok_or(GRPC_UNKNOWN)?;
        Ok(frame(&PodSandboxStatusResponse { status: Some(status), ..Default::default() }))
    }
}
