//! The commands and their flags. clap prints the doc comments in this file as the `--help` text.

use std::{net::SocketAddr, path::PathBuf};

use clap::{ArgAction, Args, Parser, ValueEnum};
use ipnet::IpNet;
use tracing::level_filters::LevelFilter;

use super::{
    input::{Credentials, Input},
    values::{capacity, namespace, namespaced_name, range, socket_path},
};
use crate::{
    admin::{control::Subject, metrics},
    cluster::Name,
    datapath::{PacketPath, SocketScope},
    peers::PeersWithoutPool,
};

const STATE_DIR: &str = "/var/lib/nearside";

/// An eBPF Service load balancer for Kubernetes at the edge
#[derive(Parser)]
#[command(name = "nearside", version)]
pub enum Command {
    /// Run the agent, which serves this node's Services
    Run(Box<Run>),
    /// Write the status of the LoadBalancer Services that the pools serve; one runs in a cluster
    Controller(Box<Controller>),
    /// Print each frontend, its backends and the rule that chose them; needs no privileges
    Plan(Box<Plan>),
    /// List the frontends and backends in the kernel's maps, with their connection counts
    Services(Filtered),
    /// Show which endpoints a Service's traffic goes to, and why
    Explain(Explain),
    /// Show the agent's state, how full the maps are, and past ejections and outages
    Status(super::status::Flags),
    /// Serve a read-only page that draws the pool, at an address that it prints
    Ui(super::ui::Flags),
    /// List the connections that the packet path has translated
    Flows(Filtered),
    /// Print each choice of a backend, refusal and drop as it happens
    Trace(Trace),
    /// Test whether this machine can run nearside, and show what is missing
    Check(Check),
    /// Disable a DaemonSet's agents and wait until their nodes are clean; run it before you delete
    /// the DaemonSet
    Retire(Retire),
    /// Put a random key for the peers in a Secret, unless it has one
    CreatePeerKey(super::peer_key::Flags),
    /// Print a shell's completion script
    Completions { shell: clap_complete::Shell },
    /// Detach the programs and remove what a stopped agent left on this node
    Cleanup(Cleanup),
}

