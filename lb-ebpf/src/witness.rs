//! Notices backends that refuse or stay silent, and tells the agent, which decides.
//!
//! These are hints, so races between CPUs and the rare shared tag do no harm.

use lb_common::{Address, HealthEvent, HealthEventKind, Scope, WatchSlot};

use crate::{
    kernel::{self, Entries, Shared},
    maps::{SIGNS, WITNESS_SLOTS, WITNESSES},
};

/// Under the second after which TCP repeats a SYN, so that the repeat counts.
const SILENCE_MS: u32 = 700;
const REPORT_INTERVAL_MS: u32 = 20;
/// Backends that share a slot would otherwise each look new with every connection.
const NEWCOMER_INTERVAL_MS: u32 = 10_000;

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
    let index = (tag + (tag >> 16)) % WITNESS_SLOTS as u32;
    if kernel::watches_backends() { WITNESSES.lookup(&index) } else { None }
}

#[inline(always)]
fn watching(tag: u32) -> Option<Shared<WatchSlot>> {
    slot(tag).filter(|witness| witness.read(|w| &w.tag) == tag)
}

/// Starts watching a backend, unless its slot is about to find another one silent.
#[inline(always)]
pub fn watch(backend: &Address) -> Option<Shared<WatchSlot>> {
    let tag = tag_of(backend);
    slot(tag).filter(|&witness| witness.read(|w| &w.tag) == tag || take_over(witness, backend, tag))
}

#[inline(always)]
pub fn is_watched(address: &Address) -> bool {
    watching(tag_of(address)).is_some()
}

#[inline(never)]
fn take_over(witness: Shared<WatchSlot>, backend: &Address, tag: u32) -> bool {
    let (now, since) = (kernel::milliseconds(), witness.read(|w| &w.waiting_since));
    let is_free = since == 0
        || witness.read(|w| &w.is_silent) != 0
        || now.wrapping_sub(since) > 2 * SILENCE_MS;
    if is_free {
        let is_rested = now.wrapping_sub(witness.read(|w| &w.last_report)) > NEWCOMER_INTERVAL_MS;
        witness.write(|w| &w.is_doubted, u32::from(is_rested || witness.read(|w| &w.tag) == 0));
        assign(witness, backend, tag);
        stop_waiting(witness);
    }
    is_free
}

#[inline(always)]
fn assign(witness: Shared<WatchSlot>, backend: &Address, tag: u32) {
    witness.at(|w| &w.backend).set(backend);
    witness.write(|w| &w.tag, tag);
}

#[inline(always)]
fn stop_waiting(witness: Shared<WatchSlot>) {
    witness.write(|w| &w.waiting_since, 0);
    witness.write(|w| &w.is_dialled, 0);
    witness.write(|w| &w.is_silent, 0);
}

/// A TCP connection to a backend is about to be opened.
#[inline(always)]
pub fn dialling(backend: &Address) {
    if let Some(witness) = watch(backend) {
        witness.write(|w| &w.is_dialled, 1);
    }
}

/// A connection is reset or closed. That is a refusal only while an answer is lacking.
#[inline(always)]
pub fn hung_up(tag: u32, is_unconnected: bool) {
    if let Some(witness) = watching(tag).filter(|witness| witness.read(|w| &w.is_dialled) != 0) {
        witness.write(|w| &w.is_dialled, 0);
        if is_unconnected {
            doubt(witness, HealthEventKind::Refused);
        }
    }
}

/// A request is on its way to a backend.
#[inline(always)]
pub fn asking(backend: &Address) {
    if let Some(witness) = watch(backend) {
        wait(witness);
    }
}

#[inline(always)]
pub fn asked(tag: u32) {
    if let Some(witness) = watching(tag) {
        wait(witness);
    }
}

#[inline(always)]
fn wait(witness: Shared<WatchSlot>) {
    let (now, since) = (kernel::milliseconds() | 1, witness.read(|w| &w.waiting_since));
    if since == 0 {
        witness.write(|w| &w.waiting_since, now);
    // Signed, because another CPU may have read the clock later.
    } else if now.wrapping_sub(since) as i32 > SILENCE_MS as i32 {
        witness.write(|w| &w.waiting_since, now);
        witness.write(|w| &w.is_doubted, 1);
        witness.write(|w| &w.is_silent, 1);
        report(witness, HealthEventKind::Silent);
    }
}

#[inline(always)]
pub fn answered_by(backend: &Address) {
    answered(tag_of(backend));
}

#[inline(always)]
pub fn answered(tag: u32) {
    let Some(witness) = watching(tag) else { return };
    let is_doubted = witness.read(|w| &w.is_doubted);
    let is_dialled = u32::from(witness.read(|w| &w.is_dialled));
    if witness.read(|w| &w.waiting_since) | is_doubted | is_dialled == 0 {
        return;
    }
    stop_waiting(witness);
    if is_doubted != 0 {
        witness.write(|w| &w.is_doubted, 0);
        // Backdated, so that a failure right after it is still reported.
        witness.write(|w| &w.last_report, kernel::milliseconds().wrapping_sub(REPORT_INTERVAL_MS));
        report(witness, HealthEventKind::Answered);
    }
}

/// For an ICMP error, which may be about anything.
#[inline(always)]
pub fn unreachable(tag: u32) {
    if let Some(witness) = watching(tag) {
        doubt(witness, HealthEventKind::Refused);
    }
}

#[inline(never)]
pub fn failed(backend: &Address, kind: HealthEventKind) {
    let tag = tag_of(backend);
    if let Some(witness) = slot(tag) {
        assign(witness, backend, tag);
        doubt(witness, kind);
    }
}

#[inline(always)]
fn doubt(witness: Shared<WatchSlot>, kind: HealthEventKind) {
    let now = kernel::milliseconds();
    witness.write(|w| &w.is_doubted, 1);
    if now.wrapping_sub(witness.read(|w| &w.last_report)) >= REPORT_INTERVAL_MS {
        witness.write(|w| &w.last_report, now);
        report(witness, kind);
    }
}

#[inline(never)]
fn report(witness: Shared<WatchSlot>, kind: HealthEventKind) {
    let backend = witness.read(|w| &w.backend).with_scope(Scope::Inside);
    // The ring is full only while no agent reads it.
    let _ = SIGNS.output::<HealthEvent>(&HealthEvent { backend, kind: kind as u32 }, 0);
}
