//! Everything that nearside keeps in the kernel. It all outlives the agent, so traffic keeps
//! flowing while the agent restarts.
//!
//! [`Datapath`] ties the parts together. `loader` loads the programs and pins them, `maps` gives
//! typed access to their maps, and `devices` attaches the TC programs. `nftables` and `conntrack`
//! do the packet path's NAT. `flow_cache` approves busy flows for TC to forward, and
//! `udp_reconnect` moves connected UDP sockets off backends that have gone. `namespaces` tells the
//! hooks where to translate. `inspect` reads the kernel's state for the commands, and `migration`
//! takes over the flows of release 0.1.0. `audit` restores the pins and programs that something
//! else has removed.

mod audit;
mod conntrack;
mod devices;
mod flow_cache;
mod inspect;
mod loader;
mod maps;
mod migration;
mod namespaces;
mod nftables;
mod options;
mod sys;
pub mod udp_reconnect;

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    net::IpAddr,
    os::fd::AsFd,
    path::{Path, PathBuf},
    thread,
    time::Instant,
};

use anyhow::Context;
pub use audit::{Damage, Findings};
use aya::{
    Ebpf,
    maps::{Array, MapData},
};
use aya_log::EbpfLogger;
pub use conntrack::{
    Conntrack, KERNEL_OPTIONS as CONNTRACK_OPTIONS, Progress, Stale, Sweeper, Timeouts,
    raise_limits,
};
use devices::Devices;
pub use devices::{
    DeviceFailure, elements as device_elements,
    tc::{probe_tc_attach, remove_filters},
};
use flow_cache::FlowCache;
pub use inspect::{ActiveBackends, Inspector, Usage};
use lb_common::{
    Address, Counts, HealthEvent, Ip, ListedPod, OfferKey, StoredOffer, TraceEvent, Tracing,
    layout_version,
};
use loader::{
    Loaded,
    hooks::{self, Hook},
    host,
    pins::Pin,
};
pub use loader::{
    cgroup::{cgroup_root, is_in_the_machines_pid_namespace, open as open_cgroup},
    exclusive::remove_leftovers,
    hooks::probe_hooks,
    lift_memory_limit, load,
    pins::Pins,
};
use maps::{AgentMaps, CachedFlows};
#[cfg(test)]
pub use maps::{ArrayMap, Scan, Stores};
pub use maps::{
    Connections, FrontendBitmap, Map, PinnedStore, ScanMap, ServiceMaps, SetMaps, SourceRange,
    SpreadMaps, Unsaved, WriteMap, ring::Ring,
};
use migration::Migration;
pub use migration::OldFrontend;
pub use namespaces::NamespacePaths;
pub use nftables::{
    Element, Elements, KERNEL_OPTIONS as NFTABLES_OPTIONS, Neighbour, Notice, PASSING_OPTIONS,
    Passing, Table, TraceEvent as TableTraceEvent, Watch,
};
pub use options::{Options, PacketPath, SocketScope, max_chunks};
use rustix::{
    event::{PollFd, PollFlags, poll},
    io::Errno,
};
use tokio::sync::watch;

use crate::{
    cluster::PodId,
    network::{Device, Network},
    util::disk,
};

/// The loaded programs and their maps. They affect no traffic until [`Datapath::activate`] is
/// called.
pub struct Datapath {
    ebpf: Ebpf,
    agent_maps: AgentMaps,
    pins: Pins,
    /// The pin of each map that has one, by name. This and `hooks` are empty until
    /// [`Datapath::activate`] is called.
    map_pins: BTreeMap<String, Pin>,
    hooks: Vec<Hook>,
    cgroup: PathBuf,
    options: Options,
    adopted: BTreeSet<String>,
    fresh: BTreeSet<String>,
    devices: Devices,
    migration: Option<Migration>,
}

impl Datapath {
    /// Does every step that is likely to fail, without affecting any traffic.
    pub fn load(pins: Pins, cgroup: &Path, options: Options) -> anyhow::Result<Self> {
        open_cgroup(cgroup)?;
        let Loaded { ebpf, agent_maps, adopted, fresh } = load(options, Some(&pins))?;
        let devices = Devices::new(options.packet_path, program_map(&ebpf, "devices")?)?;
        Ok(Self {
            ebpf,
            agent_maps,
            pins,
            map_pins: BTreeMap::new(),
            hooks: Vec::new(),
            cgroup: cgroup.into(),
            options,
            adopted,
            fresh,
            devices,
            migration: None,
        })
    }

    /// Whether the Service maps are the ones that a previous agent's programs are serving from.
    pub fn has_adopted_services(&self) -> bool {
        self.adopted.contains(ServiceMaps::NAMES[0])
    }

