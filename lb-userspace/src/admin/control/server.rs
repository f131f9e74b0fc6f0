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

const LONGEST_REQUEST: u64 = 4096;
const PATIENCE: Duration = Duration::from_secs(10);
/// Lines that wait for a slow reader.
const WAITING: usize = 4096;

pub struct Question {
    pub request: Request,
    pub answers: Answers,
}

/// The connection ends when this is dropped.
pub struct Answers(mpsc::Sender<Vec<u8>>);

impl Answers {
    /// False if the asker is too far behind, or has left.
    pub fn send(&self, answer: Result<impl Serialize, String>) -> bool {
        serde_json::to_vec(&answer).is_ok_and(|line| self.0.try_send(line).is_ok())
    }

    pub async fn abandoned(&self) {
        self.0.closed().await;
    }

    pub fn is_abandoned(&self) -> bool {
        self.0.is_closed()
    }
}

/// Passes root's questions on, from a new task. A disk that takes no socket is waited for.
pub fn serve(state_dir: PathBuf, questions: mpsc::Sender<Question>) {
    let mut outcome = listen(&state_dir).inspect_err(|error| {
        tracing::warn!("cannot make the control socket in {} yet: {error}", state_dir.display());
    });
    tokio::spawn(async move {
        let listener = loop {
            match outcome {
                Ok(listener) => break listener,
                Err(_) => sleep(PATIENCE).await,
            }
            outcome = listen(&state_dir);
        };
        loop {
            match listener.accept().await {
                // Another user could have connected before the mode was set.
                Ok((stream, _)) if stream.peer_cred().is_ok_and(|peer| peer.uid() == 0) => {
                    tokio::spawn(converse(stream, questions.clone()));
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

async fn converse(mut stream: UnixStream, questions: mpsc::Sender<Question>) -> anyhow::Result<()> {
    let (reader, mut writer) = stream.split();
    let (mut reader, mut line) = (BufReader::new(reader.take(LONGEST_REQUEST)), String::new());
    timeout(PATIENCE, reader.read_line(&mut line)).await??;
    let (sender, mut lines) = mpsc::channel(WAITING);
    let answers = Answers(sender);
    match serde_json::from_str(&line) {
        Ok(request) => drop(questions.send(Question { request, answers }).await),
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
