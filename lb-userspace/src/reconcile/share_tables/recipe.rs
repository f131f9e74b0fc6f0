//! Works out the cells of a share table. Random picks use Walker's alias method, and `client-hash`
//! uses Maglev hashing (Eisenbud and others, NSDI 2016) with weights.

use std::{cmp::Reverse, collections::BinaryHeap};

use lb_common::{Address, Chunk, Column, hash_of_ip};

use crate::reconcile::desired::Backends;

/// All that a table depends on. Sets with equal recipes share one table.
#[derive(Debug, PartialEq, Eq, Hash)]
pub struct Recipe {
    /// Each slot's share, relative to the others. No share is zero.
    pub shares: Vec<u32>,
    /// For `client-hash`, a hash of each slot's backend. It is empty for random picks.
    pub seeds: Vec<u32>,
}

impl Recipe {
    /// `slots` are the active backends, in any order. Returns `None` if they need no table.
    pub fn new(backends: &Backends, slots: &[Address]) -> Option<Self> {
        if !backends.needs_a_table() {
            return None;
        }
        let indexes = || slots.iter().filter_map(|slot| backends.active.binary_search(slot).ok());
        let seeds = indexes().filter(|_| backends.is_hashed).map(|at| seed(&backends.active, at));
        Some(Self {
            shares: indexes().map(|at| backends.share(at)).collect(),
            seeds: seeds.collect(),
        })
    }

    /// Reads the record that follows a table's columns. Returns `None` if it is incomplete.
    pub fn from_cells(cells: &[u32], count: u32, is_hashed: bool) -> Option<Self> {
        let record = cells.get(Column::count(count, is_hashed) as usize..)?;
        let (shares, rest) = record.split_at_checked(count as usize)?;
        let seeds = if is_hashed { rest.get(..shares.len())? } else { &[] };
        (!shares.contains(&0)).then(|| Self { shares: shares.into(), seeds: seeds.into() })
    }

    pub fn is_hashed(&self) -> bool {
        !self.seeds.is_empty()
    }

    /// The number of chunks in a table for `count` backends.
    pub fn chunks(count: usize, is_hashed: bool) -> usize {
        let record = if is_hashed { 2 * count } else { count };
        (Column::count(count as u32, is_hashed) as usize + record).div_ceil(Chunk::CELLS as usize)
    }

    /// The columns, and then the recipe itself, which the next agent and the commands read back.
    pub fn cells(&self) -> Vec<u32> {
        let columns = if self.is_hashed() { self.maglev() } else { self.aliases() };
        let columns = columns.into_iter().map(|column| column.0);
        columns.chain(self.shares.iter().chain(&self.seeds).copied()).collect()
    }

    /// Gives each slot a column. A slot whose share is below the average keeps that much of its
    /// column, and leaves the rest to one whose share is above it.
    fn aliases(&self) -> Vec<Column> {
        let (count, parts) = (self.shares.len() as u32, u64::from(Column::PARTS));
        // Each share is multiplied by the number of slots, so that one column holds `total`.
        let total: u64 = self.shares.iter().copied().map(u64::from).sum();
        let mut needs =
            Vec::from_iter(self.shares.iter().map(|&s| u64::from(s) * u64::from(count)));
        let (mut small, mut large): (Vec<_>, Vec<_>) =
            (0..count).partition(|&slot| needs[slot as usize] < total);
        let mut columns = Vec::from_iter((0..count).map(|slot| Column::new(slot, 0)));
        while let (Some(own), Some(&other)) = (small.pop(), large.last()) {
            let need = needs[own as usize];
            let kept = ((need * parts + total / 2) / total).clamp(1, parts - 1);
            columns[own as usize] = Column::new(other, kept as u32);
            needs[other as usize] -= total - need;
            if needs[other as usize] < total {
                small.extend(large.pop());
            }
        }
        columns
    }

    /// The backends take turns, as often as their shares say, and each claims the first free column
    /// in an order that only its seed decides. So the outcome does not depend on the order of the
    /// slots, and most columns keep their backend when another one comes or goes.
    fn maglev(&self) -> Vec<Column> {
        const SIZE: u32 = Column::HASHED;
        let time = |slot: usize, turn: u64| ((2 * turn + 1) << 48) / u64::from(self.shares[slot]);
        let first_turns = self.seeds.iter().enumerate();
        let mut turns = BinaryHeap::from_iter(
            first_turns.map(|(slot, &seed)| Reverse((time(slot, 0), seed, slot, 0, seed % SIZE))),
        );
        let mut columns = vec![None; SIZE as usize];
        for _ in 0..SIZE {
            let Some(mut next) = turns.peek_mut() else { break };
            let Reverse((_, seed, slot, turn, mut index)) = *next;
            let stride = seed / SIZE % (SIZE - 1) + 1;
            while columns[index as usize].is_some() {
                index = (index + stride) % SIZE;
            }
            columns[index as usize] = Some(Column::new(slot as u32, 0));
            *next = Reverse((time(slot, turn + 1), seed, slot, turn + 1, index));
        }
        columns.into_iter().flatten().collect()
    }
}

