//! The messages of CRI v1 that nearside uses, with only the fields that it reads.
//!
//! The names and field numbers are those of `k8s.io/cri-api/pkg/apis/runtime/v1/api.proto`.

use std::net::IpAddr;

use prost::Message;

use super::grpc::{Channel, Error};

pub const SANDBOX_READY: i32 = 0;
pub const NAMESPACE_MODE_NODE: i32 = 2;

pub async fn list(channel: &Channel) -> Result<Vec<PodSandbox>, Error> {
    let response: ListPodSandboxResponse =
        channel.call("/runtime.v1.RuntimeService/ListPodSandbox", &()).await?;
    Ok(response.items)
}

pub async fn status(channel: &Channel, id: &str) -> Result<PodSandboxStatus, Error> {
    let request = PodSandboxStatusRequest { pod_sandbox_id: id.into() };
    let response: PodSandboxStatusResponse =
        channel.call("/runtime.v1.RuntimeService/PodSandboxStatus", &request).await?;
    response.status.ok_or(Error::Malformed)
}

#[derive(Message)]
pub struct ListPodSandboxResponse {
    #[prost(message, repeated, tag = "1")]
    pub items: Vec<PodSandbox>,
}

#[derive(Clone, Message)]
pub struct PodSandbox {
    #[prost(string, tag = "1")]
    pub id: String,
    #[prost(message, required, tag = "2")]
    pub metadata: PodSandboxMetadata,
    #[prost(int32, tag = "3")]
    pub state: i32,
    #[prost(int64, tag = "4")]
    pub created_at: i64,
}

impl PodSandbox {
    pub fn is_ready(&self) -> bool {
        self.state == SANDBOX_READY
    }
}

#[derive(Clone, Message)]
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
pub struct PodSandboxStatusRequest {
    #[prost(string, tag = "1")]
    pub pod_sandbox_id: String,
}

#[derive(Message)]
pub struct PodSandboxStatusResponse {
    #[prost(message, optional, tag = "1")]
    pub status: Option<PodSandboxStatus>,
}

#[derive(Clone, Message)]
pub struct PodSandboxStatus {
    #[prost(int32, tag = "3")]
    pub state: i32,
    #[prost(message, required, tag = "5")]
    pub network: PodSandboxNetworkStatus,
    #[prost(message, required, tag = "6")]
    pub linux: LinuxPodSandboxStatus,
}

impl PodSandboxStatus {
    pub fn is_on_host_network(&self) -> bool {
        self.linux.namespaces.options.network == NAMESPACE_MODE_NODE
    }

    /// Returns the sandbox's addresses. A stopped sandbox has none, even if the runtime still shows
    /// the old ones.
    pub fn addresses(&self) -> Box<[IpAddr]> {
        if self.state != SANDBOX_READY {
            return Box::default();
        }
        let more = self.network.additional_ips.iter().map(|more| &more.ip);
        [&self.network.ip].into_iter().chain(more).filter_map(|ip| ip.parse().ok()).collect()
    }
}

#[derive(Clone, Message)]
pub struct PodSandboxNetworkStatus {
    #[prost(string, tag = "1")]
    pub ip: String,
    #[prost(message, repeated, tag = "2")]
    pub additional_ips: Vec<PodIp>,
}

#[derive(Clone, Message)]
pub struct PodIp {
    #[prost(string, tag = "1")]
    pub ip: String,
}

#[derive(Clone, Message)]
pub struct LinuxPodSandboxStatus {
    #[prost(message, required, tag = "1")]
    pub namespaces: Namespace,
}

#[derive(Clone, Message)]
pub struct Namespace {
    #[prost(message, required, tag = "2")]
    pub options: NamespaceOption,
}

#[derive(Clone, Message)]
pub struct NamespaceOption {
    #[prost(int32, tag = "1")]
    pub network: i32,
}
