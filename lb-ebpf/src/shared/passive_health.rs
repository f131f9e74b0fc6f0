//! Passive health: notices in real traffic that a backend refuses or ignores requests, and reports
//! it.
//!
//! Each backend hashes to a slot of `watch_slots`. A report only makes the agent probe the backend,
//! so races between CPUs and the rare collision of two backends' tags do no harm.

use lb_common::{Address, HealthEvent, HealthEventKind, Scope, WatchSlot};

use super::maps::{HEALTH_EVENTS, WATCH_SLOT_COUNT, WATCH_SLOTS};
use crate::kernel::{self, Entries, Shared};

/// This is less than the one second after which TCP retransmits a SYN, so the first retransmission
/// already triggers a report.
const REPLY_TIMEOUT_MS: u32 = 700;
const REPORT_INTERVAL_MS: u32 = 20;
/// A slot reports the first reply of a new backend no more often than this. Otherwise, backends
/// that share a slot would each be reported as new with every connection.
const NEW_BACKEND_INTERVAL_MS: u32 = 10_000;

/// Returns the short form of a backend's address by which its slot is found and recognised.
#[inline(always)]
pub fn tag(filter_bit: u32, protocol: u8) -> u32 {
    filter_bit | u32::from(protocol) << 16
}

#[inline(always)]
pub fn tag_of(backend: &Address) -> u32 {
    tag(backend.filter_bit(), backend.protocol)
}

#[inline(always)]
fn slot(tag: u32) -> Option<Shared<WatchSlot>> {
    let index = (tag + (tag >> 16)) % WATCH_SLOT_COUNT as u32;
    if kernel::watches_backends() { WATCH_SLOTS.lookup(&index) } else { None }
}

#[inline(always)]
fn slot_watching(tag: u32) -> Option<Shared<WatchSlot>> {
    slot(tag).filter(|slot| slot.read(|w| &w.tag) == tag)
}

/// Starts watching a backend and returns its slot. Returns `None` if the slot is still waiting for
/// another backend's reply.
#[inline(always)]
pub fn watch(backend: &Address) -> Option<Shared<WatchSlot>> {
    let tag = tag_of(backend);
    slot(tag).filter(|&slot| slot.read(|w| &w.tag) == tag || take_over(slot, backend, tag))
}

#[inline(always)]
pub fn is_watched(address: &Address) -> bool {
    slot_watching(tag_of(address)).is_some()
}

#[inline(never)]
fn take_over(slot: Shared<WatchSlot>, backend: &Address, tag: u32) -> bool {
    let (now, since) = (kernel::milliseconds(), slot.read(|w| &w.waiting_since));
    let is_free = since == 0
        || slot.read(|w| &w.is_silent) != 0
        || now.wrapping_sub(since) > 2 * REPLY_TIMEOUT_MS;
    if is_free {
        let is_due = now.wrapping_sub(slot.read(|w| &w.last_report)) > NEW_BACKEND_INTERVAL_MS;
        slot.write(|w| &w.reports_next_reply, u32::from(is_due || slot.read(|w| &w.tag) == 0));
        assign(slot, backend, tag);
        stop_waiting(slot);
    }
    is_free
}

#[inline(always)]
fn assign(slot: Shared<WatchSlot>, backend: &Address, tag: u32) {
    slot.at(|w| &w.backend).set(backend);
    slot.write(|w| &w.tag, tag);
}

#[inline(always)]
fn stop_waiting(slot: Shared<WatchSlot>) {
    slot.write(|w| &w.waiting_since, 0);
    slot.write(|w| &w.is_connecting, 0);
    slot.write(|w| &w.is_silent, 0);
}

/// Records that a TCP connection to the backend is about to be opened.
#[inline(always)]
pub fn on_connect(backend: &Address) {
    if let Some(slot) = watch(backend) {
        slot.write(|w| &w.is_connecting, 1);
    }
}

/// Records that a TCP connection was reset or closed. That counts as a refusal only if the backend
/// has not replied since the connection was started.
#[inline(always)]
pub fn on_close(tag: u32, is_unconnected: bool) {
    if let Some(slot) = slot_watching(tag).filter(|slot| slot.read(|w| &w.is_connecting) != 0) {
        slot.write(|w| &w.is_connecting, 0);
        if is_unconnected {
            report_failure(slot, HealthEventKind::Refused);
        }
    }
}

/// Records that a request is on its way to the backend, and starts watching the backend if
/// necessary.
#[inline(always)]
pub fn on_request(backend: &Address) {
    if let Some(slot) = watch(backend) {
        track_request(slot);
    }
}

#[inline(always)]
pub fn on_request_if_watched(tag: u32) {
    if let Some(slot) = slot_watching(tag) {
        track_request(slot);
    }
}

#[inline(always)]
fn track_request(slot: Shared<WatchSlot>) {
    let (now, since) = (kernel::milliseconds() | 1, slot.read(|w| &w.waiting_since));
    if since == 0 {
        slot.write(|w| &w.waiting_since, now);
    // The comparison is signed, because another CPU may have stored a time later than `now`.
    } else if now.wrapping_sub(since) as i32 > REPLY_TIMEOUT_MS as i32 {
        slot.write(|w| &w.waiting_since, now);
        slot.write(|w| &w.reports_next_reply, 1);
        slot.write(|w| &w.is_silent, 1);
        report(slot, HealthEventKind::Silent);
    }
}

#[inline(always)]
pub fn on_reply_from(backend: &Address) {
    on_reply(tag_of(backend));
}

#[inline(always)]
pub fn on_reply(tag: u32) {
    let Some(slot) = slot_watching(tag) else { return };
    let reports_next_reply = slot.read(|w| &w.reports_next_reply);
    let is_connecting = u32::from(slot.read(|w| &w.is_connecting));
    if slot.read(|w| &w.waiting_since) | reports_next_reply | is_connecting == 0 {
        return;
    }
    stop_waiting(slot);
    if reports_next_reply != 0 {
        slot.write(|w| &w.reports_next_reply, 0);
        // The time is backdated, so that the rate limit does not hide a failure right after this
        // reply.
        slot.write(|w| &w.last_report, kernel::milliseconds().wrapping_sub(REPORT_INTERVAL_MS));
        report(slot, HealthEventKind::Answered);
    }
}

/// Reports a refusal after an ICMP error. Such an error can be about any address, so it counts only
/// for a backend that is already being watched.
#[inline(always)]
pub fn on_icmp_error(tag: u32) {
    if let Some(slot) = slot_watching(tag) {
        report_failure(slot, HealthEventKind::Refused);
    }
}

#[inline(never)]
pub fn on_failure(backend: &Address, kind: HealthEventKind) {
    let tag = tag_of(backend);
    if let Some(slot) = slot(tag) {
        assign(slot, backend, tag);
        report_failure(slot, kind);
    }
}

#[inline(always)]
fn report_failure(slot: Shared<WatchSlot>, kind: HealthEventKind) {
    let now = kernel::milliseconds();
    slot.write(|w| &w.reports_next_reply, 1);
    if now.wrapping_sub(slot.read(|w| &w.last_report)) >= REPORT_INTERVAL_MS {
        slot.write(|w| &w.last_report, now);
        report(slot, kind);
    }
}

#[inline(never)]
fn report(slot: Shared<WatchSlot>, kind: HealthEventKind) {
    let backend = slot.read(|w| &w.backend).with_scope(Scope::Inside);
    // The ring fills up only while no agent reads it, so a failure is ignored.
    let _ = HEALTH_EVENTS.output::<HealthEvent>(&HealthEvent { backend, kind: kind as u32 }, 0);
}