#[derive(Args)]
pub struct Run {
    #[command(flatten)]
    pub input: Input,
    #[command(flatten)]
    pub folders: Folders,
    #[command(flatten)]
    pub machine: Machine,
    /// Which sockets the socket hooks serve: all, or only those in the host's network namespace
    #[arg(long, env = "NEARSIDE_SOCKET_SCOPE", value_name = "SCOPE", default_value = "all")]
    pub socket_scope: SocketScope,
    /// Which network devices the packet path attaches to
    #[arg(long, env = "NEARSIDE_PACKET_PATH", value_name = "DEVICES", default_value = "all")]
    pub packet_path: PacketPath,
    /// Addresses for /healthz, /livez and /readyz, separated by commas; port 0 turns an address off
    #[arg(
        long,
        env = "NEARSIDE_HEALTHZ_BIND_ADDRESS",
        value_name = "IP:PORT",
        value_delimiter = ',',
        default_value = "[::]:10256"
    )]
    pub healthz_bind_address: Vec<SocketAddr>,
    /// Address for /metrics; port 0 turns it off
    #[arg(
        long,
        env = "NEARSIDE_METRICS_BIND_ADDRESS",
        value_name = "IP:PORT",
        default_value = "127.0.0.1:10249"
    )]
    pub metrics_bind_address: SocketAddr,
    /// Which names from the cluster the metrics hold; whoever can reach their address can read them
    #[arg(long, env = "NEARSIDE_METRICS_NAMES", value_name = "NAMES", default_value = "none")]
    pub metrics_names: metrics::Names,
    /// Remove nearside from the node and serve nothing, like the file `disabled` in --state-dir
    #[arg(long, env = "NEARSIDE_DISABLED", default_value_t = false, action = ArgAction::Set, num_args = 0..=1, default_missing_value = "true")]
    pub disabled: bool,
    /// Forward busy connections directly in TC; false sends every packet through netfilter
    #[arg(long, env = "NEARSIDE_FLOW_CACHE", default_value_t = true, action = ArgAction::Set)]
    pub flow_cache: bool,
    /// Reconnect UDP sockets whose backend is removed; needs the host's PID namespace
    #[arg(long, env = "NEARSIDE_FOLLOW_UDP", default_value_t = true, action = ArgAction::Set)]
    pub follow_udp: bool,
    /// Eject backends that refuse connections or do not answer, until they pass a probe
    #[arg(long, env = "NEARSIDE_BACKEND_HEALTH", default_value_t = true, action = ArgAction::Set)]
    pub backend_health: bool,
    /// Trust the snapshot's pod addresses after a reboot; set it only if pods keep their addresses
    #[arg(long, env = "NEARSIDE_STABLE_POD_ADDRESSES", default_value_t = false, action = ArgAction::Set, num_args = 0..=1, default_missing_value = "true")]
    pub stable_pod_addresses: bool,
    /// Talk to the pool's other agents, using the shared keys in this file, one on each line
    #[arg(long, env = "NEARSIDE_PEER_KEY_FILE", value_name = "FILE")]
    pub peer_key_file: Option<PathBuf>,
    /// Which other nodes without a pool are peers, if this node has none; --announce-ranges implies
    /// all
    #[arg(long, env = "NEARSIDE_PEERS_WITHOUT_POOL", value_name = "NODES", default_value = "all")]
    pub peers_without_pool: PeersWithoutPool,
    /// The port on which the pool's agents talk to each other; it must be the same on every node
    #[arg(long, env = "NEARSIDE_PEER_PORT", value_name = "PORT", default_value_t = 10_357, value_parser = clap::value_parser!(u16).range(1..))]
    pub peer_port: u16,
    /// Have one node of the pool answer ARP and NDP for Services' external addresses in these
    /// ranges
    #[arg(long, env = "NEARSIDE_ANNOUNCE_RANGES", value_name = "CIDRS", value_delimiter = ',', value_parser = range, requires = "peer_key_file")]
    pub announce_ranges: Vec<IpNet>,
    /// Maximum number of frontends; each address and port of a Service is one
    #[arg(long, env = "NEARSIDE_MAX_FRONTENDS", value_name = "N", default_value_t = 32_768, value_parser = capacity())]
    pub max_frontends: u32,
    /// Maximum number of backends, summed over all Service ports
    #[arg(long, env = "NEARSIDE_MAX_BACKENDS", value_name = "N", default_value_t = 104_000, value_parser = capacity())]
    pub max_backends: u32,
    /// Maximum number of ClientIP affinity entries; each client and Service port takes one
    #[arg(long, env = "NEARSIDE_MAX_AFFINITY", value_name = "N", default_value_t = 8_192, value_parser = capacity())]
    pub max_affinity: u32,
    /// Minimum number of connections that conntrack must be able to hold
    #[arg(long, env = "NEARSIDE_MAX_FLOWS", value_name = "N", default_value_t = 131_072, value_parser = capacity())]
    pub max_flows: u32,
    /// How much to log: error, warn, info or debug
    #[arg(long, env = "NEARSIDE_LOG_LEVEL", value_name = "LEVEL", default_value = "info")]
    pub log_level: LevelFilter,
    /// Format of the log
    #[arg(long, env = "NEARSIDE_LOG_FORMAT", value_name = "FORMAT", default_value = "text")]
    pub log_format: LogFormat,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum LogFormat {
    Text,
    Json,
}

#[derive(Args)]
pub struct Machine {
    /// The cgroup whose processes are served [default: the node's cgroup]
    #[arg(long, env = "NEARSIDE_CGROUP", value_name = "DIR")]
    pub cgroup: Option<PathBuf>,
    /// The container runtime's CRI socket [default: the usual paths of containerd, CRI-O and
    /// cri-dockerd]
    #[arg(long, env = "NEARSIDE_RUNTIME_SOCKET", value_name = "PATH", value_parser = socket_path)]
    pub runtime_socket: Option<PathBuf>,
}

#[derive(Args)]
pub struct Cleanup {
    #[command(flatten)]
    pub folders: Folders,
    /// The cgroup whose processes were served [default: the node's cgroup]
    #[arg(long, env = "NEARSIDE_CGROUP", value_name = "DIR")]
    pub cgroup: Option<PathBuf>,
}

#[derive(Args)]
pub struct Inspection {
    #[command(flatten)]
    pub folders: Folders,
    /// Output format
    #[arg(short, long, env = "NEARSIDE_OUTPUT", default_value = "table")]
    pub output: Output,
}

