//! Moves the open flows of release 0.1.0 into conntrack. That release did the NAT in TC, with a
//! flow table of its own.
//!
//! The old and the new programs must both work while the devices are switched over one by one:
//!
//! 1. Each flow gets a conntrack entry, which replaces any entry that clashes with it. Conntrack
//!    then translates the replies that the old programs have not, and the old programs leave those
//!    replies alone.
//! 2. A request that the old programs have already translated would clash with the new entry and
//!    get another port. So a temporary nftables table hides those requests from conntrack.
//! 3. The old programs open no flow to an address that is missing from their `frontend_filter`.
//!    Clearing that map sends new connections to nftables, so a second copy finds every flow that
//!    there will ever be. A program reads that map before it decides anything, so a packet that
//!    races with the change is handled wholly by one side.
//! 4. Until that copy is done, conntrack does not know all the source ports that the old programs
//!    have given out. So nftables masquerades only to ports that the old programs never choose.
//! 5. Another tool's rule, such as a CNI's masquerade, may have translated a flow a second time.
//!    Hiding that flow would undo the rule, so the old programs are made to forget it instead.

use std::{collections::HashSet, io, path::PathBuf};

use anyhow::Context;
use aya::maps::{self, Array, IterableMap, MapData};
use bytemuck::{Pod, Zeroable};
use lb_common::{Address, Protocol, Tuple};
use rustix::thread::{MembarrierCommand, membarrier};

use crate::{
    datapath::{
        conntrack::{Conntrack, ESTABLISHED_SECONDS, Entry, Progress},
        loader::pins::Pins,
        maps::array,
        nftables::{Table, Untracked},
        sys::{self, seconds_since_boot},
    },
    util::disk,
};

/// The old maps that the migration reads, in the folder of layout version 1. They stay pinned until
/// the migration is finished.
pub const MAPS: [&str; 2] = ["flows", "frontend_filter"];
/// Adding an entry is retried, because one of the flow's packets can recreate a clashing entry
/// between the deletion and the insertion.
const ATTEMPTS: usize = 10;
/// Release 0.1.0 chooses its source ports below this one.
const END_OF_OLD_PORTS: u16 = 30_000;

/// A value of release 0.1.0's `flows` map.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Flow {
    client: Address,
    frontend: Address,
    /// The client's address as the node's network stack sees it.
    inner: Address,
    backend: Address,
    /// The client's address as the backend sees it, if SNAT is applied as the packet leaves.
    source: Address,
    /// The time of the flow's last packet, in seconds since boot.
    last_seen: u32,
    state: u32,
    /// This is zero in an unused entry.
    roles: u32,
    _serial_and_claims: [u32; 2],
}

impl Flow {
    const ESTABLISHED: u32 = 2;
    const CLOSED: u32 = 64;
    const SUSTAINED: u32 = 128;
    const CLASHED: u32 = 256;
    const REWRITES_SOURCE: u32 = 0b111_000;

    /// Returns the time until the flow expires, or `None` if the flow is over or only records a
    /// refusal.
    fn seconds_left(&self) -> Option<u32> {
        let timeout = match self.state {
            state if state & (Self::CLOSED | Self::CLASHED) != 0 => return None,
            state if state & Self::ESTABLISHED != 0 => ESTABLISHED_SECONDS,
            state if state & Self::SUSTAINED != 0 => 120,
            _ => 30,
        };
        let left = timeout.checked_sub(seconds_since_boot().saturating_sub(self.last_seen));
        // A handshake that is under way may finish in the old programs, unseen by conntrack. The
        // entry must then last through the connection's first idle period.
        let is_opening =
            self.client.has_protocol(Protocol::Tcp) && self.state & Self::ESTABLISHED == 0;
        let left = left.map(|left| if is_opening { ESTABLISHED_SECONDS } else { left });
        left.filter(|_| self.roles != 0 && self.backend.port != 0)
    }

    fn original(&self) -> Tuple {
        Tuple { source: self.client, destination: self.frontend }
    }

    fn in_the_stack(&self) -> Tuple {
        Tuple { source: self.inner, destination: self.backend }
    }

    /// The tuple with which the flow leaves, if conntrack changes it after the old programs have.
    fn translated_again(&self, conntrack: &Conntrack) -> io::Result<Option<Tuple>> {
        let tuple = self.in_the_stack();
        if tuple != self.translated() {
            return Ok(None);
        }
        let entry = conntrack.get(&tuple)?.filter(|entry| entry.original == tuple);
        Ok(entry.map(|entry| entry.reply.reversed()).filter(|leaving| *leaving != tuple))
    }

    fn translated(&self) -> Tuple {
        let source = if self.roles & Self::REWRITES_SOURCE == 0 { self.inner } else { self.source };
        Tuple { source, destination: self.backend }
    }
}

pub struct Migration([PathBuf; 2]);

