use std::path::PathBuf;

use clap::{ArgAction, Args, Parser, ValueEnum, builder::NonEmptyStringValueParser, value_parser};
use http::Uri;
use tracing::level_filters::LevelFilter;

use crate::{
    cluster::{DEFAULT_POOL_LABELS, Locality, Topology},
    plan::Planner,
    source::{Source, api},
};

/// An eBPF Service load balancer for Kubernetes at the edge
#[derive(Parser)]
#[command(name = "nearside", version)]
pub enum Command {
    /// Serve this node's Services
    Run(Run),
    /// Print each frontend, its backends and the rule that chose them; needs no privileges
    Plan(Plan),
    /// Detach the programs and remove what a stopped agent left on this node
    Cleanup(Folders),
}

#[derive(Args)]
pub struct Run {
    #[command(flatten)]
    pub input: Input,
    #[command(flatten)]
    pub folders: Folders,
    /// The cgroup whose processes are served [default: the cgroup v2 root]
    #[arg(long, env = "NEARSIDE_CGROUP", value_name = "DIR")]
    pub cgroup: Option<PathBuf>,
    /// Move connected UDP sockets when their backend goes; needs the host's PID namespace
    #[arg(long, env = "NEARSIDE_FOLLOW_UDP", default_value_t = true, action = ArgAction::Set)]
    pub follow_udp: bool,
    /// Capacity for frontends: one for each address and port of a Service
    #[arg(long, env = "NEARSIDE_MAX_FRONTENDS", value_name = "N", default_value_t = 65_536, value_parser = capacity())]
    pub max_frontends: u32,
    /// Capacity for backends, summed over all frontends
    #[arg(long, env = "NEARSIDE_MAX_BACKENDS", value_name = "N", default_value_t = 131_072, value_parser = capacity())]
    pub max_backends: u32,
    /// Capacity for ClientIP affinity: one for each client and Service port
    #[arg(long, env = "NEARSIDE_MAX_AFFINITY", value_name = "N", default_value_t = 8_192, value_parser = capacity())]
    pub max_affinity: u32,
    /// error, warn, info or debug
    #[arg(long, env = "NEARSIDE_LOG_LEVEL", value_name = "LEVEL", default_value = "info")]
    pub log_level: LevelFilter,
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

/// What a plan is made from.
#[derive(Args)]
pub struct Input {
    /// This node's name in the cluster
    #[arg(long, env = "NEARSIDE_NODE_NAME", value_name = "NAME", value_parser = NonEmptyStringValueParser::new())]
    node_name: String,
    /// Reach the API server with this file, in place of in-cluster credentials
    #[arg(long, env = "NEARSIDE_KUBECONFIG", value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// The API server's own address, since its ClusterIP does not work before nearside does
    #[arg(long, env = "NEARSIDE_API_SERVER", value_name = "URL", value_parser = server_url)]
    api_server: Option<Uri>,
    /// Read YAML or JSON from this folder or file, in place of an API server
    #[arg(long, env = "NEARSIDE_MANIFESTS", value_name = "PATH", conflicts_with_all = ["kubeconfig", "api_server"])]
    manifests: Option<PathBuf>,
    /// Tiers for Services that ask for none, such as node,pool,any
    #[arg(long, env = "NEARSIDE_DEFAULT_LOCALITY", value_name = "TIERS", default_value = "any")]
    default_locality: Locality,
    /// Node labels that name a pool; the first that a node has counts
    #[arg(long, env = "NEARSIDE_POOL_LABEL", value_name = "KEYS", value_delimiter = ',', default_values = DEFAULT_POOL_LABELS, value_parser = label_key)]
    pool_label: Vec<String>,
}

impl Input {
    pub async fn resolve(self) -> anyhow::Result<(Source, Planner)> {
        let source = match self.manifests {
            Some(path) => Source::Manifests(path),
            None => {
                let config = api::configure(self.kubeconfig.as_deref(), self.api_server).await?;
                Source::Api(Box::new(config))
            }
        };
        let topology =
            Topology { node: self.node_name.trim().into(), pool_labels: self.pool_label };
        Ok((source, Planner { topology, default_locality: self.default_locality }))
    }
}

fn capacity() -> clap::builder::RangedI64ValueParser<u32> {
    value_parser!(u32).range(1..=1 << 24)
}

fn server_url(text: &str) -> Result<Uri, &'static str> {
    let url =
        text.parse().ok().filter(|url: &Uri| matches!(url.scheme_str(), Some("http" | "https")));
    url.ok_or("write a URL such as https://192.0.2.1:6443")
}

fn label_key(text: &str) -> Result<String, &'static str> {
    let key = text.trim();
    crate::cluster::is_label_key(key).then(|| key.into()).ok_or("not a label key")
}
