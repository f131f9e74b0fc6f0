//! Makes the kubelet's CRI calls with curl, and so shares no code with the agent's client.

use std::{fs, path::Path, process::Command};

use fake_cri::messages::{frame, unframe};
use prost::Message;

use crate::{sandbox::path, wait::WAIT_TIMEOUT};

pub fn call<T: Message + Default>(
    socket: &Path,
    method: &str,
    request: &impl Message,
) -> Result<T, String> {
    fs::write(path("cri.request"), frame(request)).unwrap();
    fs::write(path("cri.response"), []).unwrap();
    let mut curl = Command::new("curl");
    curl.args(["--disable", "--silent", "--show-error", "--http2-prior-knowledge"])
        .args(["--noproxy", "*", "--max-time", &WAIT_TIMEOUT.as_secs().to_string()])
        .args(["--header", "content-type: application/grpc", "--header", "te: trailers"])
        .args([
            "--data-binary",
            "@cri.request",
            "--output",
            "cri.response",
            "--dump-header",
            "-",
            "--unix-socket",
        ])
        .arg(socket)
        .arg(format!("http://localhost/runtime.v1.RuntimeService/{method}"));
    let output = curl.current_dir(path("")).output().unwrap();
    // A failed call returns no message.
    match unframe(&fs::read(path("cri.response")).unwrap()) {
        Some(message) => Ok(T::decode(message).unwrap()),
        None => Err(format!(
            "{method}: {}",
            String::from_utf8_lossy(&[output.stdout, output.stderr].concat())
        )),
    }
}