    /// Returns what the Service maps of release 0.1.0 hold, or `None` if that release has left
    /// none.
    pub fn old_frontends(&self) -> anyhow::Result<Option<Vec<OldFrontend>>> {
        migration::old_frontends(&self.pins).context("cannot read the maps of release 0.1.0")
    }

    /// Attaches these programs in place of a previous agent's, which have kept serving from their
    /// maps until now. After a failure or a crash, each hook has either the old program or the new
    /// one, and both work.
    pub fn activate(
        &mut self,
        network: &Network,
        table: Option<&mut Table>,
    ) -> anyhow::Result<Option<DeviceFailure>> {
        let earlier = self.pins.map("affinity");
        if self.fresh.contains("affinity")
            && earlier.exists()
            && let Err(error) = maps::copy_affinity(&earlier, self.map("affinity")?)
        {
            tracing::warn!("clients lose their affinity: {error:#}");
        }
        // Unused pins are removed first, so that a crash below cannot leave a mixture of old and
        // new Service maps pinned.
        for (pin, name, version) in self.pins.maps() {
            let is_in_use = self.adopted.contains(&name) && version == layout_version(&name);
            let migrates = self.options.has_packet_path()
                && version == 1
                && migration::MAPS.contains(&name.as_str());
            if !is_in_use && !migrates {
                disk::remove(&pin)?;
            }
        }
        self.pins.remove_exporters()?;
        for name in &self.adopted {
            self.map_pins.insert(name.clone(), Pin::found_at(self.pins.map(name)));
        }
        self.fresh.clone().iter().try_for_each(|name| self.pin(name))?;
        let cgroup = open_cgroup(&self.cgroup)?;
        host::identify(self.map("host")?, || {
            self.hooks = hooks::attach_all(&mut self.ebpf, &self.pins, &cgroup, self.options)?;
            Ok(())
        })?;
        tracing::info!("attached the socket hooks to {}", self.cgroup.display());
        if !self.options.has_packet_path() {
            Table::remove().context("cannot remove the nftables table")?;
        }
        if !self.options.caches_flows {
            // With the cache off, nothing would remove a previous agent's entries when their
            // connections end.
            self.cached_flows()?.clear()?;
        }
        if let Some(table) = table {
            self.migration = Migration::begin(&self.pins, table)?;
        }
        Ok(self.sync_devices(network))
    }

    fn pin(&mut self, name: &str) -> anyhow::Result<()> {
        let (map, path) = (self.map(name)?, self.pins.map(name));
        Pins::replace(&path, |draft| Ok(map.pin(draft)?))?;
        self.map_pins.insert(name.into(), Pin::found_at(path));
        Ok(())
    }

    /// Attaches the TC programs to new devices, and replaces a previous agent's programs on the
    /// others.
    pub fn sync_devices(&mut self, network: &Network) -> Option<DeviceFailure> {
        let failure = self.devices.follow(&mut self.ebpf, &self.pins, network);
        if failure.is_none()
            && let Some(migration) = &self.migration
        {
            if let Err(error) = migration.finish() {
                let message = format!("cannot finish the upgrade: {error}");
                return Some(DeviceFailure { message, affects_uplink: false });
            }
            self.migration = None;
        }
        failure
    }

    /// Takes each address of each pod that the container runtime reports. The devices of these pods
    /// need not wait any longer for their programs.
    pub fn set_started_pods(&mut self, addresses: impl Iterator<Item = (IpAddr, PodId)>) {
        self.devices.set_started_pods(addresses);
    }

    /// Returns the time at which [`Self::sync_devices`] has a deferred device to attach to.
    pub fn next_device_due(&self) -> Option<Instant> {
        self.devices.next_due()
    }

    pub fn backend_ids(&self) -> anyhow::Result<Box<dyn WriteMap<Address, u32>>> {
        Ok(Box::new(maps::hash_map(self.map("backend_ids")?)?))
    }

    pub fn leases(&self) -> anyhow::Result<Box<dyn Map<Ip, lb_common::Lease>>> {
        Ok(Box::new(maps::hash_map(self.map("leases")?)?))
    }

    /// Returns the backend ids that the currently attached programs put into tags. They are read
    /// from the pin, because this agent may not have adopted that map.
    pub fn inherited_ids(&self) -> anyhow::Result<HashMap<Address, u32>> {
        let (pin, mut ids) = (self.pins.map("backend_ids"), HashMap::new());
        if pin.exists() {
            sys::each(&MapData::from_pin(pin)?, |backend, id| _ = ids.insert(backend, id))?;
        }
        Ok(ids)
    }

    fn cached_flows(&self) -> anyhow::Result<CachedFlows> {
        CachedFlows::new(self.map("flow_cache")?)
    }

