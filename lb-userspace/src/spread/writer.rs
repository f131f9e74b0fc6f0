//! Writes the pool's nodes and each frontend's table to the kernel.
//!
//! A node or a table is added before any frontend names it, and removed after none does.

use std::{
    collections::{BTreeMap, BTreeSet},
    io,
    net::IpAddr,
};

use lb_common::{Address, MacWords, NodeMac, NodeNumber, Protocol, RowsKey, Spread};
use tracing::warn;

use super::{
    Endpoints, Mac, OwnPort, Place,
    members::{self, Member},
    table,
};
use crate::datapath::{Neighbour, PASSING_OPTIONS, Passing, SpreadMaps, Table};

/// How long a quiet flow stays with its node. It is conntrack's timeout for a UDP stream.
const FLOW_SECONDS: u32 = 120;

/// The IP address of each other node, by its MAC address, this node's device, and whether it is
/// IPv4.
pub type Neighbours = BTreeMap<(Mac, u32, bool), IpAddr>;

/// Remembers what the kernel holds, and writes only the differences.
pub struct Writer {
    maps: SpreadMaps,
    numbers: BTreeMap<NodeMac, NodeNumber>,
    /// The nodes in `numbers` that still make an offer.
    in_use: BTreeSet<NodeMac>,
    passing_hop_limit: u8,
    can_pass_on: bool,
    spreads: BTreeMap<Address, Spread>,
    /// For each table, whether this agent has written all of its chunks.
    tables: BTreeMap<u32, bool>,
}

fn words(mac: Mac) -> MacWords {
    bytemuck::cast(mac)
}

fn key(mac: Mac) -> NodeMac {
    NodeMac { mac: words(mac), unused: 0 }
}

impl Writer {
    /// Takes over what a previous agent has written. The nodes keep their numbers, because the
    /// flows that the kernel remembers refer to them.
    pub fn new(maps: SpreadMaps) -> io::Result<Self> {
        let (mut numbers, mut spreads) = (BTreeMap::new(), BTreeMap::new());
        maps.senders.scan(&mut |mac, number| _ = numbers.insert(mac, number as NodeNumber))?;
        maps.spreads.scan(&mut |frontend, spread| _ = spreads.insert(frontend, spread))?;
        let tables = maps.rows.keys().map(|key| Ok((key?.table, false)));
        let tables = tables.collect::<io::Result<_>>()?;
        Ok(Self {
            maps,
            numbers,
            in_use: BTreeSet::new(),
            passing_hop_limit: 0,
            can_pass_on: true,
            spreads,
            tables,
        })
    }

    /// Reads back the plans from which a previous agent wrote its frontends.
    pub fn inherited_ports(&self) -> BTreeMap<Address, OwnPort> {
        let port = |spread: &Spread| OwnPort {
            service: None,
            endpoints: Endpoints::from_stored(
                spread.own_grade,
                spread.own_weight,
                spread.own_keeps,
            ),
            is_local: spread.is_local != 0,
            affinity_seconds: match spread.flags & Spread::REMEMBERS_CLIENTS {
                0 => 0,
                _ => spread.memory_seconds,
            },
            hashes_clients: spread.flags & Spread::HASHES_CLIENTS != 0,
            absent_peers_with_endpoints: BTreeSet::new(),
        };
        self.spreads.iter().map(|(&frontend, spread)| (frontend, port(spread))).collect()
    }

    /// Returns `None` for a node that has come after all numbers were taken.
    pub fn number_of(&self, mac: Mac) -> Option<NodeNumber> {
        self.numbers.get(&key(mac)).copied()
    }

