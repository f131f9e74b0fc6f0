//! The kernel's side: loading the programs, and the pinned maps and links that outlive the agent.

mod cgroup;
mod devices;
mod host;
mod links;
mod maps;
mod pins;
mod sys;
mod tc;

use std::{collections::BTreeSet, fs::File, os::fd::AsFd, path::Path, thread};

use anyhow::Context;
use aya::{
    Ebpf, EbpfLoader,
    maps::{MapData, MapInfo},
    programs::{CgroupSockAddr, Program, ProgramType},
    sys::{BpfHelper, is_helper_supported},
};
use aya_log::{EbpfLogger, Level};
pub use cgroup::cgroup_root;
use devices::Devices;
pub use devices::PacketPath;
#[cfg(test)]
pub use maps::Map;
pub use maps::{Connections, ServiceMaps};
pub use pins::Pins;
use rustix::{
    event::{PollFd, PollFlags, poll},
    io::Errno,
    process::{Resource, Rlimit, setrlimit},
};
pub use tc::remove_filters;

use crate::network::Network;

static OBJECT: &[u8] = aya::include_bytes_aligned!(env!("NEARSIDE_EBPF_OBJECT"));

const SERVICE_MAPS: [&str; 5] =
    ["frontends", "backends", "members", "source_ranges", "frontend_filter"];
/// The maps of a group refer to each other, so the programs still serving must keep all or none.
const GROUPS: [&[&str]; 2] = [&SERVICE_MAPS, &["flows", "flow_index", "flow_filter"]];
const KEYS_PER_FLOW: u32 = 6;

#[derive(Clone, Copy, Debug)]
pub struct Options {
    pub max_frontends: u32,
    pub max_backends: u32,
    pub max_affinity: u32,
    pub max_flows: u32,
    pub socket_scope: SocketScope,
    pub packet_path: PacketPath,
}

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub enum SocketScope {
    All,
    /// Pods use the packet path, so that a sidecar sees the Service address
    Host,
}

impl Options {
    fn flows(self) -> u32 {
        if self.packet_path == PacketPath::Off { 1 } else { self.max_flows }
    }

    fn capacities(self) -> [(&'static str, u32); 7] {
        [
            ("frontends", self.max_frontends),
            ("backends", self.max_backends),
            ("members", self.max_backends),
            ("source_ranges", self.max_backends),
            ("affinity", self.max_affinity),
            ("flows", self.flows()),
            ("flow_index", self.flows() * KEYS_PER_FLOW),
        ]
    }
}

/// Loaded programs and their maps. Traffic meets them only after [`Datapath::activate`].
pub struct Datapath {
    ebpf: Ebpf,
    pins: Pins,
    cgroup: File,
    /// Maps that were made anew, because none of the right shape was pinned.
    unpinned: BTreeSet<String>,
    devices: Devices,
}

impl Datapath {
    pub fn load(pins: Pins, cgroup: &Path, options: Options) -> anyhow::Result<Self> {
        let cgroup = cgroup::open(cgroup)?;
        // Before Linux 5.11, maps count against this limit. Later kernels do not need it.
        let _ = setrlimit(Resource::Memlock, Rlimit { current: None, maximum: None });
        let has_set_retval =
            is_helper_supported(ProgramType::CgroupSockAddr, BpfHelper::BPF_FUNC_set_retval)
                .context("cannot load BPF programs; nearside needs root and CONFIG_CGROUP_BPF")?;
        let has_set_retval = u8::from(has_set_retval);
        // The programs log at the debug level only: each live log statement costs the verifier
        // several times what a whole program does, and so delays the start.
        let log_level =
            if tracing::enabled!(tracing::Level::DEBUG) { Level::Debug } else { Level::Warn } as u8;

        let (host_only, max_flows) =
            (u8::from(options.socket_scope == SocketScope::Host), options.flows());

        let mut loader = EbpfLoader::new();
        loader
            .btf(None)
            .override_global("HOOKS_HOST_ONLY", &host_only, true)
            .override_global("MAX_FLOWS", &max_flows, true)
            .override_global("HAS_SET_RETVAL", &has_set_retval, true)
            .override_global(aya_log::LEVEL, &log_level, true);
        let mut definitions = aya_obj::Object::parse(OBJECT)?.maps;
        definitions.retain(|_, definition| matches!(definition, aya_obj::Map::Btf(_)));
        for (name, capacity) in options.capacities() {
            loader.map_max_entries(name, capacity);
            definitions.get_mut(name).context("the programs lack a map")?.set_max_entries(capacity);
        }
        let is_pinned = |name: &str, definition| {
            MapInfo::from_pin(pins.map(name)).is_ok_and(|pinned| has_shape(&pinned, definition))
        };
        let unpinned = definitions.iter().filter(|(name, definition)| !is_pinned(name, definition));
        let mut unpinned: BTreeSet<_> = unpinned.map(|(name, _)| name.clone()).collect();
        for group in GROUPS {
            if group.iter().any(|&name| unpinned.contains(name)) {
                unpinned.extend(group.iter().map(|&name| name.into()));
            }
        }
        for name in definitions.keys().filter(|&name| !unpinned.contains(name)) {
            loader.map_pin_path(name, pins.map(name));
        }

        let mut ebpf = loader.load(OBJECT).context("cannot create the BPF maps")?;
        links::load_all(&mut ebpf)?;
        let devices = Devices::new(options.packet_path, handle(&ebpf, "devices")?);
        Ok(Self { ebpf, pins, cgroup, unpinned, devices: devices? })
    }

