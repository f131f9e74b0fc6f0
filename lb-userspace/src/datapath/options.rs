//! The settings that decide which programs are loaded and how large the maps are.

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
    /// All pods use the packet path
    Host,
}

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub enum PacketPath {
    All,
    /// Not pods' devices: packets from pods get one backend for each frontend
    Uplinks,
    Off,
}

/// Returns the value of `--max-backends` that gives the `backends` map this many slots.
pub(super) fn backends_in(slots: u32) -> u32 {
    slots - slots.div_ceil(5)
}

/// Returns how many chunks of `shares` may be in use. Even in the smallest maps, the quarter that
/// one Service may use holds a `client-hash` table for each address family.
pub fn max_chunks(max_backends: usize) -> usize {
    (max_backends / 8).max(1280)
}

impl Options {
    pub fn has_packet_path(self) -> bool {
        self.packet_path != PacketPath::Off
    }

    pub(super) fn capacities(self) -> [(&'static str, u32); 7] {
        // The extra quarter is for updates, during which a set and its replacement both exist.
        let slots = self.max_backends + self.max_backends.div_ceil(4);
        let chunks = max_chunks(self.max_backends as usize) as u32;
        [
            ("frontends", self.max_frontends),
            ("backends", slots),
            ("members", slots),
            ("shares", chunks + chunks / 4),
            ("source_ranges", slots),
            ("affinity", self.max_affinity),
            ("backend_ids", slots),
        ]
    }
}
