//! The maps with which TC spreads the connections to a pool's address.

use aya::maps::MapData;
use lb_common::{Address, NodeMac, Rows, RowsKey, Spread};

use super::access::{ArrayMap, Map, ScanMap, array, hash_map};

pub struct SpreadMaps {
    pub spreads: Box<dyn ScanMap<Address, Spread>>,
    pub rows: Box<dyn Map<RowsKey, Rows>>,
    pub nodes: Box<dyn ArrayMap<NodeMac>>,
    pub senders: Box<dyn ScanMap<NodeMac, u32>>,
}

impl SpreadMaps {
    pub fn new(open: impl Fn(&str) -> anyhow::Result<MapData>) -> anyhow::Result<Self> {
        Ok(Self {
            spreads: Box::new(hash_map(open("spreads")?)?),
            rows: Box::new(hash_map(open("spread_rows")?)?),
            nodes: Box::new(array(open("spread_nodes")?)?),
            senders: Box::new(hash_map(open("spread_senders")?)?),
        })
    }
}