    pub fn start_sweeper(&self) -> anyhow::Result<Sweeper> {
        Ok(Sweeper::start(self.connections()?, self.cached_flows()?)?)
    }

    pub fn start_flow_cache(&mut self, network: watch::Receiver<Network>) -> anyhow::Result<()> {
        let reports = self.take_map("busy_flows")?;
        Ok(FlowCache::new(|name| self.map(name), reports, network)?.start()?)
    }

    pub fn service_maps(&self) -> anyhow::Result<ServiceMaps> {
        ServiceMaps::new(|name| self.map(name))
    }

    pub fn connections(&self) -> anyhow::Result<Connections> {
        Connections::new(|name| self.map(name))
    }

    pub fn unsaved(&self) -> anyhow::Result<Unsaved> {
        Unsaved::new(self.map(AgentMaps::UNSAVED)?)
    }

    pub fn pod_ip_overrides(&self) -> anyhow::Result<PinnedStore<ListedPod, Ip>> {
        PinnedStore::new(self.map(AgentMaps::POD_IP_OVERRIDES)?)
    }

    pub fn probe_verdicts(&self) -> anyhow::Result<PinnedStore<Address, u32>> {
        PinnedStore::new(self.map(AgentMaps::PROBE_VERDICTS)?)
    }

    pub fn spread_maps(&self) -> anyhow::Result<SpreadMaps> {
        SpreadMaps::new(|name| self.map(name))
    }

    pub fn peer_offers(&self) -> anyhow::Result<PinnedStore<OfferKey, StoredOffer>> {
        PinnedStore::new(self.map(AgentMaps::PEER_OFFERS)?)
    }

    pub fn tally(&self) -> anyhow::Result<PinnedStore<Address, Counts>> {
        PinnedStore::new(self.map(AgentMaps::TALLY)?)
    }

    pub fn health_events(&mut self) -> anyhow::Result<Ring<HealthEvent>> {
        Ring::new(self.take_map("health_events")?)
    }

    pub fn watch_slots(&self) -> anyhow::Result<Array<MapData, lb_common::WatchSlot>> {
        maps::array(self.map("watch_slots")?)
    }

    /// Returns the ring of trace events, and the map that turns them on.
    pub fn trace_events(&mut self) -> anyhow::Result<(Ring<TraceEvent>, Array<MapData, Tracing>)> {
        let switch = maps::array(self.map("tracing")?)?;
        Ok((Ring::new(self.take_map("trace_events")?)?, switch))
    }

    /// Returns the map that tells, among other things, the address of each pod's network namespace.
    pub fn namespaces(&self) -> anyhow::Result<Box<dyn Map<u64, lb_common::Namespace>>> {
        Ok(Box::new(maps::hash_map(self.map("namespaces")?)?))
    }

    /// Returns a new handle on one of the programs' maps or of the agent's own.
    fn map(&self, name: &str) -> anyhow::Result<MapData> {
        self.agent_maps.get(name).map_or_else(|| program_map(&self.ebpf, name), duplicate)
    }

    fn take_map(&mut self, name: &str) -> anyhow::Result<aya::maps::Map> {
        self.ebpf.take_map(name).with_context(|| format!("the programs lack the map {name}"))
    }

    pub fn inspector(&self) -> anyhow::Result<Inspector> {
        Inspector::new(|name| self.map(name))
    }

    pub fn is_attached_to(&self, device: &Device) -> bool {
        self.devices.is_attached_to(device)
    }

    /// Starts a thread that passes the programs' log records to the agent's log.
    pub fn forward_log(&mut self) -> anyhow::Result<()> {
        let mut log = EbpfLogger::init(&mut self.ebpf)?;
        thread::Builder::new().name("kernel-log".into()).spawn(move || {
            while let Ok(_) | Err(Errno::INTR) = poll(&mut [PollFd::new(&log, PollFlags::IN)], None)
            {
                log.flush();
            }
        })?;
        Ok(())
    }
}

/// Returns a new handle on one of the programs' maps.
fn program_map(ebpf: &Ebpf, name: &str) -> anyhow::Result<MapData> {
    use aya::maps::Map::{Array, HashMap, LpmTrie, LruHashMap, PerCpuArray, SkStorage};
    let Some(
        Array(map) | HashMap(map) | LpmTrie(map) | LruHashMap(map) | PerCpuArray(map)
        | SkStorage(map),
    ) = ebpf.map(name)
    else {
        anyhow::bail!("the programs lack the map {name}");
    };
    duplicate(map)
}

fn duplicate(map: &MapData) -> anyhow::Result<MapData> {
    Ok(MapData::from_fd(map.fd().as_fd().try_clone_to_owned()?)?)
}
