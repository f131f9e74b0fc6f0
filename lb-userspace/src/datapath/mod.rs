//! The kernel's side: loading the programs, and the pinned maps and links that outlive the agent.

mod adopt;
mod cgroup;
mod devices;
mod handover;
mod host;
mod links;
mod maps;
mod notebook;
mod options;
mod pins;
mod signs;
mod sys;
mod tc;
mod unsaved;

use std::{
    collections::BTreeSet,
    fs::File,
    os::fd::AsFd,
    path::Path,
    thread,
    time::{Duration, Instant},
};

use anyhow::Context;
use aya::{
    Ebpf, EbpfLoader,
    maps::MapData,
    programs::{CgroupSockAddr, Program, ProgramType},
    sys::{BpfHelper, is_helper_supported},
};
use aya_log::{EbpfLogger, Level};
pub use cgroup::cgroup_root;
use devices::Devices;
pub use devices::{DeviceFailure, PacketPath};
use handover::Handover;
use lb_common::{Address, Ip, Listed, layout_version};
pub use maps::{Connections, ServiceMaps};
#[cfg(test)]
pub use maps::{Map, WriteMap};
pub use notebook::Notebook;
pub use options::{Options, SocketScope};
pub use pins::Pins;
use rustix::{
    event::{PollFd, PollFlags, poll},
    io::Errno,
    process::{Resource, Rlimit, setrlimit},
};
pub use signs::Signs;
pub use tc::remove_filters;
pub use unsaved::{Marks, Unsaved};

use crate::network::Network;

static OBJECT: &[u8] = aya::include_bytes_aligned!(env!("NEARSIDE_EBPF_OBJECT"));

const SERVICE_MAPS: [&str; 5] =
    ["frontends", "backends", "members", "source_ranges", "frontend_filter"];
/// Each agent's programs start these afresh.
const NEVER_PINNED: [&str; 3] = ["scratch", "tracing", "witnesses"];
/// A device that fails may still have the earlier programs, which need the handover.
const HANDOVER_PATIENCE: Duration = Duration::from_secs(60);

/// Loaded programs and their maps. Traffic meets them only after [`Datapath::activate`].
pub struct Datapath {
    ebpf: Ebpf,
    pins: Pins,
    cgroup: File,
    options: Options,
    adopted: BTreeSet<String>,
    /// Maps that were made anew, because none of the right shape was pinned.
    fresh: BTreeSet<String>,
    devices: Devices,
    /// With the time at which it ends, even if a device still fails.
    handover: Option<(Handover, Instant)>,
}

impl Datapath {
    /// Does all that is likely to fail, and changes nothing that traffic meets.
    pub fn load(pins: Pins, cgroup: &Path, options: Options) -> anyhow::Result<Self> {
        let cgroup = cgroup::open(cgroup)?;
        // Before Linux 5.11, maps count against this limit. Later kernels do not need it.
        let _ = setrlimit(Resource::Memlock, Rlimit { current: None, maximum: None });
        let has_set_retval =
            is_helper_supported(ProgramType::CgroupSockAddr, BpfHelper::BPF_FUNC_set_retval)
                .context("cannot load BPF programs; nearside needs root and CONFIG_CGROUP_BPF")?;
        // The programs log at the debug level only: each live log statement costs the verifier
        // several times what a whole program does, and so delays the start.
        let log_level =
            if tracing::enabled!(tracing::Level::DEBUG) { Level::Debug } else { Level::Warn };
        let switches = [
            ("HOOKS_HOST_ONLY", u8::from(options.socket_scope == SocketScope::Host)),
            ("HAS_SET_RETVAL", has_set_retval.into()),
            ("WATCHES_BACKENDS", options.watches_backends.into()),
            (aya_log::LEVEL, log_level as u8),
        ];
        let max_flows = options.flows();
        let mut loader = EbpfLoader::new();
        loader.btf(None).override_global("MAX_FLOWS", &max_flows, true);
        for (name, value) in &switches {
            loader.override_global(name, value, true);
        }

        let mut definitions = aya_obj::Object::parse(OBJECT)?.maps;
        definitions.retain(|name, definition| {
            matches!(definition, aya_obj::Map::Btf(_)) && !NEVER_PINNED.contains(&name.as_str())
        });
        for (name, capacity) in options.capacities() {
            loader.map_max_entries(name, capacity);
            definitions.get_mut(name).context("the programs lack a map")?.set_max_entries(capacity);
        }
        for (_, name, version) in pins.maps().filter(|(_, name, v)| *v > layout_version(name)) {
            tracing::warn!(
                "the pinned map {name} has the newer layout {version}, and is set aside"
            );
        }
        let adopted = adopt::adoptable(&pins, &definitions).context("cannot open a pinned map")?;
        for name in &adopted {
            loader.map_pin_path(name, pins.map(name));
        }

        let mut ebpf = loader.load(OBJECT).context("cannot create the BPF maps")?;
        let packet_path = tc::programs(options.packet_path);
        for name in links::hooks(options).chain(packet_path).chain([handover::EXPORT]) {
            load_program(&mut ebpf, name)?;
        }
        let fresh = definitions.into_keys().filter(|name| !adopted.contains(name)).collect();
        let devices = Devices::new(options.packet_path, handle(&ebpf, "devices")?)?;
        Ok(Self { ebpf, pins, cgroup, options, adopted, fresh, devices, handover: None })
    }