    pub fn add_nodes(&mut self, neighbours: Neighbours, table: &mut Table) -> io::Result<()> {
        let macs = BTreeSet::from_iter(neighbours.keys().map(|&(mac, ..)| key(mac)));
        for mac in macs.difference(&self.in_use) {
            let free = || (1..=NodeNumber::MAX).find(|n| self.numbers.values().all(|m| m != n));
            if let Some(number) = self.numbers.get(mac).copied().or_else(free) {
                self.maps.nodes.write(number.into(), mac)?;
                self.maps.senders.put(mac, &number.into())?;
                self.numbers.insert(*mac, number);
            }
        }
        // A packet that is passed on in search of its connection visits every node once. It has one
        // hop to spare while the nodes learn of a new node.
        let steps = u8::try_from(macs.len() + 2).unwrap_or(u8::MAX);
        (self.in_use, self.passing_hop_limit) =
            (macs, Spread::LAST_HOP_LIMIT.saturating_add(steps));
        let neighbours = neighbours.into_iter().filter_map(|((mac, device, _), ip)| {
            Some(Neighbour { number: self.number_of(mac)?, device, ip })
        });
        let passing =
            Passing { neighbours: neighbours.collect(), hop_limit: self.passing_hop_limit };
        let can_pass_on = table.set_passing(passing)?;
        if std::mem::replace(&mut self.can_pass_on, can_pass_on) && !can_pass_on {
            warn!(
                "connections to a pool's address break when its nodes change; the kernel needs {PASSING_OPTIONS}"
            );
        }
        Ok(())
    }

    pub fn set_frontends(
        &mut self,
        frontends: Vec<(Address, OwnPort, Place, Vec<Member>)>,
    ) -> io::Result<()> {
        let wanted = BTreeSet::from_iter(frontends.iter().map(|(frontend, ..)| *frontend));
        for frontend in Vec::from_iter(self.spreads.keys().filter(|f| !wanted.contains(f)).copied())
        {
            self.maps.spreads.delete(&frontend)?;
            self.spreads.remove(&frontend);
        }
        let mut tables = BTreeSet::new();
        let senders = self.in_use.iter().fold(0, |bits, node| bits | node.filter_bit());
        for (frontend, port, place, members) in frontends {
            let contenders = members::contenders(&members);
            let id = table::id(&contenders);
            // With too many tables, the heaviest node takes all of the frontend's connections.
            let has_table = contenders.iter().filter(|contender| contender.takes_new).count() > 1
                && (tables.len() < Spread::MAX_TABLES / 2 || tables.contains(&id));
            if has_table && tables.insert(id) && self.tables.get(&id) != Some(&true) {
                self.add_table(id, &table::rows(&contenders))?;
            }
            let flag = |is_set, flag| if is_set { flag } else { 0 };
            let has_affinity = port.affinity_seconds != 0;
            let spread = Spread {
                senders,
                table: if has_table { id } else { 0 },
                device: place.device,
                memory_seconds: match port.affinity_seconds {
                    0 if !frontend.has_protocol(Protocol::Tcp) => FLOW_SECONDS,
                    seconds => seconds,
                },
                mac: words(place.mac),
                passing_hop_limit: self.passing_hop_limit,
                flags: flag(has_affinity || port.hashes_clients, Spread::HASHES_CLIENTS)
                    | flag(has_affinity, Spread::REMEMBERS_CLIENTS)
                    | flag(self.can_pass_on && members.len() > 1, Spread::CAN_PASS_ON),
                own_grade: port.endpoints.grade as u8,
                own_keeps: port.endpoints.keeps as u8,
                own_weight: port.endpoints.weight,
                is_local: port.is_local.into(),
                ..members::describe(&members, &contenders)
            };
            if self.spreads.get(&frontend) != Some(&spread) {
                self.maps.spreads.put(&frontend, &spread)?;
                self.spreads.insert(frontend, spread);
            }
        }
        self.remove_unused(&tables)
    }

    fn add_table(&mut self, table: u32, rows: &[u16]) -> io::Result<()> {
        self.tables.insert(table, false);
        for (chunk, rows) in (0..).zip(rows.as_chunks().0) {
            self.maps.rows.put(&RowsKey { table, chunk }, rows)?;
        }
        self.tables.insert(table, true);
        Ok(())
    }

    fn remove_unused(&mut self, tables: &BTreeSet<u32>) -> io::Result<()> {
        for table in Vec::from_iter(self.tables.keys().filter(|id| !tables.contains(id)).copied()) {
            self.tables.insert(table, false);
            (0..Spread::CHUNKS as u32)
                .try_for_each(|chunk| self.maps.rows.delete(&RowsKey { table, chunk }))?;
            self.tables.remove(&table);
        }
        for mac in
            Vec::from_iter(self.numbers.keys().filter(|mac| !self.in_use.contains(mac)).copied())
        {
            self.maps.senders.delete(&mac)?;
            self.numbers.remove(&mac);
        }
        Ok(())
    }
}
