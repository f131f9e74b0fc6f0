//! The agent's end of the control socket.

use std::{
    fs::{self, Permissions},
    io,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    time::Duration,
};

use serde::Serialize;
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    net::{UnixListener, UnixStream},
    sync::mpsc,
    time::{sleep, timeout},
};

use super::{Request, at_socket};
use crate::util::disk;

const MAX_REQUEST_BYTES: u64 = 4096;
const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);
const LISTEN_RETRY_INTERVAL: Duration = Duration::from_secs(10);
/// How many response lines are queued for a slow client before further ones are dropped.
const MAX_QUEUED_LINES: usize = 4096;

pub struct PendingRequest {
    pub request: Request,
    pub answers: Responder,
}

/// Sends responses to one client. Dropping it closes the connection.
pub struct Responder(mpsc::Sender<Vec<u8>>);

impl Responder {
    /// Queues a response. Returns false if the client's queue is full or the client has
    /// disconnected.
    pub fn send(&self, answer: Result<impl Serialize, String>) -> bool {
        serde_json::to_vec(&answer).is_ok_and(|line| self.0.try_send(line).is_ok())
    }

    /// Waits until the client has disconnected.
    pub async fn abandoned(&self) {
        self.0.closed().await;
    }

    pub fn is_abandoned(&self) -> bool {
        self.0.is_closed()
    }
}

/// Serves the socket on a new task, and passes each request to `questions`. If the socket cannot be
/// created, as on a read-only disk, the task keeps retrying.
pub fn serve(state_dir: PathBuf, questions: mpsc::Sender<PendingRequest>) {
    let mut outcome = listen(&state_dir).inspect_err(|error| {
        tracing::warn!("cannot create the control socket in {} yet: {error}", state_dir.display());
    });
    tokio::spawn(async move {
        let listener = loop {
            match outcome {
                Ok(listener) => break listener,
                Err(_) => sleep(LISTEN_RETRY_INTERVAL).await,
            }
            outcome = listen(&state_dir);
        };
        loop {
            match listener.accept().await {
                // The client's user is checked because anyone could have connected before the
                // socket's mode was set.
                Ok((stream, _)) if stream.peer_cred().is_ok_and(|peer| peer.uid() == 0) => {
                    tokio::spawn(handle_connection(stream, questions.clone()));
                }
                Ok(_) => {}
                Err(_) => sleep(Duration::from_secs(1)).await,
            }
        }
    });
}

fn listen(state_dir: &Path) -> io::Result<UnixListener> {
    disk::create_private(state_dir)?;
    at_socket(state_dir, |path| {
        disk::remove(path)?;
        let listener = UnixListener::bind(path)?;
        fs::set_permissions(path, Permissions::from_mode(0o600)).map(|()| listener)
    })
}

async fn handle_connection(
    mut stream: UnixStream,
    questions: mpsc::Sender<PendingRequest>,
) -> anyhow::Result<()> {
    let (reader, mut writer) = stream.split();
    let (mut reader, mut line) = (BufReader::new(reader.take(MAX_REQUEST_BYTES)), String::new());
    timeout(REQUEST_TIMEOUT, reader.read_line(&mut line)).await??;
    let (sender, mut lines) = mpsc::channel(MAX_QUEUED_LINES);
    let answers = Responder(sender);
    match serde_json::from_str(&line) {
        Ok(request) => drop(questions.send(PendingRequest { request, answers }).await),
        Err(_) => {
            answers.send(Err::<(), _>(
                "the agent is of another release, and cannot read this request".into(),
            ));
            drop(answers);
        }
    }
    loop {
        tokio::select! {
            Some(mut answer) = lines.recv() => {
                answer.push(b'\n');
                writer.write_all(&answer).await?;
            }
            _ = reader.read_u8(), if !lines.is_closed() => return Ok(()),
            else => return Ok(()),
        }
    }
}
