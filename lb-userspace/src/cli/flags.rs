use std::{net::SocketAddr, path::PathBuf};

use clap::{ArgAction, Args, Parser, ValueEnum};
use ipnet::IpNet;
use tracing::level_filters::LevelFilter;

use super::{
    input::{Credentials, Input},
    values::{capacity, object_name, range, socket_path},
};
use crate::{
    admin::control::Subject,
    cluster::Name,
    datapath::{PacketPath, SocketScope},
};

/// An eBPF Service load balancer for Kubernetes at the edge
#[derive(Parser)]
#[command(name = "nearside", version)]
pub enum Command {
    /// Serve this node's Services
    Run(Box<Run>),
    /// Print each frontend, its backends and the rule that chose them; needs no privileges
    Plan(Box<Plan>),
    /// List the frontends and backends that the kernel holds, with their connections
    Services(Filtered),
    /// Say which endpoints a Service's traffic goes to, and why
    Explain(Explain),
    /// Show the agent's state, the maps' use, and past ejections and outages
    Status(Inspection),
    /// List the packet path's flows
    Flows(Filtered),
    /// Print decisions and drops as they happen
    Trace(Trace),
    /// Test whether this machine can run nearside, and say what is missing
    Check(Check),
    /// Have a DaemonSet's agents clean their nodes, before it is deleted
    Retire(Retire),
    /// Print a shell's completion script
    Completions { shell: clap_complete::Shell },
    /// Detach the programs and remove what a stopped agent left on this node
    Cleanup(Folders),
}

#[derive(Args)]
pub struct Run {
    #[command(flatten)]
    pub input: Input,
    #[command(flatten)]
    pub folders: Folders,
    #[command(flatten)]
    pub machine: Machine,
    /// Whose sockets the hooks serve
    #[arg(long, env = "NEARSIDE_SOCKET_SCOPE", value_name = "SCOPE", default_value = "all")]
    pub socket_scope: SocketScope,
    /// Which devices the packet path attaches to
    #[arg(long, env = "NEARSIDE_PACKET_PATH", value_name = "DEVICES", default_value = "all")]
    pub packet_path: PacketPath,
    /// Where /healthz, /livez and /readyz are served, with commas between several; port 0 is nowhere
    #[arg(
        long,
        env = "NEARSIDE_HEALTHZ_BIND_ADDRESS",
        value_name = "IP:PORT",
        value_delimiter = ',',
        default_value = "[::]:10256"
    )]
    pub healthz_bind_address: Vec<SocketAddr>,
    /// Where /metrics is served; port 0 is nowhere
    #[arg(
        long,
        env = "NEARSIDE_METRICS_BIND_ADDRESS",
        value_name = "IP:PORT",
        default_value = "127.0.0.1:10249"
    )]
    pub metrics_bind_address: SocketAddr,
    /// Clean the node and serve nothing, as the file `disabled` in --state-dir does
    #[arg(long, env = "NEARSIDE_DISABLED", default_value_t = false, action = ArgAction::Set, num_args = 0..=1, default_missing_value = "true")]
    pub disabled: bool,
    /// Let TC forward busy flows; false sends every packet through the node's rules
    #[arg(long, env = "NEARSIDE_FLOW_CACHE", default_value_t = true, action = ArgAction::Set)]
    pub flow_cache: bool,
    /// Move connected UDP sockets when their backend goes; needs the host's PID namespace
    #[arg(long, env = "NEARSIDE_FOLLOW_UDP", default_value_t = true, action = ArgAction::Set)]
    pub follow_udp: bool,
    /// Take backends out that refuse or stay silent, until they pass a probe
    #[arg(long, env = "NEARSIDE_BACKEND_HEALTH", default_value_t = true, action = ArgAction::Set)]
    pub backend_health: bool,
    /// Pods keep their addresses through a reboot, so the snapshot's can be trusted
    #[arg(long, env = "NEARSIDE_STABLE_POD_ADDRESSES", default_value_t = false, action = ArgAction::Set, num_args = 0..=1, default_missing_value = "true")]
    pub stable_pod_addresses: bool,
    /// Talk to the pool's other agents, with the shared keys in this file, one a line
    #[arg(long, env = "NEARSIDE_PEER_KEY_FILE", value_name = "FILE")]
    pub peer_key_file: Option<PathBuf>,
    /// The port for that, the same on every node
    #[arg(long, env = "NEARSIDE_PEER_PORT", value_name = "PORT", default_value_t = 10_357, value_parser = clap::value_parser!(u16).range(1..))]
    pub peer_port: u16,
    /// Have one node of the pool answer ARP and NDP for Services' outside addresses in these ranges
    #[arg(long, env = "NEARSIDE_ANNOUNCE_RANGES", value_name = "CIDRS", value_delimiter = ',', value_parser = range, requires = "peer_key_file")]
    pub announce_ranges: Vec<IpNet>,
    /// Capacity for frontends: one for each address and port of a Service
    #[arg(long, env = "NEARSIDE_MAX_FRONTENDS", value_name = "N", default_value_t = 32_768, value_parser = capacity())]
    pub max_frontends: u32,
    /// Capacity for backends, summed over all frontends
    #[arg(long, env = "NEARSIDE_MAX_BACKENDS", value_name = "N", default_value_t = 104_000, value_parser = capacity())]
    pub max_backends: u32,
    /// Capacity for ClientIP affinity: one for each client and Service port
    #[arg(long, env = "NEARSIDE_MAX_AFFINITY", value_name = "N", default_value_t = 8_192, value_parser = capacity())]
    pub max_affinity: u32,
    /// The least number of connections that conntrack must hold
    #[arg(long, env = "NEARSIDE_MAX_FLOWS", value_name = "N", default_value_t = 131_072, value_parser = capacity())]
    pub max_flows: u32,
    /// error, warn, info or debug
    #[arg(long, env = "NEARSIDE_LOG_LEVEL", value_name = "LEVEL", default_value = "info")]
    pub log_level: LevelFilter,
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
    /// The cgroup whose processes are served [default: the cgroup v2 root]
    #[arg(long, env = "NEARSIDE_CGROUP", value_name = "DIR")]
    pub cgroup: Option<PathBuf>,
    /// The container runtime's CRI socket [default: the usual ones]
    #[arg(long, env = "NEARSIDE_RUNTIME_SOCKET", value_name = "PATH", value_parser = socket_path)]
    pub runtime_socket: Option<PathBuf>,
}

