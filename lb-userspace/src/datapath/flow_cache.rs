//! The agent's half of the flow cache. It decides which busy flows TC may forward by itself, and
//! keeps conntrack from forgetting those flows while it sees few of their packets.

use std::{
    collections::HashSet,
    io, thread,
    time::{Duration, Instant},
};

use aya::maps::{self, Array, MapData, RingBuf};
use lb_common::{
    Address, Approval, CACHE_FILTER_WORDS, CachedFlow, DeviceUse, Direction, FLOW_CACHE_ENTRIES,
    Frontend, Protocol, Tuple, cache_filter_bit,
};
use rustix::event::{PollFd, PollFlags, poll};
use tokio::sync::watch;

use super::{
    conntrack::{Conntrack, ESTABLISHED_SECONDS, Entry, Progress},
    devices::tc,
    maps::{CachedFlows, Map, WriteMap, array, hash_map, into_io, ring},
    sys::seconds_since_boot,
};
use crate::network::{Device, Kind, Network, devices_with_qdiscs};

/// The interval between scans of the cached flows, and between checks of the devices' filters.
const TICK: Duration = Duration::from_secs(1);
/// The thread pauses this long after each step, so that a flood of reports causes few wake-ups.
const BATCH_INTERVAL: Duration = Duration::from_millis(10);
/// A flow in use sends a packet through the stack every second, so one that has not for this long
/// is quiet.
const QUIET_SECONDS: u32 = 3;
/// A flow is removed after being idle for this long, unless it is a TCP connection whose resets TC
/// must still check.
const IDLE_SECONDS: u32 = 10;
/// Once in this many scans, every cached flow is checked against conntrack.
const SCANS_PER_AUDIT: u32 = 30;
/// A cache with more entries than this is scanned only once in [`TICKS_PER_SLOW_SCAN`] ticks, to
/// keep the cost low.
const MAX_ENTRIES_FOR_FAST_SCANS: usize = 256;
const TICKS_PER_SLOW_SCAN: u32 = 10;
/// A TCP connection stays cached until it ends, so without this limit idle connections could leave
/// no room for UDP.
const MAX_ENTRIES_FOR_TCP: usize = FLOW_CACHE_ENTRIES / 4 * 3;

pub struct FlowCache {
    conntrack: Conntrack,
    entries: CachedFlows,
    frontends: maps::HashMap<MapData, Address, Frontend>,
    reports: RingBuf<MapData>,
    filter: Array<MapData, u64>,
    filter_words: Vec<u64>,
    devices: maps::HashMap<MapData, u32, u32>,
    devices_checked_at: Option<Instant>,
    network: watch::Receiver<Network>,
    /// The quiet connections whose conntrack timeout has been restored, each with the `last_pass`
    /// that it had then.
    refreshed: HashSet<(Tuple, u32)>,
    /// The number of entries at the last scan, plus those added since.
    count: usize,
    ticks: u32,
    scans: u32,
}

impl FlowCache {
    pub fn new(
        open: impl Fn(&str) -> anyhow::Result<MapData>,
        reports: maps::Map,
        network: watch::Receiver<Network>,
    ) -> anyhow::Result<Self> {
        let filter = array(open("cache_filter")?)?;
        Ok(Self {
            conntrack: Conntrack::open()?,
            entries: CachedFlows::new(open("flow_cache")?)?,
            frontends: hash_map(open("frontends")?)?,
            reports: reports.try_into()?,
            filter_words: filter.iter().collect::<Result<_, _>>()?,
            filter,
            devices: hash_map(open("cache_devices")?)?,
            devices_checked_at: None,
            network,
            refreshed: HashSet::new(),
            count: 0,
            ticks: 0,
            scans: 0,
        })
    }

    /// Runs the cache on a thread of its own, which sleeps while the cache is empty.
    pub fn start(mut self) -> io::Result<()> {
        let run = move || {
            let (mut next_tick, mut reported) = (Some(Instant::now()), HashSet::new());
            loop {
                if let Err(error) = self.step(&mut next_tick)
                    && reported.insert(error.kind())
                {
                    tracing::warn!(
                        "a busy flow cannot be cached, so it goes through the network stack: {error}"
                    );
                }
                thread::sleep(BATCH_INTERVAL);
            }
        };
        thread::Builder::new().name("flow-cache".into()).spawn(run).map(drop)
    }

