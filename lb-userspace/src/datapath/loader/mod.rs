//! Creates or adopts the maps, and loads the programs into the kernel.
//!
//! `programs` lists the programs, `pins` manages the folder that keeps maps and links alive without
//! an agent, and `adopt` decides which pinned maps can be reused. Later, `hooks` attaches the
//! socket hooks to the `cgroup`, and `host` tells them which network namespace is the node's.
//! `exclusive` deals with programs that keep the hooks off the cgroup.

mod adopt;
pub mod cgroup;
pub mod exclusive;
pub mod hooks;
pub mod host;
pub mod pins;
pub mod programs;

use std::{
    collections::BTreeSet,
    hash::{BuildHasher, RandomState},
};

use anyhow::Context;
use aya::{
    Ebpf, EbpfLoader,
    programs::ProgramType,
    sys::{BpfHelper, is_helper_supported},
};
use aya_log::Level;
use lb_common::layout_version;
use pins::Pins;
use programs::{load_program, socket_hooks, tc_programs};
use rustix::{
    process::{Resource, Rlimit, getrlimit, setrlimit},
    time::{ClockId, clock_getres},
};

use super::{
    maps::AgentMaps,
    options::{Options, SocketScope},
};
use crate::util::memory;

static OBJECT: &[u8] = aya::include_bytes_aligned!(env!("NEARSIDE_EBPF_OBJECT"));

/// These maps hold only short-lived state, so each agent's programs start with empty ones.
const NEVER_PINNED: [&str; 4] = ["meters", "recent_picks", "tracing", "watch_slots"];

pub struct Loaded {
    pub ebpf: Ebpf,
    pub agent_maps: AgentMaps,
    pub adopted: BTreeSet<String>,
    /// The maps that have been created empty, because no pinned map had the right shape.
    pub fresh: BTreeSet<String>,
}

/// Lifts `RLIMIT_MEMLOCK`, which maps count against before Linux 5.11. Later kernels do not need
/// this, so a failure is ignored.
pub fn lift_memory_limit() {
    let _ = setrlimit(Resource::Memlock, Rlimit { current: None, maximum: None });
}

/// Loads the programs without attaching them. If `pins` is `None`, no map is adopted.
pub fn load(options: Options, pins: Option<&Pins>) -> anyhow::Result<Loaded> {
    lift_memory_limit();
    let has_set_retval =
        is_helper_supported(ProgramType::CgroupSockAddr, BpfHelper::BPF_FUNC_set_retval)
            .context("cannot load BPF programs; `nearside check` says what is missing")?;
    let has_ipsec =
        is_helper_supported(ProgramType::SchedClassifier, BpfHelper::BPF_FUNC_skb_get_xfrm_state);
    // The programs' log statements are enabled only at the debug level. Each enabled statement
    // costs the verifier several times as much as a whole program, which delays the start.
    let is_logging = tracing::enabled!(tracing::Level::DEBUG);
    let log_level = if is_logging { Level::Debug } else { Level::Warn };
    let switches = [
        ("HOOKS_HOST_ONLY", u8::from(options.socket_scope == SocketScope::Host)),
        ("HAS_SET_RETVAL", has_set_retval.into()),
        ("HAS_IPSEC", has_ipsec.unwrap_or(false).into()),
        ("CACHES_FLOWS", options.caches_flows.into()),
        ("WATCHES_BACKENDS", options.watches_backends.into()),
        (aya_log::LEVEL, log_level as u8),
    ];
    let seed = RandomState::new().hash_one(0) as u32;
    let tick_length = (clock_getres(ClockId::MonotonicCoarse).tv_nsec * 1024 / 1_000_000) as u32;
    let mut loader = loader_without_kernel_btf()?;
    loader.override_global("SEED", &seed, true).override_global("TICK_LENGTH", &tick_length, true);
    for (name, value) in &switches {
        loader.override_global(name, value, true);
    }
    if !is_logging {
        // The log's ring is made as small as possible, which aya rounds up to one page.
        loader.map_max_entries("AYA_LOGS", 1);
    }

    let mut definitions = aya_obj::Object::parse(OBJECT)?.maps;
    definitions.retain(|name, definition| {
        matches!(definition, aya_obj::Map::Btf(_)) && !NEVER_PINNED.contains(&name.as_str())
    });
    for (name, capacity) in options.capacities() {
        loader.map_max_entries(name, capacity);
        definitions.get_mut(name).context("the programs lack a map")?.set_max_entries(capacity);
    }
    definitions.extend(AgentMaps::definitions());
    let mut adopted = BTreeSet::new();
    if let Some(pins) = pins {
        for (_, name, version) in pins.maps().filter(|(_, name, v)| *v > layout_version(name)) {
            tracing::warn!(
                "the pinned map {name} has the newer layout {version}, and is set aside"
            );
        }
        adopted = adopt::adoptable(pins, &definitions).context("cannot open a pinned map")?;
        for name in adopted.iter().filter(|name| !AgentMaps::includes(name)) {
            loader.map_pin_path(name, pins.map(name));
        }
    }

    let mut ebpf = loader.load(OBJECT).context("cannot create the BPF maps")?;
    let adopted_pin = |name: &str| Some(pins?.map(name)).filter(|_| adopted.contains(name));
    let agent_maps = AgentMaps::open(adopted_pin).context("cannot create the BPF maps")?;
    // Reading the programs leaves 4 MiB of free heap, and the verifier is about to need as much.
    memory::release_unused();
    let packet_path = tc_programs(options.packet_path);
    for name in socket_hooks(options).map(|hook| hook.name).chain(packet_path) {
        load_program(&mut ebpf, name)?;
    }
    let fresh = definitions.into_keys().filter(|name| !adopted.contains(name)).collect();
    Ok(Loaded { ebpf, agent_maps, adopted, fresh })
}

/// Creates a loader without parsing the kernel's BTF, which takes 20 MiB and which the programs do
/// not need. aya has no option for this, but it does without the BTF if it cannot open the file. So
/// the limit on open files is set to zero for a moment, which is safe because no other thread opens
/// a file this early.
fn loader_without_kernel_btf<'a>() -> anyhow::Result<EbpfLoader<'a>> {
    let descriptors = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: Some(0), ..descriptors })?;
    let loader = EbpfLoader::new();
    setrlimit(Resource::Nofile, descriptors)?;
    Ok(loader)
}
