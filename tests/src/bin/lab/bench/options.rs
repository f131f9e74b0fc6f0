//! The benchmark's parts and flags.
//!
//! `xtask` compiles this file too, so that it can print help and reject a mistake before it builds
//! anything. The file may therefore depend on nothing but clap.

use std::path::PathBuf;

#[derive(clap::Args)]
pub struct Options {
    /// Run only these parts
    pub parts: Vec<Part>,
    /// Take fewer samples, stop at 1,000 Services, and leave out autonomy and peers
    #[arg(long)]
    pub quick: bool,
    /// Leave kube-proxy out
    #[arg(long)]
    pub alone: bool,
    /// Write the tables and the chart into the pages of this folder [default: docs]
    #[arg(
        long,
        value_name = "FOLDER",
        num_args = 0..=1,
        default_missing_value = "docs",
        conflicts_with_all = ["parts", "quick", "alone"]
    )]
    pub publish: Option<PathBuf>,
}

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub enum Part {
    /// Start, memory, changes and connects with 100 Services
    Small,
    /// 100 Services, with the agent limited as on a small board
    Board,
    /// The node's own cost per packet and per NodePort connection
    Packets,
    /// Requests to nginx and CoreDNS, and a bulk transfer, for one second of CPU
    Work,
    /// A Service with very many endpoints, and a pool with very many Nodes
    Extremes,
    /// 1,000 Services, with UDP, idle CPU and the run time of each BPF program
    Medium,
    /// 10,000 Services
    Large,
    /// What ten times the Services, ports, addresses, endpoints, Nodes or files cost
    Growth,
    /// How fast a node reacts with the API server unreachable
    Autonomy,
    /// How fast a pool of peers heals, and how much its agents send
    Peers,
}