    fn step(&mut self, next_tick: &mut Option<Instant>) -> io::Result<()> {
        let timeout = next_tick.map(|due| due.saturating_duration_since(Instant::now()));
        let timeout = timeout.and_then(|timeout| timeout.try_into().ok());
        // An error here can be ignored, since an interruption only ends the wait early.
        let _ = poll(&mut [PollFd::new(&self.reports, PollFlags::IN)], timeout.as_ref());
        if next_tick.is_some_and(|due| due <= Instant::now()) {
            *next_tick = Some(Instant::now() + TICK);
            self.tick()?;
            if self.count == 0 {
                *next_tick = None;
            }
        }
        let busy = HashSet::<Tuple>::from_iter(ring::take(&mut self.reports));
        if !busy.is_empty() {
            next_tick.get_or_insert(Instant::now() + TICK);
            self.check_devices()?;
        }
        busy.iter().try_for_each(|tuple| self.approve(tuple))
    }

    /// Returns the flow's conntrack entry, if TC can do everything to the flow's packets that
    /// conntrack would do.
    fn cacheable(&self, tuple: &Tuple) -> io::Result<Option<Entry>> {
        let is_open = |entry: &Entry| {
            entry.has_protocol(Protocol::Udp)
                || entry.has_protocol(Protocol::Tcp) && entry.progress() == Progress::Established
        };
        Ok(self
            .conntrack
            .get(tuple)?
            .filter(|entry| entry.is_dnat() && entry.is_plain() && is_open(entry)))
    }

    /// Handles a report of a busy flow. A TCP connection is first added on trial, and is granted
    /// only once TC has learnt its next hop. That way conntrack keeps checking the connections that
    /// TC cannot forward.
    fn approve(&mut self, tuple: &Tuple) -> io::Result<()> {
        let Some(entry) = self.cacheable(tuple)? else { return Ok(()) };
        let sides = [
            (entry.original, entry.reply.reversed(), Direction::Request),
            (entry.reply, entry.original.reversed(), Direction::Reply),
        ];
        let [request, reply] = sides.map(|(key, translated, _)| {
            Ok::<_, io::Error>(self.entries.get(&key)?.filter(|c| c.translated == translated))
        });
        let is_tcp = entry.has_protocol(Protocol::Tcp);
        let (Some(request), Some(reply)) = (request?, reply?) else {
            if is_tcp && self.count >= MAX_ENTRIES_FOR_TCP {
                return Ok(());
            }
            let approval = if is_tcp { Approval::OnTrial } else { Approval::Granted };
            return self.add_flow(&entry, sides, approval);
        };
        let cached = [request, reply];
        if !is_tcp || cached.iter().all(|side| side.seal == 0 && !is_granted(side)) {
            return Ok(());
        }
        if !entry.is_relaxed() {
            self.conntrack.relax(&entry, None)?;
        }
        for ((key, ..), side) in sides.iter().zip(cached).filter(|(_, side)| !is_granted(side)) {
            // The entry is updated only if it still exists, because TC may have removed it on a
            // FIN.
            let granted = CachedFlow { approval: Approval::Granted as u16, ..side };
            self.entries.update(key, &granted)?;
        }
        Ok(())
    }

    fn add_flow(
        &mut self,
        entry: &Entry,
        sides: [(Tuple, Tuple, Direction); 2],
        approval: Approval,
    ) -> io::Result<()> {
        // The prefilter has false positives, so the flow may be one that another tool has
        // translated.
        if Map::get(&self.frontends, &entry.original.destination)?.is_none() {
            return Ok(());
        }
        let mut words = self.filter_words.clone();
        add_to_filter(&mut words, &entry.original.destination, &entry.reply.source);
        self.set_filter(words)?;
        self.count += sides.len();
        let outcome = sides.into_iter().try_for_each(|(key, translated, direction)| {
            let (direction, approval) = (direction as u16, approval as u16);
            let side = CachedFlow {
                translated,
                direction,
                approval,
                last_pass: seconds_since_boot(),
                ..CachedFlow::default()
            };
            self.entries.put(&key, &side)
        });
        match outcome {
            // The cache is full, so this flow keeps going through the network stack.
            Err(error) if error.kind() == io::ErrorKind::ArgumentListTooLong => {
                self.entries.delete_flow(&entry.original, &entry.reply)
            }
            outcome => outcome,
        }
    }

    fn tick(&mut self) -> io::Result<()> {
        self.ticks = self.ticks.wrapping_add(1);
        let is_scan_due = self.count <= MAX_ENTRIES_FOR_FAST_SCANS
            || self.ticks.is_multiple_of(TICKS_PER_SLOW_SCAN);
        if !is_scan_due || self.scan_flows()? { self.check_devices() } else { Ok(()) }
    }

