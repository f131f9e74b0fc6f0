//! Makes the kubelet's CRI calls with curl, and so shares no code with the agent's client.

use std::{collections::BTreeMap, fs, path::Path, process::Command};

use prost::Message;

use crate::{sandbox::path, wait::WAIT_TIMEOUT};

pub const NAMESPACE_MODE_NODE: i32 = 2;

pub fn call<T: Message + Default>(
    socket: &Path,
    method: &str,
    request: &impl Message,
) -> Result<T, String> {
    let message = request.encode_to_vec();
    let length = (message.len() as u32).to_be_bytes();
    fs::write(path("cri.request"), [&[0][..], &length, &message].concat()).unwrap();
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
    match fs::read(path("cri.response")).unwrap().get(5..) {
        Some(message) => Ok(T::decode(message).unwrap()),
        None => Err(format!(
            "{method}: {}",
            String::from_utf8_lossy(&[output.stdout, output.stderr].concat())
        )),
    }
}

#[derive(Message)]
pub struct RunPodSandboxRequest {
    #[prost(message, required, tag = "1")]
    pub config: PodSandboxConfig,
}

#[derive(Message)]
pub struct PodSandboxConfig {
    #[prost(message, required, tag = "1")]
    pub metadata: PodSandboxMetadata,
    #[prost(message, required, tag = "8")]
    pub linux: LinuxPodSandboxConfig,
}

#[derive(Message)]
pub struct PodSandboxMetadata {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(string, tag = "2")]
    pub uid: String,
    #[prost(string, tag = "3")]
    pub namespace: String,
    #[prost(uint32, tag = "4")]
    pub attempt: u32,
}

#[derive(Message)]
pub struct LinuxPodSandboxConfig {
    #[prost(string, tag = "1")]
    pub cgroup_parent: String,
    #[prost(message, required, tag = "2")]
    pub security_context: LinuxSandboxSecurityContext,
}

#[derive(Message)]
pub struct LinuxSandboxSecurityContext {
    #[prost(message, required, tag = "1")]
    pub namespace_options: NamespaceOption,
}

#[derive(Message)]
pub struct NamespaceOption {
    #[prost(int32, tag = "1")]
    pub network: i32,
}

/// The answer to `RunPodSandbox`, the request to stop one, and how an item of a list begins.
#[derive(Message)]
pub struct SandboxId {
    #[prost(string, tag = "1")]
    pub id: String,
}

#[derive(Message)]
pub struct ListPodSandboxResponse {
    #[prost(message, repeated, tag = "1")]
    pub items: Vec<SandboxId>,
}

#[derive(Message)]
pub struct PodSandboxStatusRequest {
    #[prost(string, tag = "1")]
    pub id: String,
    #[prost(bool, tag = "2")]
    pub verbose: bool,
}

#[derive(Message)]
pub struct PodSandboxStatusResponse {
    #[prost(btree_map = "string, string", tag = "2")]
    pub info: BTreeMap<String, String>,
}