impl Migration {
    /// Starts the migration, or returns `None` if release 0.1.0 has left no flows map. Call it
    /// after the nftables table has been written, and before any device gets the new programs. It
    /// can be called again after a crash.
    pub fn begin(pins: &Pins, nftables: &mut Table) -> anyhow::Result<Option<Self>> {
        let [flows, filter] = MAPS.map(|name| pins.map_of_version(name, 1));
        if !flows.exists() {
            return Ok(None);
        }
        let mut table = maps::Map::Array(MapData::from_pin(&flows)?).try_into()?;
        nftables.set_lowest_masquerade_port(Some(END_OF_OLD_PORTS))?;
        copy(&mut table, Pass::First).context("cannot move the open flows into conntrack")?;
        if filter.exists() {
            let mut filter = array::<u64>(MapData::from_pin(&filter)?)?;
            (0..filter.len()).try_for_each(|index| filter.set(index, 0, 0))?;
            // A program that has already passed the filter may still be opening a flow. This call
            // waits for an RCU grace period, and so for every running program. Tickless kernels
            // refuse it, which leaves a race of microseconds.
            let _ = membarrier(MembarrierCommand::Global);
        }
        let (moved, lost) =
            copy(&mut table, Pass::Last).context("cannot move the open flows into conntrack")?;
        nftables.set_lowest_masquerade_port(None)?;
        tracing::info!("moved {moved} open flows of release 0.1.0 into conntrack");
        if lost > 0 {
            tracing::error!("{lost} open flows could not be added to conntrack; raise --max-flows");
        }
        Ok(Some(Self([flows, filter])))
    }

    /// Removes the temporary table and the old maps. Call it once the old programs are off every
    /// device.
    pub fn finish(&self) -> io::Result<()> {
        Untracked::remove()?;
        self.0.iter().rev().try_for_each(|pin| disk::remove(pin))
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Pass {
    First,
    /// The old programs no longer open flows.
    Last,
}

struct OpenFlow {
    /// The flow's place in the old table.
    index: u32,
    flow: Flow,
    seconds_left: u32,
    /// The tuple with which the flow leaves, if another tool's rule translates it a second time.
    second_nat: Option<Tuple>,
}

/// A [`Flow`] as plain words, which aya can write without an `unsafe` trait.
type Words = [u32; size_of::<Flow>() / 4];
type OldTable = Array<MapData, Words>;

/// Copies the flows into conntrack, and returns how many succeeded and how many failed.
fn copy(table: &mut OldTable, pass: Pass) -> anyhow::Result<(usize, usize)> {
    let (conntrack, mut open) = (Conntrack::open()?, Vec::new());
    sys::each(table.map(), |index: u32, flow: Flow| {
        open.extend(flow.seconds_left().map(|left| (index, flow, left)))
    })?;
    let originals = HashSet::<Tuple>::from_iter(open.iter().map(|(_, flow, _)| flow.original()));
    let mut flows = Vec::new();
    for (index, flow, seconds_left) in open {
        // If a flow arrives with this tuple, conntrack's entry for it is that flow's own copy.
        let second_nat = match originals.contains(&flow.in_the_stack()) {
            true => None,
            false => flow.translated_again(&conntrack)?,
        };
        // A flow with a second NAT is moved only in the last pass. Before that, the old programs
        // would open a UDP flow again after forgetting it.
        if second_nat.is_none() || pass == Pass::Last {
            flows.push(OpenFlow { index, flow, seconds_left, second_nat });
        }
    }
    // A flow that enters the stack untranslated must stay tracked. That is the case for the host's
    // own SCTP, which reaches conntrack before it reaches the old programs.
    let untracked = flows.iter().filter(|OpenFlow { flow, second_nat, .. }| {
        flow.in_the_stack() != flow.original() && second_nat.is_none()
    });
    Untracked::add(untracked.map(|open| open.flow.in_the_stack()))?;
    let mut lost = 0;
    for &OpenFlow { index, flow, seconds_left, second_nat } in &flows {
        let translated = second_nat.unwrap_or(flow.translated());
        let add = |_| add_to_conntrack(&conntrack, flow.original(), translated, seconds_left);
        if !(0..ATTEMPTS).map(add).any(|outcome| outcome.is_ok()) {
            lost += 1;
        } else if second_nat.is_some() {
            let expired = Flow { state: Flow::CLOSED, last_seen: 0, ..flow };
            table.set(index, bytemuck::cast::<_, Words>(expired), 0)?;
        }
    }
    Ok((flows.len() - lost, lost))
}

/// Whether an entry with the right tuples can carry the flow. A TCP entry may be left over from an
/// earlier connection on the same ports, and then it is closing or has the wrong sequence numbers.
fn can_carry(entry: &Entry) -> bool {
    !entry.has_protocol(Protocol::Tcp)
        || entry.progress() == Progress::Established && entry.is_relaxed()
}

fn add_to_conntrack(
    conntrack: &Conntrack,
    original: Tuple,
    translated: Tuple,
    seconds_left: u32,
) -> io::Result<()> {
    let reply = translated.reversed();
    for tuple in [original, reply] {
        match conntrack.get(&tuple)? {
            Some(entry)
                if (entry.original, entry.reply) == (original, reply) && can_carry(&entry) =>
            {
                return Ok(());
            }
            // A datagram has arrived after the old programs gave up its flow, and has opened a new
            // flow through nftables, which is kept.
            Some(entry)
                if entry.original == original
                    && entry.is_dnat()
                    && entry.has_protocol(Protocol::Udp) =>
            {
                return Ok(());
            }
            Some(entry) => conntrack.delete(&entry)?,
            None => {}
        }
    }
    conntrack.create(&original, &translated, seconds_left + 1)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flow_that_is_moved_during_its_handshake_lasts_as_long_as_an_established_one() {
        let seconds_left = |protocol| {
            let address = Address::new([10, 0, 0, 1].into(), 80, protocol);
            let last_seen = seconds_since_boot();
            Flow { client: address, backend: address, roles: 1, last_seen, ..Flow::zeroed() }
                .seconds_left()
        };
        assert_eq!(seconds_left(Protocol::Tcp), Some(ESTABLISHED_SECONDS));
        assert!(matches!(seconds_left(Protocol::Udp), Some(..=30)));
    }
}