    /// Removes the flows that have ended or gone idle, and rebuilds `cache_filter`. Returns whether
    /// any flow is in use.
    fn scan_flows(&mut self) -> io::Result<bool> {
        let (all, now) = (self.entries.all()?, seconds_since_boot());
        let (is_audit, refreshed) =
            (self.scans.is_multiple_of(SCANS_PER_AUDIT), std::mem::take(&mut self.refreshed));
        (self.count, self.scans) = (all.len(), self.scans.wrapping_add(1));
        let (mut words, mut is_any_in_use) = (vec![0; CACHE_FILTER_WORDS as usize], false);
        for (key, side) in &all {
            let reply = side.translated.reversed();
            let Some(other) = all.get(&reply).filter(|other| other.translated == key.reversed())
            else {
                self.entries.delete(key)?;
                continue;
            };
            if side.direction != Direction::Request as u16 {
                continue;
            }
            let last_pass = side.last_pass.max(other.last_pass);
            let idle = now.saturating_sub(last_pass);
            let is_relaxed_tcp = key.source.has_protocol(Protocol::Tcp) && is_granted(side);
            let is_quiet = is_relaxed_tcp && idle >= QUIET_SECONDS;
            let is_due = is_audit || is_quiet && !refreshed.contains(&(*key, last_pass));
            if !is_relaxed_tcp && idle >= IDLE_SECONDS
                || is_due && !self.refresh_conntrack(key, &reply, is_quiet.then_some(idle))?
            {
                self.entries.delete_flow(key, &reply)?;
                continue;
            }
            self.refreshed.extend(is_quiet.then_some((*key, last_pass)));
            is_any_in_use |= idle < QUIET_SECONDS;
            add_to_filter(&mut words, &key.destination, &reply.source);
        }
        self.set_filter(words).map(|()| is_any_in_use)
    }

    /// Returns false if conntrack no longer has the flow. For a connection that has been quiet for
    /// `idle` seconds, it also restores the full timeout, which conntrack shortens when it sees a
    /// segment and misses the acknowledgement.
    fn refresh_conntrack(
        &self,
        original: &Tuple,
        reply: &Tuple,
        idle: Option<u32>,
    ) -> io::Result<bool> {
        let Some(entry) = self.cacheable(original)?.filter(|entry| entry.reply == *reply) else {
            return Ok(false);
        };
        if let Some(idle) = idle {
            let timeout = ESTABLISHED_SECONDS.saturating_sub(idle);
            self.conntrack
                .relax(&entry, (entry.seconds_left + QUIET_SECONDS < timeout).then_some(timeout))?;
        }
        Ok(true)
    }

    fn set_filter(&mut self, words: Vec<u64>) -> io::Result<()> {
        for (index, (old, new)) in (0..).zip(self.filter_words.iter_mut().zip(words)) {
            if *old != new {
                self.filter.set(index, new, 0).map_err(into_io)?;
                *old = new;
            }
        }
        Ok(())
    }

    /// Updates `cache_devices`. This has to poll, because the kernel sends no notification when a
    /// program is attached through TCX.
    fn check_devices(&mut self) -> io::Result<()> {
        if self.devices_checked_at.is_some_and(|time| time.elapsed() < TICK / 2) {
            return Ok(());
        }
        self.devices_checked_at = Some(Instant::now());
        let network = self.network.borrow().clone();
        let mut gone = Map::keys(&self.devices).collect::<io::Result<HashSet<_>>>()?;
        let has_only_our_filters =
            |device: &Device| tc::has_other_ingress_filters(device).is_ok_and(|has| !has);
        // A cached packet goes straight from port to port, and so would bypass any qdisc or filter
        // on the bridge itself. The ports of such bridges are left out.
        let bridges = network.devices.iter().filter(|device| device.kind == Kind::Bridge);
        let mut bridges = Vec::from_iter(bridges);
        if !bridges.is_empty() {
            let shaped = devices_with_qdiscs()?;
            bridges
                .retain(|bridge| shaped.contains(&bridge.index) || !has_only_our_filters(bridge));
        }
        let is_cacheable = |device: &&Device| {
            device.is_self_contained
                && bridges.iter().all(|bridge| device.controller != Some(bridge.index))
        };
        for device in network.devices.iter().filter(is_cacheable) {
            let usage =
                if has_only_our_filters(device) { DeviceUse::Both } else { DeviceUse::OnlyEgress }
                    as u32;
            if Map::get(&self.devices, &device.index)? != Some(usage) {
                self.devices.put(&device.index, &usage)?;
            }
            gone.remove(&device.index);
        }
        gone.iter().try_for_each(|index| self.devices.delete(index))
    }
}

fn is_granted(side: &CachedFlow) -> bool {
    side.approval == Approval::Granted as u16
}

fn add_to_filter(words: &mut [u64], frontend: &Address, backend: &Address) {
    for bit in [frontend, backend].map(|end| cache_filter_bit(end.filter_bit())) {
        words[bit as usize / 64] |= 1 << (bit % 64);
    }
}