/// A backend is known by its IP address, so that all ports of a Service send a client to the same
/// pod and can share a table. The port counts only among backends that have the same address.
fn seed(sorted: &[Address], index: usize) -> u32 {
    let backend = &sorted[index];
    let mut neighbours =
        [index.wrapping_sub(1), index + 1].into_iter().flat_map(|at| sorted.get(at));
    let of_ip = hash_of_ip(backend.ip_words());
    match neighbours.any(|other| other.has_ip_of(backend)) {
        true => hash_of_ip([of_ip, backend.port.into(), 0, 0]),
        false => of_ip,
    }
}

#[cfg(test)]
mod tests {
    use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

    use lb_common::Protocol;

    use super::*;
    use crate::plan::fractions;

    fn address(ip: impl Into<IpAddr>, port: u16) -> Address {
        Address::new(ip.into(), port, Protocol::Tcp)
    }

    fn pod(number: u32) -> Address {
        address(Ipv4Addr::from_bits(0x0af4_0000 + number), 80)
    }

    /// Returns the backend that the kernel would pick for each number.
    fn picks(backends: &Backends, slots: &[Address], numbers: &[u32]) -> Vec<Address> {
        let recipe = Recipe::new(backends, slots).unwrap();
        let (cells, count) = (recipe.cells(), slots.len() as u32);
        assert_eq!(Recipe::from_cells(&cells, count, backends.is_hashed), Some(recipe));
        let pick = |&number| {
            let (index, part) = Column::locate(number, Column::count(count, backends.is_hashed));
            slots[Column(cells[index as usize]).slot(index, part) as usize]
        };
        numbers.iter().map(pick).collect()
    }

    fn evenly_spaced() -> Vec<u32> {
        (0..=u32::MAX).step_by(65_537).collect()
    }

    fn hashed(active: impl IntoIterator<Item = Address>) -> Backends {
        Backends { active: active.into_iter().collect(), is_hashed: true, ..Backends::default() }
    }

    fn assert_shares(backends: &Backends, picks: &[Address], tolerance: f64) {
        let wanted = fractions(&backends.shares, backends.active.len());
        for (backend, wanted) in backends.active.iter().zip(wanted) {
            let got = picks.iter().filter(|&pick| pick == backend).count() as f64;
            let error = got / picks.len() as f64 - wanted;
            assert!(error.abs() < tolerance, "{backend} is off by {error}: {backends:?}");
        }
    }

    #[test]
    fn a_table_gives_each_backend_its_share_whatever_the_order_of_the_slots() {
        let numbers = evenly_spaced();
        for seed in 0..16 {
            let mut random = fastrand::Rng::with_seed(seed);
            let count = random.u32(2..20);
            let share =
                |_| random.u32(1..=u32::MAX).checked_shr(random.u32(..34)).unwrap_or(1).max(1);
            let backends = Backends {
                shares: (0..count).map(share).collect(),
                is_hashed: seed % 2 == 0,
                ..hashed((0..count).map(pod))
            };
            let mut slots = backends.active.clone();
            random.shuffle(&mut slots);
            let shuffled = picks(&backends, &slots, &numbers);
            assert_shares(&backends, &shuffled, 0.001);
            assert!(
                !backends.is_hashed || shuffled == picks(&backends, &backends.active, &numbers)
            );
        }
    }

    #[test]
    fn removing_a_backend_moves_few_clients_besides_its_own() {
        let ports = (0..10).map(|port| address([10, 0, 0, 1], 8000 + port));
        let pods = |count| hashed((0..count).map(pod));
        let numbers = evenly_spaced();
        for (all, limit) in
            [(pods(10), 0.01), (hashed(ports), 0.01), (pods(100), 0.02), (pods(1000), 0.02)]
        {
            let before = picks(&all, &all.active, &numbers);
            for gone in [all.active[0], all.active[7]] {
                let rest = hashed(all.active.iter().copied().filter(|&backend| backend != gone));
                let pairs = before.iter().zip(picks(&rest, &rest.active, &numbers));
                let moved = pairs.filter(|&(&old, new)| old != gone && old != new).count();
                let moved = moved as f64 / numbers.len() as f64;
                assert!(moved < limit, "{moved} of the clients of {} moved", all.active.len());
            }
        }
    }

    #[test]
    fn clients_with_neighbouring_addresses_are_spread_evenly() {
        let backends = hashed((0..10).map(pod));
        let families: [fn(u32) -> IpAddr; 4] = [
            |number| Ipv4Addr::from_bits(10 << 24 | number).into(),
            |number| Ipv4Addr::from_bits(number << 8 | 1).into(),
            |number| Ipv6Addr::from_bits(0xfd << 120 | u128::from(number)).into(),
            |number| Ipv6Addr::from_bits(0xfd << 120 | u128::from(number) << 64 | 1).into(),
        ];
        for client in families {
            let hashes = (0..50_000).map(|n| hash_of_ip(address(client(n), 0).ip_words()));
            let picks = picks(&backends, &backends.active, &Vec::from_iter(hashes));
            assert_shares(&backends, &picks, 0.005);
        }
    }

    /// Nodes of different releases must choose the same backend for a client.
    #[test]
    fn each_client_gets_the_backend_that_it_always_has() {
        let backends = hashed((0..10).map(pod));
        let clients = Vec::from_iter((1000..1008).map(|n| hash_of_ip(pod(n).ip_words())));
        let picks = picks(&backends, &backends.active, &clients);
        assert_eq!(
            Vec::from_iter(picks.iter().map(|backend| backend.ip[15])),
            [6, 6, 6, 3, 1, 4, 5, 1]
        );
    }
}
