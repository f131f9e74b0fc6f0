//! `nearside run`, which turns the flags into the agent's settings and runs the agent.

use std::io;

use tracing::level_filters::LevelFilter;
use tracing_subscriber::{filter::Targets, prelude::*};

use super::{
    disabled::{self, DisabledBy},
    flags::{Folders, LogFormat, Run},
};
use crate::{
    agent::{self, Ending, PoolSettings, Settings},
    datapath::{Options, PacketPath, SocketScope, cgroup_root},
    peers::PeersWithoutPool,
    util::disk,
};

pub async fn run(flags: Run) -> anyhow::Result<()> {
    start_logging(flags.log_level, flags.log_format);
    let mut health_addresses = flags.healthz_bind_address;
    health_addresses.retain(|address| address.port() != 0);
    if flags.disabled || disk::disable_file(&flags.folders.state_dir).exists() {
        let disabled_by = if flags.disabled { DisabledBy::Flag } else { DisabledBy::File };
        return disabled::run(&flags.folders, flags.machine.cgroup, disabled_by, health_addresses)
            .await;
    }
    let Folders { pin_dir, state_dir } = flags.folders;
    anyhow::ensure!(
        flags.socket_scope == SocketScope::All || flags.packet_path == PacketPath::All,
        "--socket-scope host leaves pods to the packet path, so it needs --packet-path all"
    );
    anyhow::ensure!(
        flags.announce_ranges.is_empty() || flags.packet_path != PacketPath::Off,
        "--announce-ranges draws outside clients, which --packet-path off does not serve"
    );
    let has_hosts =
        flags.input.pool_address_hosts.as_ref().is_some_and(|hosts| !hosts.0.is_empty());
    anyhow::ensure!(
        !has_hosts || flags.packet_path != PacketPath::Off,
        "--pool-address-hosts draws outside clients, which --packet-path off does not serve"
    );
    // A node that left a peer out could not tell whether that peer holds an address.
    let without_pool = match flags.announce_ranges.is_empty() && !has_hosts {
        true => flags.peers_without_pool,
        false => PeersWithoutPool::All,
    };
    let peers = (flags.peer_key_file.is_some() || has_hosts).then_some(without_pool);
    let (source, mut planner) = flags.input.resolve(peers).await?;
    planner.announce_ranges.clone_from(&flags.announce_ranges);
    planner.watches_backends = flags.backend_health;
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
        metrics_names: flags.metrics_names,
        follow_udp: flags.follow_udp,
        runtime_socket: flags.machine.runtime_socket,
        has_stable_pod_addresses: flags.stable_pod_addresses,
        pool: PoolSettings { key_file: flags.peer_key_file, port: flags.peer_port, without_pool },
    };
    match agent::run(source, settings).await? {
        Ending::Signal => Ok(()),
        Ending::DisableFile => disabled::restart(),
    }
}

/// Logs only nearside's own messages. The agent reports its libraries' errors itself, with context.
pub(super) fn start_logging(level: LevelFilter, format: LogFormat) {
    let ours = Targets::new().with_target("lb_userspace", level).with_target("lb_ebpf", level);
    let lines = tracing_subscriber::fmt::layer().with_writer(io::stderr).with_target(false);
    let lines = match format {
        LogFormat::Text => lines.boxed(),
        LogFormat::Json => lines.json().flatten_event(true).boxed(),
    };
    tracing_subscriber::registry().with(ours).with(lines).init();
}
