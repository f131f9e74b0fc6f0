//! The command line.

mod flags;
mod plan;

use std::process::ExitCode;

use anyhow::Context;
use clap::Parser;
use flags::{Command, Folders, Run};
use tracing::level_filters::LevelFilter;
use tracing_subscriber::{filter::Targets, prelude::*};

use crate::{
    agent::{self, Settings},
    datapath::{Options, PacketPath, Pins, SocketScope, cgroup_root, remove_filters},
    network::Network,
    snapshot::Store,
    source::manifests::LastGood,
};

/// Runs the `nearside` command with the process's arguments.
pub fn main() -> ExitCode {
    crate::resolver::use_built_in_sources();
    let command = Command::parse();
    let execute = || {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let outcome = match command {
            Command::Run(flags) => runtime.block_on(run(flags)).map(|()| ExitCode::SUCCESS),
            Command::Plan(flags) => runtime.block_on(plan::print(flags)),
            Command::Cleanup(folders) => cleanup(&folders).map(|()| ExitCode::SUCCESS),
        };
        // A name lookup over a dead link must not hold up the exit.
        runtime.shutdown_background();
        outcome
    };
    execute().unwrap_or_else(|error| {
        eprintln!("error: {error:#}");
        ExitCode::FAILURE
    })
}

async fn run(flags: Run) -> anyhow::Result<()> {
    start_logging(flags.log_level);
    anyhow::ensure!(
        flags.socket_scope == SocketScope::All || flags.packet_path == PacketPath::All,
        "--socket-scope host leaves pods to the packet path, so it needs --packet-path all"
    );
    let (source, planner) = flags.input.resolve().await?;
    let settings = Settings {
        planner,
        cgroup: flags.cgroup.map_or_else(cgroup_root, Ok)?,
        pin_dir: flags.folders.pin_dir,
        state_dir: flags.folders.state_dir,
        options: Options {
            max_frontends: flags.max_frontends,
            max_backends: flags.max_backends,
            max_affinity: flags.max_affinity,
            max_flows: flags.max_flows,
            socket_scope: flags.socket_scope,
            packet_path: flags.packet_path,
            watches_backends: flags.backend_health,
        },
        health_address: Some(flags.healthz_bind_address).filter(|address| address.port() != 0),
        follow_udp: flags.follow_udp,
        runtime_socket: flags.runtime_socket,
        has_stable_pod_addresses: flags.stable_pod_addresses,
    };
    agent::run(source, settings).await
}

fn cleanup(folders: &Folders) -> anyhow::Result<()> {
    if folders.pin_dir.try_exists().context("cannot look at --pin-dir; nearside needs root")? {
        let pins = Pins::open(&folders.pin_dir)?;
        Network::read()?.devices.iter().try_for_each(|device| remove_filters(&device.name))?;
        pins.remove_all()?;
    }
    let removed = LastGood::new(&folders.state_dir)
        .remove_all()
        .and(Store::new(&folders.state_dir).remove_all());
    removed.with_context(|| format!("cannot clean {}", folders.state_dir.display()))
}

/// Libraries stay quiet: the agent reports their failures in its own words.
fn start_logging(level: LevelFilter) {
    let ours = Targets::new().with_target("lb_userspace", level).with_target("lb_ebpf", level);
    let format = tracing_subscriber::fmt::layer().with_writer(std::io::stderr).with_target(false);
    tracing_subscriber::registry().with(ours).with(format).init();
}
