//! Decides which of a previous agent's pinned maps the new programs can take over.

use std::collections::{BTreeSet, HashMap};

use aya::maps::MapInfo;

use super::pins::Pins;
use crate::datapath::maps::ServiceMaps;

/// Returns the names of the maps to adopt. All other maps are created empty.
pub fn adoptable(
    pins: &Pins,
    definitions: &HashMap<String, aya_obj::Map>,
) -> anyhow::Result<BTreeSet<String>> {
    let mut names = BTreeSet::new();
    for (name, definition) in definitions {
        let pin = pins.map(name);
        if pin.exists() && has_shape(&MapInfo::from_pin(pin)?, definition) {
            names.insert(name.clone());
        }
    }
    // The Service maps refer to each other, so either all of them are adopted or none. A mixture
    // would corrupt what the previous agent's programs are still serving from.
    if !ServiceMaps::NAMES.iter().all(|&name| names.contains(name)) {
        names.retain(|name| !ServiceMaps::NAMES.contains(&name.as_str()));
    }
    Ok(names)
}

/// Compares a pinned map with its definition. aya adopts whatever is pinned without checking, and
/// the programs would then misread it.
fn has_shape(pinned: &MapInfo, wanted: &aya_obj::Map) -> bool {
    pinned.map_type().is_ok_and(|map_type| map_type as u32 == wanted.map_type())
        && pinned.key_size() == wanted.key_size()
        && pinned.value_size() == wanted.value_size()
        && pinned.max_entries() == wanted.max_entries()
        && pinned.map_flags() == wanted.map_flags()
}
