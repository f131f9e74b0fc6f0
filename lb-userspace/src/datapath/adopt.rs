//! Decides which pinned maps the new programs can go on with.

use std::{collections::BTreeMap, path::PathBuf};

use aya::maps::MapInfo;
use lb_common::{LAYOUT_CHANGES, LAYOUT_VERSION};

use super::{Pins, SERVICE_MAPS};

/// The maps of a group refer to each other, so the programs still serving must keep all or none.
const GROUPS: [&[&str]; 2] = [&SERVICE_MAPS, &["flows", "flow_index"]];

pub type Definitions = std::collections::HashMap<String, aya_obj::Map>;

/// The pin of each map that can be adopted. The others are made anew.
pub fn adoptable(pins: &Pins, definitions: &Definitions) -> BTreeMap<String, PathBuf> {
    let fits = |name: &str, version| {
        let pinned = MapInfo::from_pin(pins.map(name, version));
        version >= last_change(name)
            && pinned
                .is_ok_and(|pinned| definitions.get(name).is_some_and(|d| has_shape(&pinned, d)))
    };
    let adopt = |name: &String| {
        let alone = [name.as_str()];
        let group = GROUPS.into_iter().find(|group| group.contains(&alone[0])).unwrap_or(&alone);
        let mut versions = (1..=LAYOUT_VERSION).rev();
        let version = versions.find(|&version| group.iter().all(|name| fits(name, version)))?;
        Some((name.clone(), pins.map(name, version)))
    };
    definitions.keys().filter_map(adopt).collect()
}

/// The pin of a map that holds the right kind of entries, whatever its capacity.
pub fn readable(pins: &Pins, name: &str) -> Option<PathBuf> {
    let versions = (last_change(name)..=LAYOUT_VERSION).rev();
    versions.map(|version| pins.map(name, version)).find(|pin| pin.exists())
}

fn last_change(name: &str) -> u32 {
    LAYOUT_CHANGES.iter().find(|(map, _)| *map == name).map_or(1, |&(_, version)| version)
}

/// aya would adopt whatever is pinned, and the programs would then misread it.
fn has_shape(pinned: &MapInfo, wanted: &aya_obj::Map) -> bool {
    pinned.map_type().is_ok_and(|map_type| map_type as u32 == wanted.map_type())
        && pinned.key_size() == wanted.key_size()
        && pinned.value_size() == wanted.value_size()
        && pinned.max_entries() == wanted.max_entries()
        && pinned.map_flags() == wanted.map_flags()
}