#[derive(Args)]
pub struct Inspection {
    #[command(flatten)]
    pub folders: Folders,
    #[arg(short, long, env = "NEARSIDE_OUTPUT", default_value = "table")]
    pub output: Output,
}

#[derive(Args)]
pub struct Filtered {
    /// Only this Service or address: NAMESPACE/NAME, IP or IP:PORT
    #[arg(value_name = "TARGET")]
    pub only: Option<Subject>,
    #[command(flatten)]
    pub inspection: Inspection,
}

#[derive(Args)]
pub struct Explain {
    /// NAMESPACE/NAME, or the IP:PORT of a frontend or an endpoint
    #[arg(value_name = "TARGET")]
    pub subject: Subject,
    /// Also dial each endpoint, and name the nodes that cannot be reached from here
    #[arg(long, env = "NEARSIDE_PROBE")]
    pub probe: bool,
    #[command(flatten)]
    pub inspection: Inspection,
}

#[derive(Args)]
pub struct Trace {
    #[command(flatten)]
    pub listing: Filtered,
    /// Stop after so many decisions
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
    /// The DaemonSet, whose container is named nearside
    #[arg(long, env = "NEARSIDE_DAEMONSET", value_name = "NAMESPACE/NAME", value_parser = object_name)]
    pub daemonset: Name,
    #[command(flatten)]
    pub credentials: Credentials,
    /// How long to wait for the last node
    #[arg(long, env = "NEARSIDE_TIMEOUT_SECONDS", value_name = "N", default_value_t = 300)]
    pub timeout_seconds: u32,
}

#[derive(Args)]
pub struct Plan {
    #[command(flatten)]
    pub input: Input,
    #[arg(short, long, env = "NEARSIDE_OUTPUT", default_value = "table")]
    pub output: Output,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Output {
    Table,
    Json,
}

#[derive(Args)]
pub struct Folders {
    /// Where maps and links are pinned, on a BPF file system
    #[arg(
        long,
        env = "NEARSIDE_PIN_DIR",
        value_name = "DIR",
        default_value = "/sys/fs/bpf/nearside"
    )]
    pub pin_dir: PathBuf,
    /// Where what must survive a reboot is kept
    #[arg(
        long,
        env = "NEARSIDE_STATE_DIR",
        value_name = "DIR",
        default_value = "/var/lib/nearside"
    )]
    pub state_dir: PathBuf,
}
