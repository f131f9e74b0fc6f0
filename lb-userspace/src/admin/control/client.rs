//! The commands' end of the control socket.

use std::{
    fmt,
    io::{BufRead, BufReader, ErrorKind, Write},
    os::unix::net::UnixStream,
    path::Path,
    time::Duration,
};

use anyhow::Context;
use serde::de::DeserializeOwned;

use super::{Request, at_socket, socket_path};
use crate::util::disk::disable_file;

const RESPONSE_TIMEOUT: Duration = Duration::from_secs(60);

/// The error for a node on which no agent runs. Some commands still work without an agent.
#[derive(Debug)]
pub struct NoAgent(String);

impl std::error::Error for NoAgent {}

impl fmt::Display for NoAgent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

pub struct Connection(BufReader<UnixStream>);

impl Connection {
    pub fn open(state_dir: &Path, request: &Request) -> anyhow::Result<Self> {
        let (socket, disabled) = (socket_path(state_dir), disable_file(state_dir));
        let mut stream = match at_socket(state_dir, |path| UnixStream::connect(path)) {
            Ok(stream) => stream,
            Err(error) => {
                return Err(match error.kind() {
                    ErrorKind::PermissionDenied => {
                        anyhow::anyhow!("only root can use {}", socket.display())
                    }
                    _ if disabled.exists() => {
                        NoAgent(format!("nearside is disabled by {}", disabled.display())).into()
                    }
                    ErrorKind::NotFound | ErrorKind::ConnectionRefused => {
                        NoAgent(format!("no agent listens on {}", socket.display())).into()
                    }
                    _ => anyhow::anyhow!("cannot connect to {}: {error}", socket.display()),
                });
            }
        };
        writeln!(stream, "{}", serde_json::to_string(request)?)?;
        Ok(Self(BufReader::new(stream)))
    }

    pub fn next<T: DeserializeOwned>(&mut self) -> anyhow::Result<T> {
        let mut line = String::new();
        let length = self.0.read_line(&mut line).context("the agent does not answer")?;
        anyhow::ensure!(length > 0, "the agent has closed the connection");
        let answer: Result<T, String> = serde_json::from_str(&line)
            .context("cannot read the agent's answer; is it of another release?")?;
        answer.map_err(anyhow::Error::msg)
    }
}

/// Sends a request that has a single response, and returns that response.
pub fn ask<T: DeserializeOwned>(state_dir: &Path, request: &Request) -> anyhow::Result<T> {
    let mut connection = Connection::open(state_dir, request)?;
    connection.0.get_ref().set_read_timeout(Some(RESPONSE_TIMEOUT))?;
    connection.next()
}
