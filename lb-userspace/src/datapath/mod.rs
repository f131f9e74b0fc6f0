//! The kernel's side: loading the programs, and the pinned maps and links that outlive the agent.

mod adopt;
mod cgroup;
mod devices;
mod frontends;
mod handover;
mod host;
mod inspect;
mod links;
mod load;
mod maps;
mod members;
mod notebook;
mod options;
mod pins;
mod ring;
mod shortcuts;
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
    Ebpf,
    maps::{Array, MapData},
};
use aya_log::EbpfLogger;
pub use cgroup::{cgroup_root, open as open_cgroup};
use devices::Devices;
pub use devices::{DeviceFailure, PacketPath};
use handover::Handover;
pub use inspect::{Inspector, Usage};
use lb_common::{Address, Decision, Ip, Listed, Sign, Tracing, layout_version};
use load::{Loaded, load_program};
pub use load::{lift_memory_limit, load};
pub use maps::{Connections, ServiceMaps};
#[cfg(test)]
pub use maps::{Map, WriteMap};
pub use notebook::Notebook;
pub use options::{Options, SocketScope};
pub use pins::Pins;
pub use ring::Ring;
use rustix::{
    event::{PollFd, PollFlags, poll},
    io::Errno,
};
pub use tc::{remove_filters, try_on};
pub use unsaved::{Marks, Unsaved};

use crate::{
    disk,
    network::{Device, Network},
};

/// A device that fails may still have the earlier programs, which need the handover.
const HANDOVER_PATIENCE: Duration = Duration::from_secs(60);

/// Loaded programs and their maps. Traffic meets them only after [`Datapath::activate`].
pub struct Datapath {
    ebpf: Ebpf,
    pins: Pins,
    cgroup: File,
    options: Options,
    adopted: BTreeSet<String>,
    fresh: BTreeSet<String>,
    devices: Devices,
    /// With the time at which it ends, even if a device still fails.
    handover: Option<(Handover, Instant)>,
}

impl Datapath {
    /// Does all that is likely to fail, and changes nothing that traffic meets.
    pub fn load(pins: Pins, cgroup: &Path, options: Options) -> anyhow::Result<Self> {
        let cgroup = cgroup::open(cgroup)?;
        let Loaded { ebpf, adopted, fresh } = load(options, Some(&pins))?;
        let devices = Devices::new(options.packet_path, handle(&ebpf, "devices")?)?;
        Ok(Self { ebpf, pins, cgroup, options, adopted, fresh, devices, handover: None })
    }

    /// Whether the Service maps are those that an earlier agent's programs serve from.
    pub fn has_adopted_services(&self) -> bool {
        self.adopted.contains(ServiceMaps::NAMES[0])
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
                disk::remove(&pin)?;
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
        ServiceMaps::new(|name| handle(&self.ebpf, name))
    }

    pub fn connections(&self) -> anyhow::Result<Connections> {
        Connections::new(|name| handle(&self.ebpf, name))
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

    pub fn signs(&mut self) -> anyhow::Result<Ring<Sign>> {
        self.ring("signs")
    }

    /// The ring, and the switch that feeds it.
    pub fn decisions(&mut self) -> anyhow::Result<(Ring<Decision>, Array<MapData, Tracing>)> {
        let switch = aya::maps::Map::Array(handle(&self.ebpf, "tracing")?).try_into()?;
        Ok((self.ring("decisions")?, switch))
    }

    fn ring<T: bytemuck::Pod>(&mut self, name: &str) -> anyhow::Result<Ring<T>> {
        Ring::new(
            self.ebpf
                .take_map(name)
                .with_context(|| format!("the programs lack the map {name}"))?,
        )
    }

    pub fn inspector(&self) -> anyhow::Result<Inspector> {
        Inspector::new(|name| handle(&self.ebpf, name))
    }

    pub fn is_attached_to(&self, device: &Device) -> bool {
        self.devices.is_attached_to(device)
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
