//! The agent's responses to `status`, `services`, `flows` and `trace`. The field names appear in
//! those commands' JSON output, so they must not change.

use std::{
    collections::BTreeMap,
    fmt,
    net::{IpAddr, SocketAddr},
};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::{
    admin::history::Incident,
    cluster::{Port, Service},
    peers::PeerState,
    reconcile::ByTier,
};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct ServiceName {
    pub namespace: String,
    pub name: String,
    pub port_name: String,
}

impl ServiceName {
    pub fn new(service: &Service, port: &Port) -> Self {
        let (namespace, name) = service.name.parts();
        Self { namespace: namespace.into(), name: name.into(), port_name: port.name.to_string() }
    }
}

impl fmt::Display for ServiceName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.namespace, self.name)
    }
}

/// Names the Service that a frontend belongs to, which the kernel's maps do not record.
#[derive(Deserialize, Serialize)]
pub struct Owner {
    /// The frontend's key in the maps, as raw words.
    pub frontend: [u32; 5],
    pub service: ServiceName,
    pub kind: String,
    /// The connections that were counted for the frontend's earlier backend sets.
    pub connections: Option<ByTier>,
}

#[derive(Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct AgentStatus {
    pub version: String,
    pub node: String,
    pub pool: Option<String>,
    pub started: Timestamp,
    pub healthy: bool,
    pub source: String,
    /// Where the served state comes from: `nothing`, `snapshot` or `list`.
    pub serving_from: String,
    pub data_age_seconds: Option<u64>,
    pub services: usize,
    pub runtime_connected: bool,
    pub devices: Vec<String>,
    pub device_failure: Option<String>,
    /// What something else has damaged in the kernel, and the agent has not mended yet.
    #[serde(default)]
    pub damage: Vec<String>,
    /// The node's settings that keep something from working, each with its fix.
    #[serde(default)]
    pub warnings: Vec<String>,
    pub ejected: Vec<String>,
    /// The most recently reported problems, which may have been fixed since.
    pub problems: Vec<String>,
    pub history: Vec<Incident>,
    /// The state of the pool. It is `None` if there is no `--peer-key-file` and no address is
    /// announced.
    pub peers: Option<PoolStatus>,
}

#[derive(Deserialize, Serialize)]
pub struct PoolStatus {
    #[serde(rename = "nodes")]
    pub peers: Vec<PeerStatus>,
    pub addresses: Vec<Holder>,
    /// The number of rejected datagrams, by cause.
    pub rejected: BTreeMap<String, u64>,
}

#[derive(Deserialize, Serialize)]
pub struct PeerStatus {
    pub node: String,
    pub address: Option<IpAddr>,
    pub state: PeerState,
    /// False once the peer's report has expired, so that the API server's endpoints for that node
    /// are used again.
    #[serde(rename = "heeded")]
    pub is_trusted: bool,
    pub pods: usize,
}

/// An outside address and the node that answers for it, if any.
#[derive(Deserialize, Serialize)]
pub struct Holder {
    pub address: IpAddr,
    pub node: Option<String>,
}

/// One line of `nearside trace`.
#[derive(Default, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct TraceLine {
    pub time: Timestamp,
    /// One of `sent`, `refused` and `dropped`, or `lost` for decisions that came too fast to be
    /// shown.
    pub outcome: String,
    pub cause: String,
    pub client: Option<SocketAddr>,
    pub process: Option<u32>,
    pub command: Option<String>,
    /// The client's pod as `namespace/name`, if it is on this node.
    pub pod: Option<String>,
    pub frontend: Option<SocketAddr>,
    pub protocol: Option<String>,
    pub service: Option<ServiceName>,
    pub backend: Option<SocketAddr>,
    /// The backend's pod, if it is on this node.
    pub backend_pod: Option<String>,
    pub node: Option<String>,
    pub tier: Option<String>,
    pub count: u64,
}