    /// Whether the Service maps are those that an earlier agent's programs serve from.
    pub fn has_adopted_services(&self) -> bool {
        self.adopted.contains(SERVICE_MAPS[0])
    }

    /// Puts these programs in charge. Until then, an earlier agent's go on serving from their maps.
    /// After a failure or a crash, each hook has one or the other, and both work.
    pub fn activate(&mut self, network: &Network) -> anyhow::Result<Option<DeviceFailure>> {
        let earlier = self.pins.map("affinity");
        if self.fresh.contains("affinity")
            && earlier.exists()
            && let Err(error) = maps::copy_affinity(&earlier, handle(&self.ebpf, "affinity")?)
        {
            tracing::warn!("clients lose their affinity: {error:#}");
        }
        // First, so that a crash below cannot leave old and new maps of a group pinned together.
        for (pin, name, version) in self.pins.maps() {
            if !self.adopted.contains(&name) || version != layout_version(&name) {
                Pins::unpin(&pin)?;
            }
        }
        self.fresh.iter().try_for_each(|name| self.pin(name))?;
        host::identify(handle(&self.ebpf, "host")?, || {
            links::attach_all(&mut self.ebpf, &self.pins, &self.cgroup, self.options)
        })?;
        let handover = Handover::begin(&mut self.ebpf, &self.pins)?;
        self.handover = Some((handover, Instant::now() + HANDOVER_PATIENCE));
        Ok(self.follow_devices(network))
    }

    fn pin(&self, name: &str) -> anyhow::Result<()> {
        let map = handle(&self.ebpf, name)?;
        Pins::replace(&self.pins.map(name), |draft| Ok(map.pin(draft)?))
    }

    /// Attaches the packet path to new devices, and swaps in these programs on the others.
    pub fn follow_devices(&mut self, network: &Network) -> Option<DeviceFailure> {
        let failure = self.devices.follow(&mut self.ebpf, &self.pins, network);
        if let Some((handover, deadline)) = &mut self.handover
            && (self.devices.are_all_swapped || *deadline <= Instant::now())
        {
            if let Err(error) = handover.finish(&mut self.ebpf) {
                let message = format!("cannot take over the open flows: {error:#}");
                return failure.or(Some(DeviceFailure { message, is_of_uplink: false }));
            }
            self.handover = None;
        }
        failure
    }

    pub fn service_maps(&self) -> anyhow::Result<ServiceMaps> {
        let [a, b, c, d, e] = SERVICE_MAPS.map(|name| handle(&self.ebpf, name));
        ServiceMaps::new([a?, b?, c?, d?, e?])
    }

    pub fn connections(&self) -> anyhow::Result<Connections> {
        let [a, b, c] =
            ["connections", "frontends", "members"].map(|name| handle(&self.ebpf, name));
        Connections::new([a?, b?, c?])
    }

    pub fn unsaved(&self) -> anyhow::Result<Unsaved> {
        Unsaved::new(handle(&self.ebpf, "unsaved")?)
    }

    pub fn corrections(&self) -> anyhow::Result<Notebook<Listed, Ip>> {
        Notebook::new(handle(&self.ebpf, "corrections")?)
    }

    pub fn verdicts(&self) -> anyhow::Result<Notebook<Address, u32>> {
        Notebook::new(handle(&self.ebpf, "verdicts")?)
    }

    pub fn signs(&mut self) -> anyhow::Result<Signs> {
        Signs::new(self.ebpf.take_map("signs").context("the programs lack the map signs")?)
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
            Program::SockOps(program) => program.load(),
            Program::SchedClassifier(program) => program.load(),
            other => <&mut CgroupSockAddr>::try_from(other)?.load(),
        }
        .with_context(|| format!("the kernel rejects the program {name}"))?;
        let verified = program.info().ok().and_then(|info| info.verified_instruction_count());
        tracing::debug!(verified, "loaded {name}");
    }
    Ok(program)
}
