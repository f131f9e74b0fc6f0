//! Notices backends that refuse or stay silent, and tells the agent, which decides.
//!
//! These are hints, so races between CPUs and the rare shared tag do no harm.

use lb_common::{Address, Sign, Witness};

use crate::{
    kernel::{self, Entries},
    maps::{SIGNS, WITNESS_SLOTS, WITNESSES},
};

/// Under the second after which TCP repeats a SYN, so that the repeat counts.
const SILENCE_MS: u32 = 700;
const REPORT_GAP_MS: u32 = 20;
/// Backends that share a slot would otherwise each look new with every connection.
const NEWCOMER_GAP_MS: u32 = 10_000;

#[inline(always)]
pub fn tag(filter_bit: u32, protocol: u8) -> u32 {
    filter_bit | u32::from(protocol) << 16
}

#[inline(always)]
fn tag_of(backend: &Address) -> u32 {
    tag(backend.filter_bit(), backend.protocol)
}

#[inline(always)]
fn slot(tag: u32) -> Option<&'static mut Witness> {
    let index = (tag + (tag >> 16)) % WITNESS_SLOTS as u32;
    if kernel::watches_backends() { WITNESSES.lookup_mut(&index) } else { None }
}

#[inline(always)]
fn watching(tag: u32) -> Option<&'static mut Witness> {
    slot(tag).filter(|witness| witness.tag == tag)
}

/// Starts watching a backend, unless its slot is about to find another one silent.
#[inline(always)]
pub fn watch(backend: &Address) -> Option<&'static mut Witness> {
    let tag = tag_of(backend);
    let witness = slot(tag)?;
    if witness.tag != tag {
        take_over(witness, backend, tag);
    }
    (witness.tag == tag).then_some(witness)
}

#[inline(always)]
pub fn is_watched(address: &Address) -> bool {
    watching(tag_of(address)).is_some()
}

#[inline(never)]
fn take_over(witness: &mut Witness, backend: &Address, tag: u32) {
    let now = kernel::milliseconds();
    if witness.waiting_since == 0
        || witness.is_silent != 0
        || now.wrapping_sub(witness.waiting_since) > 2 * SILENCE_MS
    {
        let is_rested = now.wrapping_sub(witness.last_report) > NEWCOMER_GAP_MS;
        witness.is_doubted = u32::from(is_rested || witness.tag == 0);
        (witness.backend, witness.tag, witness.waiting_since) = (*backend, tag, 0);
        (witness.is_dialled, witness.is_silent) = (0, 0);
    }
}

/// A TCP socket is about to connect to a backend.
#[inline(always)]
pub fn dialling(backend: &Address) {
    if let Some(witness) = watch(backend) {
        witness.is_dialled = 1;
    }
}

/// A connection is reset or closed. That is a refusal only while an answer is lacking.
#[inline(always)]
pub fn hung_up(tag: u32, is_unconnected: bool) {
    if let Some(witness) = watching(tag).filter(|witness| witness.is_dialled != 0) {
        witness.is_dialled = 0;
        if is_unconnected {
            failed(&witness.backend, Sign::REFUSED);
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
fn wait(witness: &mut Witness) {
    let (now, since) = (kernel::milliseconds() | 1, witness.waiting_since);
    if since == 0 {
        witness.waiting_since = now;
    // Signed, because another CPU may have read the clock later.
    } else if now.wrapping_sub(since) as i32 > SILENCE_MS as i32 {
        (witness.waiting_since, witness.is_doubted, witness.is_silent) = (now, 1, 1);
        report(&witness.backend, Sign::SILENT);
    }
}

#[inline(always)]
pub fn answered_by(backend: &Address) {
    answered(tag_of(backend));
}

#[inline(always)]
pub fn answered(tag: u32) {
    if let Some(witness) = watching(tag)
        && witness.waiting_since | witness.is_doubted | u32::from(witness.is_dialled) != 0
    {
        relieve(witness);
    }
}

#[inline(always)]
fn relieve(witness: &mut Witness) {
    (witness.waiting_since, witness.is_dialled, witness.is_silent) = (0, 0, 0);
    if core::mem::take(&mut witness.is_doubted) != 0 {
        // Backdated, so that a failure right after it is still reported.
        witness.last_report = kernel::milliseconds().wrapping_sub(REPORT_GAP_MS);
        report(&witness.backend, Sign::ANSWERED);
    }
}

/// For an ICMP error, which may be about anything.
#[inline(always)]
pub fn unreachable(address: &Address) {
    if is_watched(address) {
        failed(address, Sign::REFUSED);
    }
}

#[inline(never)]
pub fn failed(backend: &Address, kind: u32) {
    let tag = tag_of(backend);
    let Some(witness) = slot(tag) else { return };
    let now = kernel::milliseconds();
    (witness.backend, witness.tag, witness.is_doubted) = (*backend, tag, 1);
    if now.wrapping_sub(witness.last_report) >= REPORT_GAP_MS {
        witness.last_report = now;
        report(backend, kind);
    }
}

#[inline(never)]
fn report(backend: &Address, kind: u32) {
    let backend = Address { scope: Address::INSIDE, ..*backend };
    // The ring is full only while no agent reads it.
    let _ = SIGNS.output::<Sign>(&Sign { backend, kind }, 0);
}
