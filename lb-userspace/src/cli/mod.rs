//! The command line.

mod check;
mod cleanup;
mod explain;
mod flags;
mod flows;
mod input;
mod output;
mod plan;
mod preflight;
mod retire;
mod services;
mod status;
mod trace;
mod values;

use std::{io, process::ExitCode};

use clap::{CommandFactory, Parser};
use flags::{Command, Folders, LogFormat, Run};
use ipnet::IpNet;
use tracing::level_filters::LevelFilter;
use tracing_subscriber::{filter::Targets, prelude::*};

use crate::{
    agent::{self, Ending, PoolSettings, Settings},
    datapath::{Options, PacketPath, SocketScope, cgroup_root},
    util::{disk, text::Printable},
};

/// Runs the `nearside` command with the process's arguments.
pub fn main() -> ExitCode {
    crate::util::resolver::use_built_in_sources();
    match execute(Command::parse()) {
        Ok(true) => ExitCode::SUCCESS,
        Ok(false) => ExitCode::FAILURE,
        // A reader such as `head` may leave early.
        Err(error) if error.is::<output::ReaderLeft>() => ExitCode::SUCCESS,
        Err(error) => {
            let text = format!("error: {error:#}");
            // The verifier's log has many lines.
            text.lines().for_each(|line| eprintln!("{}", Printable(line)));
            ExitCode::FAILURE
        }
    }
}

/// False if the command has reported a fault.
fn execute(command: Command) -> anyhow::Result<bool> {
    match command {
        Command::Plan(flags) => return block_on(plan::print(*flags)),
        Command::Status(flags) => return status::print(&flags),
        Command::Check(flags) => return check::print(flags),
        Command::Run(flags) => block_on(run(*flags))?,
        Command::Services(flags) => services::print(&flags)?,
        Command::Explain(flags) => explain::print(flags)?,
        Command::Flows(flags) => flows::print(&flags)?,
        Command::Trace(flags) => trace::print(&flags)?,
        Command::Retire(flags) => block_on(retire::run(flags))?,
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Command::command(), "nearside", &mut script);
            output::write(&script)?;
        }
        Command::Cleanup(Folders { pin_dir, state_dir }) => {
            cleanup::detach(&pin_dir)?;
            cleanup::forget(&state_dir)?;
        }
    }
    Ok(true)
}

fn block_on<T>(work: impl Future<Output = anyhow::Result<T>>) -> anyhow::Result<T> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let outcome = runtime.block_on(work);
    // A name lookup over a dead link must not hold up the exit.
    runtime.shutdown_background();
    outcome
}

async fn run(flags: Run) -> anyhow::Result<()> {
    start_logging(flags.log_level, flags.log_format);
    let Folders { pin_dir, state_dir } = flags.folders;
    let mut health_addresses = flags.healthz_bind_address;
    health_addresses.retain(|address| address.port() != 0);
    if flags.disabled || disk::disable_file(&state_dir).exists() {
        return cleanup::run((&pin_dir, &state_dir), flags.disabled, health_addresses).await;
    }
    anyhow::ensure!(
        flags.socket_scope == SocketScope::All || flags.packet_path == PacketPath::All,
        "--socket-scope host leaves pods to the packet path, so it needs --packet-path all"
    );
    anyhow::ensure!(
        flags.announce_ranges.is_empty() || flags.packet_path != PacketPath::Off,
        "--announce-ranges draws outside clients, which --packet-path off does not serve"
    );
    let (source, planner) = flags.input.resolve(flags.peer_key_file.is_some()).await?;
    let settings = Settings {
        planner,
        cgroup: flags.machine.cgroup.map_or_else(cgroup_root, Ok)?,
        pin_dir,
        state_dir,
        options: Options {
            max_frontends: flags.max_frontends,
            max_backends: flags.max_backends,
            max_affinity: flags.max_affinity,
            max_flows: flags.max_flows,
            socket_scope: flags.socket_scope,
            packet_path: flags.packet_path,
            caches_flows: flags.flow_cache && flags.packet_path != PacketPath::Off,
            watches_backends: flags.backend_health,
        },
        health_addresses,
        metrics_address: Some(flags.metrics_bind_address).filter(|address| address.port() != 0),
        follow_udp: flags.follow_udp,
        runtime_socket: flags.machine.runtime_socket,
        has_stable_pod_addresses: flags.stable_pod_addresses,
        pool: flags.peer_key_file.map(|key_file| PoolSettings {
            key_file,
            port: flags.peer_port,
            announce_ranges: IpNet::aggregate(&flags.announce_ranges),
        }),
    };
    match agent::run(source, settings).await? {
        Ending::Signal => Ok(()),
        Ending::DisableFile => cleanup::start_over(),
    }
}

/// Libraries stay quiet: the agent reports their failures in its own words.
fn start_logging(level: LevelFilter, format: LogFormat) {
    let ours = Targets::new().with_target("lb_userspace", level).with_target("lb_ebpf", level);
    let lines = tracing_subscriber::fmt::layer().with_writer(io::stderr).with_target(false);
    let lines = match format {
        LogFormat::Text => lines.boxed(),
        LogFormat::Json => lines.json().flatten_event(true).boxed(),
    };
    tracing_subscriber::registry().with(ours).with(lines).init();
}
