//! Creates the maps that no kernel program uses.
//!
//! They are BPF maps only so that they can be pinned. A pinned map survives a crash of the agent
//! but not a reboot, and costs no writes to disk. Other releases adopt these maps, so their names
//! and shapes must not change.

use std::{collections::HashMap, os::fd::AsFd, path::PathBuf};

use aya::maps::MapData;
use aya_obj::generated::{
    BPF_F_NO_PREALLOC,
    bpf_map_type::{BPF_MAP_TYPE_ARRAY, BPF_MAP_TYPE_HASH},
};
use lb_common::{Address, Counts, FILTER_WORDS, Frontend, Ip, ListedPod, OfferKey, StoredOffer};

use super::btf::Btf;
use crate::datapath::sys;

const HASH_ENTRIES: u32 = 2048;
/// Only the frontends that this node's clients use take an entry of `tally`.
const TALLY_ENTRIES: u32 = 8192;

pub struct AgentMaps(HashMap<String, MapData>);

impl AgentMaps {
    /// Holds the pod IP overrides that the container runtime and the peers have reported.
    pub const POD_IP_OVERRIDES: &str = "corrections";
    /// Holds the results of the health probes.
    pub const PROBE_VERDICTS: &str = "verdicts";
    /// Marks the frontends that are newer in the kernel than in the snapshot.
    pub const UNSAVED: &str = "unsaved";
    /// Holds what the peers have offered at the pool's addresses.
    pub const PEER_OFFERS: &str = "peer_offers";
    /// Holds the connection counts that the frontends' entries no longer have.
    pub const TALLY: &str = "tally";

    pub fn includes(name: &str) -> bool {
        [
            Self::POD_IP_OVERRIDES,
            Self::PROBE_VERDICTS,
            Self::UNSAVED,
            Self::PEER_OFFERS,
            Self::TALLY,
        ]
        .contains(&name)
    }

    /// Returns the name and shape of each map, in the form in which aya describes the programs'
    /// maps.
    pub fn definitions() -> [(String, aya_obj::Map); 5] {
        let bitmap =
            aya_obj::Map::new_from_params(BPF_MAP_TYPE_ARRAY as u32, 4, 8, FILTER_WORDS, 0);
        [
            (Self::POD_IP_OVERRIDES.into(), hash_of::<ListedPod, Ip>(HASH_ENTRIES)),
            (Self::PROBE_VERDICTS.into(), hash_of::<Address, u32>(HASH_ENTRIES)),
            (Self::UNSAVED.into(), bitmap),
            (Self::PEER_OFFERS.into(), hash_of::<OfferKey, StoredOffer>(HASH_ENTRIES)),
            (Self::TALLY.into(), hash_of::<Address, Counts>(TALLY_ENTRIES)),
        ]
    }

    /// Opens each map for which `adopted_pin` returns a path, and creates the others.
    pub fn open(adopted_pin: impl Fn(&str) -> Option<PathBuf>) -> anyhow::Result<Self> {
        let (btf, types) = describe_types();
        let btf = sys::load_btf(&btf.to_bytes())?;
        let maps = Self::definitions().into_iter().zip(types).map(|((name, shape), types)| {
            let map = match adopted_pin(&name) {
                Some(pin) => MapData::from_pin(pin)?,
                None => MapData::from_fd(sys::create_map(&name, &shape, btf.as_fd(), types)?)?,
            };
            Ok((name, map))
        });
        maps.collect::<anyhow::Result<_>>().map(Self)
    }

    pub fn get(&self, name: &str) -> Option<&MapData> {
        self.0.get(name)
    }
}

fn hash_of<K, V>(entries: u32) -> aya_obj::Map {
    let (key, value) = (size_of::<K>() as u32, size_of::<V>() as u32);
    aya_obj::Map::new_from_params(BPF_MAP_TYPE_HASH as u32, key, value, entries, BPF_F_NO_PREALLOC)
}

/// Returns the BTF, and the type ids of each map's key and value in the order of
/// [`AgentMaps::definitions`]. The kernel refuses to create a map whose sizes differ from its
/// types'.
fn describe_types() -> (Btf, [[u32; 2]; 5]) {
    let mut btf = Btf::new();
    let [u8, u16, u32, u64] = [8, 16, 32, 64].map(|bits| btf.unsigned(bits));
    let ip = btf.array(u8, u32, 16);
    let listed_pod = btf.structure("ListedPod", &[("pod", u64), ("ip", ip)]);
    let address =
        btf.structure("Address", &[("ip", ip), ("port", u16), ("protocol", u8), ("scope", u8)]);
    let offer_key = btf.structure("OfferKey", &[("frontend", address), ("node", u32)]);
    let mac = btf.array(u8, u32, 6);
    let offer = btf.structure(
        "StoredOffer",
        &[("node_ip", ip), ("weight", u32), ("mac", mac), ("grade", u8), ("keeps", u8)],
    );
    let [by_tier, by_destination] = [Frontend::TIERS.len(), Counts::DESTINATIONS.len()]
        .map(|length| btf.array(u64, u32, length as u32));
    let counts = btf.structure(
        "Counts",
        &[("service_port", u64), ("by_tier", by_tier), ("by_destination", by_destination)],
    );
    (
        btf,
        [
            [listed_pod.id, ip.id],
            [address.id, u32.id],
            [u32.id, u64.id],
            [offer_key.id, offer.id],
            [address.id, counts.id],
        ],
    )
}
