//! What the flags make of the programs and maps.

/// Only the backends of UDP ports and of those with affinity are members, and few Services have either.
const SLOTS_PER_MEMBER: u32 = 16;

#[derive(Clone, Copy, Debug)]
pub struct Options {
    pub max_frontends: u32,
    pub max_backends: u32,
    pub max_affinity: u32,
    pub max_flows: u32,
    pub socket_scope: SocketScope,
    pub packet_path: PacketPath,
    pub caches_flows: bool,
    pub watches_backends: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub enum SocketScope {
    All,
    /// Pods use the packet path, so that a sidecar sees the Service address
    Host,
}

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub enum PacketPath {
    All,
    /// Not pods' devices: packets from pods get one backend for each frontend
    Uplinks,
    Off,
}

/// The `--max-backends` that gives so many slots.
pub(super) fn backends_in(slots: u32) -> u32 {
    slots - slots.div_ceil(5)
}

impl Options {
    pub fn has_packet_path(self) -> bool {
        self.packet_path != PacketPath::Off
    }

    pub(super) fn capacities(self) -> [(&'static str, u32); 7] {
        // A set and the one that replaces it are both there for a moment.
        let slots = self.max_backends + self.max_backends.div_ceil(4);
        [
            ("frontends", self.max_frontends),
            ("backends", slots),
            ("members", slots.div_ceil(SLOTS_PER_MEMBER)),
            ("member_spill", slots),
            ("source_ranges", slots),
            ("affinity", self.max_affinity),
            ("backend_ids", slots),
        ]
    }
}
