//! The agent's side of the map `watch_slots`, through which it asks the programs for reports.
//!
//! The programs write to a slot while the agent replaces it. Whichever write is lost, the worst
//! result is one probe more, or a report that waits for the next request.

use std::{collections::BTreeMap, time::Duration};

use aya::maps::{Array, MapData};
use lb_common::{Address, Protocol, WatchSlot};
use tokio::time::Instant;

/// A request that waits through a whole interval counts as unanswered.
const POLL_INTERVAL: Duration = Duration::from_millis(600);

pub struct Slots {
    map: Array<MapData, WatchSlot>,
    /// The backends whose requests are being timed, each with the `waiting_since` last read.
    timed: BTreeMap<Address, u32>,
    /// The suspects of each slot that has any. The first holds the slot, and the others wait for
    /// it.
    suspects: BTreeMap<u32, Vec<Address>>,
    pub next_poll: Option<Instant>,
}

impl Slots {
    pub fn new(map: Array<MapData, WatchSlot>) -> Self {
        Self { map, timed: BTreeMap::new(), suspects: BTreeMap::new(), next_poll: None }
    }

    /// Makes the programs report the backend's next replies, which may overrule a probe.
    pub fn report_replies(&mut self, backend: &Address) {
        let is_busy = |other: &WatchSlot| other.waiting_since != 0 && other.is_silent == 0;
        match self.read(backend) {
            Ok(slot) => self.write(&with_reports(slot)),
            Err(other) if other.is_held != 0 || is_busy(&other) => {}
            Err(_) => self.write(&new_slot(backend)),
        }
    }

    /// Keeps the backend's slot from being taken over, so that none of its replies goes unseen.
    /// Returns false if another suspect holds the slot.
    pub fn hold(&mut self, backend: &Address) -> bool {
        let suspects = self.suspects.entry(index(WatchSlot::tag_of(backend))).or_default();
        if !suspects.contains(backend) {
            suspects.push(*backend);
        }
        if suspects.first() != Some(backend) {
            return false;
        }
        // The slot is read every time, because a program may have been taking it over just as it
        // was held.
        match self.read(backend) {
            Ok(WatchSlot { is_held: 1.., .. }) => {}
            // The slot may have been lost and regained since its reports were asked for.
            Ok(slot) => self.write(&WatchSlot { is_held: 1, ..with_reports(slot) }),
            Err(_) => self.write(&WatchSlot { is_held: 1, ..new_slot(backend) }),
        }
        true
    }

    /// Ends the backend's hold, or its wait for one. Returns the suspect that can now hold the
    /// slot.
    pub fn release(&mut self, backend: &Address) -> Option<Address> {
        let index = index(WatchSlot::tag_of(backend));
        let suspects = self.suspects.get_mut(&index)?;
        let was_holder = suspects.first() == Some(backend);
        suspects.retain(|suspect| suspect != backend);
        let next = suspects.first().copied();
        if next.is_none() {
            self.suspects.remove(&index);
        }
        if was_holder {
            let (Ok(slot) | Err(slot)) = self.read(backend);
            self.write(&WatchSlot { is_held: 0, ..slot });
        }
        next.filter(|_| was_holder)
    }

    /// Keeps the requests that went unanswered during an outage from counting as loss afterwards.
    pub fn forget_unanswered(&mut self, backend: &Address) {
        if let Ok(slot) = self.read(backend) {
            self.write(&WatchSlot { unanswered: 0, period_floor: 0, ..slot });
        }
    }

    /// Starts to time the backend's requests. The programs notice an unanswered one only when the
    /// next is sent, and a resolver waits for seconds before it asks again.
    pub fn time_requests(&mut self, backend: Address, now: Instant) {
        let waiting_since = self.read(&backend).map_or(0, |slot| slot.waiting_since);
        // A poll that is already scheduled may come too soon, so this backend waits for the one
        // after it.
        self.timed.insert(backend, if self.next_poll.is_some() { 0 } else { waiting_since });
        self.next_poll.get_or_insert(now + POLL_INTERVAL);
    }

    /// Returns the timed backends that have left a request unanswered. The timing of a backend ends
    /// when nothing more is to be learned before its next request, so an idle node has no timer.
    pub fn poll(&mut self, now: Instant) -> Vec<Address> {
        let mut silent = Vec::new();
        if self.next_poll.take_if(|due| *due <= now).is_none() {
            return silent;
        }
        for (backend, before) in std::mem::take(&mut self.timed) {
            let Ok(slot) = self.read(&backend) else { continue };
            if slot.waiting_since != 0 && slot.waiting_since != before {
                self.timed.insert(backend, slot.waiting_since);
                self.next_poll = Some(now + POLL_INTERVAL);
                continue;
            }
            silent.extend((slot.waiting_since != 0).then_some(backend));
            self.write(&WatchSlot { reports_next_request: 1, ..slot });
        }
        silent
    }

    /// Returns the slot as the error if it watches another backend.
    fn read(&self, backend: &Address) -> Result<WatchSlot, WatchSlot> {
        let tag = WatchSlot::tag_of(backend);
        let slot = self.map.get(&index(tag), 0).unwrap_or_default();
        if slot.tag == tag { Ok(slot) } else { Err(slot) }
    }

    fn write(&mut self, slot: &WatchSlot) {
        // Writing to an array fails only for an index that is out of range.
        let _ = self.map.set(index(slot.tag), slot, 0);
    }
}

fn with_reports(slot: WatchSlot) -> WatchSlot {
    WatchSlot { reports_next_reply: 1, reports_next_data: 1, ..slot }
}

fn new_slot(backend: &Address) -> WatchSlot {
    with_reports(WatchSlot {
        backend: *backend,
        tag: WatchSlot::tag_of(backend),
        reports_next_request: backend.has_protocol(Protocol::Udp).into(),
        ..WatchSlot::default()
    })
}

fn index(tag: u32) -> u32 {
    WatchSlot::index(WatchSlot::short_tag(tag))
}
