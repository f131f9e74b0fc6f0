//! A runtime that says what a test tells it to.

use std::{
    path::{Path, PathBuf},
    sync::{Arc, Mutex, MutexGuard},
};

use bytes::Bytes;
use h2::{RecvStream, server::SendResponse};
use http::{HeaderMap, Request, Response};
use prost::Message;
use tokio::{net::UnixListener, task::AbortHandle};

use crate::source::cri::{
    grpc::{frame, unframe},
    messages::*,
};

#[derive(Default)]
pub struct Script {
    pub sandboxes: Vec<(PodSandbox, Option<PodSandboxStatus>)>,
    /// Sent in place of any answer: a body, or a gRPC status.
    pub fault: Option<Result<Bytes, u32>>,
    pub lists: usize,
    pub statuses: usize,
}

pub struct Fake {
    pub socket: PathBuf,
    script: Arc<Mutex<Script>>,
    task: AbortHandle,
}

impl Fake {
    pub fn at(socket: &Path, sandboxes: Vec<(PodSandbox, Option<PodSandboxStatus>)>) -> Self {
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

async fn serve(listener: UnixListener, script: Arc<Mutex<Script>>) {
    while let Ok((stream, _)) = listener.accept().await {
        let Ok(mut connection) = h2::server::handshake(stream).await else { continue };
        while let Some(Ok((request, respond))) = connection.accept().await {
            tokio::spawn(answer(request, respond, script.clone()));
        }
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
            stream.send_trailers(status(0)).ok()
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
        let status = found.and_then(|(_, status)| status.clone()).ok_or(2u32)?;
        Ok(frame(&PodSandboxStatusResponse { status: Some(status) }))
    }
}
