//! Notices backends that refuse or stay silent, and tells the agent, which decides.
//!
//! These are hints, so races between CPUs and the rare shared tag do no harm.

use lb_common::{Address, HealthEvent, HealthEventKind, Scope, WatchSlot};

use super::maps::{HEALTH_EVENTS, WATCH_SLOT_COUNT, WATCH_SLOTS};
use crate::kernel::{self, Entries, Shared};

/// Under the second after which TCP repeats a SYN, so that the repeat counts.
const REPLY_TIMEOUT_MS: u32 = 700;
const REPORT_INTERVAL_MS: u32 = 20;
/// Backends that share a slot would otherwise each look new with every connection.
const NEW_BACKEND_INTERVAL_MS: u32 = 10_000;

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

/// Starts watching a backend, unless its slot is about to find another one silent.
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

/// A TCP connection to a backend is about to be opened.
#[inline(always)]
pub fn on_connect(backend: &Address) {
    if let Some(slot) = watch(backend) {
        slot.write(|w| &w.is_connecting, 1);
    }
}

/// A connection is reset or closed. That is a refusal only while an answer is lacking.
#[inline(always)]
pub fn on_close(tag: u32, is_unconnected: bool) {
    if let Some(slot) = slot_watching(tag).filter(|slot| slot.read(|w| &w.is_connecting) != 0) {
        slot.write(|w| &w.is_connecting, 0);
        if is_unconnected {
            report_failure(slot, HealthEventKind::Refused);
        }
    }
}

/// A request is on its way to a backend.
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
    // Signed, because another CPU may have read the clock later.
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
        // Backdated, so that a failure right after it is still reported.
        slot.write(|w| &w.last_report, kernel::milliseconds().wrapping_sub(REPORT_INTERVAL_MS));
        report(slot, HealthEventKind::Answered);
    }
}

/// For an ICMP error, which may be about anything.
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
    // The ring is full only while no agent reads it.
    let _ = HEALTH_EVENTS.output::<HealthEvent>(&HealthEvent { backend, kind: kind as u32 }, 0);
}