    /// Puts these programs in charge. Until then, an earlier agent's go on serving from their maps.
    pub fn activate(&mut self) -> anyhow::Result<()> {
        let host = handle(&self.ebpf, "host")?;
        host::identify(host, || links::attach_all(&mut self.ebpf, &self.pins, &self.cgroup))?;
        // First, so that a crash below cannot leave old and new Service maps pinned together.
        for name in &self.unpinned {
            Pins::unpin(&self.pins.map(name))?;
        }
        for name in std::mem::take(&mut self.unpinned) {
            let map = handle(&self.ebpf, &name)?;
            Pins::replace(&self.pins.map(&name), |draft| Ok(map.pin(draft)?))?;
        }
        Ok(())
    }

    /// Attaches the packet path to new devices, and swaps in these programs on the others.
    pub fn follow_devices(&mut self, network: &Network) -> anyhow::Result<()> {
        self.devices.follow(&mut self.ebpf, &self.pins, network)
    }

    pub fn service_maps(&self) -> anyhow::Result<ServiceMaps> {
        let [a, b, c, d, e] = SERVICE_MAPS.map(|name| handle(&self.ebpf, name));
        ServiceMaps::new([a?, b?, c?, d?, e?])
    }

    pub fn connections(&self) -> anyhow::Result<Connections> {
        Connections::new(handle(&self.ebpf, "connections")?)
    }

    /// Passes the programs' log records to the agent's log, from a new thread.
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

/// A handle of its own on a loaded map.
fn handle(ebpf: &Ebpf, name: &str) -> anyhow::Result<MapData> {
    use aya::maps::Map::{Array, HashMap, LpmTrie, LruHashMap, PerCpuArray, SkStorage};
    let Some(
        Array(map) | HashMap(map) | LpmTrie(map) | LruHashMap(map) | PerCpuArray(map)
        | SkStorage(map),
    ) = ebpf.map(name)
    else {
        anyhow::bail!("the programs lack the map {name}");
    };
    Ok(MapData::from_fd(map.fd().as_fd().try_clone_to_owned()?)?)
}

/// Loads a program unless it is loaded already.
fn load_program<'a>(ebpf: &'a mut Ebpf, name: &str) -> anyhow::Result<&'a mut Program> {
    let program = ebpf.program_mut(name).with_context(|| format!("no program {name}"))?;
    if program.fd().is_err() {
        match &mut *program {
            Program::CgroupSock(program) => program.load(),
            Program::SchedClassifier(program) => program.load(),
            other => <&mut CgroupSockAddr>::try_from(other)?.load(),
        }
        .with_context(|| format!("the kernel rejects the program {name}"))?;
        let verified = program.info().ok().and_then(|info| info.verified_instruction_count());
        tracing::debug!(verified, "loaded {name}");
    }
    Ok(program)
}

/// aya would adopt whatever is pinned, and the programs would then misread it.
fn has_shape(pinned: &MapInfo, wanted: &aya_obj::Map) -> bool {
    pinned.map_type().is_ok_and(|map_type| map_type as u32 == wanted.map_type())
        && pinned.key_size() == wanted.key_size()
        && pinned.value_size() == wanted.value_size()
        && pinned.max_entries() == wanted.max_entries()
        && pinned.map_flags() == wanted.map_flags()
}