#[derive(Args)]
pub struct Filtered {
    /// Show only this Service or address: NAMESPACE/NAME, a DNS name, IP, IP:PORT or PORT
    #[arg(value_name = "TARGET")]
    pub only: Option<Subject>,
    #[command(flatten)]
    pub inspection: Inspection,
}

#[derive(Args)]
pub struct Explain {
    /// A Service as NAME, NAMESPACE/NAME or its DNS name, a NodePort, or the IP:PORT of a frontend or
    /// an endpoint
    #[arg(value_name = "TARGET", value_parser = |text: &str| text.parse::<Subject>().map(|_| text.to_owned()))]
    pub target: String,
    /// The Service's namespace, unless TARGET names one
    #[arg(short, long, env = "NEARSIDE_NAMESPACE", default_value = "default", value_parser = namespace)]
    pub namespace: String,
    /// List every endpoint and frontend, instead of summarising long lists
    #[arg(long, env = "NEARSIDE_ALL")]
    pub all: bool,
    /// Also probe each endpoint, and list the nodes that cannot be reached from this one
    #[arg(long, env = "NEARSIDE_PROBE")]
    pub probe: bool,
    #[command(flatten)]
    pub inspection: Inspection,
}

#[derive(Args)]
pub struct Trace {
    #[command(flatten)]
    pub listing: Filtered,
    /// Stop after this many decisions
    #[arg(long, env = "NEARSIDE_COUNT", value_name = "N")]
    pub count: Option<u64>,
}

#[derive(Args)]
pub struct Check {
    #[command(flatten)]
    pub machine: Machine,
    #[command(flatten)]
    pub inspection: Inspection,
}

#[derive(Args)]
pub struct Retire {
    /// The DaemonSet to disable; its container must be named nearside
    #[arg(long, env = "NEARSIDE_DAEMONSET", value_name = "NAMESPACE/NAME", value_parser = namespaced_name)]
    pub daemonset: Name,
    #[command(flatten)]
    pub credentials: Credentials,
    /// How many seconds to wait for all nodes to be clean
    #[arg(long, env = "NEARSIDE_TIMEOUT_SECONDS", value_name = "N", default_value_t = 300)]
    pub timeout_seconds: u32,
}

#[derive(Args)]
pub struct Plan {
    #[command(flatten)]
    pub input: Input,
    /// The agent's --announce-ranges, in which Services may list addresses
    #[arg(long, env = "NEARSIDE_ANNOUNCE_RANGES", value_name = "CIDRS", value_delimiter = ',', value_parser = range)]
    pub announce_ranges: Vec<IpNet>,
    /// The agent's --state-dir, which says which of the pool's addresses each Service has had so far
    #[arg(long, env = "NEARSIDE_STATE_DIR", value_name = "DIR", default_value = STATE_DIR)]
    pub state_dir: PathBuf,
    /// Output format
    #[arg(short, long, env = "NEARSIDE_OUTPUT", default_value = "table")]
    pub output: Output,
}

#[derive(Args)]
#[command(mut_arg("node_name", |name| name.required(false).default_value("none").hide(true)))]
pub struct Controller {
    #[command(flatten)]
    pub input: Input,
    /// The agents' --announce-ranges, in which Services may ask for addresses
    #[arg(long, env = "NEARSIDE_ANNOUNCE_RANGES", value_name = "CIDRS", value_delimiter = ',', value_parser = range)]
    pub announce_ranges: Vec<IpNet>,
    /// How much to log: error, warn, info or debug
    #[arg(long, env = "NEARSIDE_LOG_LEVEL", value_name = "LEVEL", default_value = "info")]
    pub log_level: LevelFilter,
    /// Format of the log
    #[arg(long, env = "NEARSIDE_LOG_FORMAT", value_name = "FORMAT", default_value = "text")]
    pub log_format: LogFormat,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Output {
    Table,
    Json,
}

#[derive(Args)]
pub struct Folders {
    /// The folder in which maps and links are pinned; it must be on a BPF file system
    #[arg(
        long,
        env = "NEARSIDE_PIN_DIR",
        value_name = "DIR",
        default_value = "/sys/fs/bpf/nearside"
    )]
    pub pin_dir: PathBuf,
    /// The folder for the snapshot and other files that must survive a reboot
    #[arg(
        long,
        env = "NEARSIDE_STATE_DIR",
        value_name = "DIR",
        default_value = STATE_DIR
    )]
    pub state_dir: PathBuf,
}
