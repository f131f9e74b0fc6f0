//! Passive health: notices in real traffic that a backend refuses, ignores or loses requests, and
//! reports it.
//!
//! Each backend hashes to a slot of `watch_slots`. No single report takes a backend out of use, so
//! races between CPUs do no harm.

use lb_common::{Address, HealthEvent, HealthEventKind, Protocol, Scope, WatchSlot};

use super::maps::{HEALTH_EVENTS, WATCH_SLOTS};
use crate::kernel::{self, Entries, Shared};

/// This is less than the one second after which TCP retransmits a SYN, so the first retransmission
/// already triggers a report.
const REPLY_TIMEOUT_MS: u32 = 700;
const REPORT_INTERVAL_MS: u32 = 20;
/// A slot reports the first reply of a new backend no more often than this. Otherwise, backends
/// that share a slot would each be reported as new with every connection.
const NEW_BACKEND_INTERVAL_MS: u32 = 10_000;
/// A period of the loss measurement lasts this long, and until it has had this many requests.
const PERIOD_MS: u32 = 1000;
const MIN_PERIOD_REQUESTS: u32 = 16;
/// A period is reported if one request in this many has been lost.
const REQUESTS_PER_LOSS: u32 = 16;
/// A status 503 adds this to the score, and any other reply takes one away. So the limit is reached
/// by five in a row, or eventually by more than one reply in nine.
const SHEDDING_STEP: u16 = 8;
const SHEDDING_LIMIT: u16 = 40;

/// What the start of a TCP reply says, if it is HTTP.
#[derive(Clone, Copy, PartialEq)]
pub enum Status {
    Other,
    ServerError,
    Unavailable,
}

#[inline(always)]
pub fn tag_of(backend: &Address) -> u32 {
    WatchSlot::tag_of(backend)
}

#[inline(always)]
fn slot(tag: u32) -> Option<Shared<WatchSlot>> {
    slot_at(WatchSlot::short_tag(tag))
}

#[inline(always)]
fn slot_at(short_tag: u16) -> Option<Shared<WatchSlot>> {
    if kernel::watches_backends() { WATCH_SLOTS.lookup(&WatchSlot::index(short_tag)) } else { None }
}

#[inline(always)]
fn slot_watching(tag: u32) -> Option<Shared<WatchSlot>> {
    slot(tag).filter(|slot| slot.read(|w| &w.tag) == tag)
}

/// Starts watching a backend and returns its slot. Returns `None` if the slot is held for another
/// backend, or is still waiting for its reply.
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
    if slot.read(|w| &w.is_held) != 0 {
        return false;
    }
    let (now, since) = (kernel::milliseconds(), slot.read(|w| &w.waiting_since));
    let is_free = since == 0
        || slot.read(|w| &w.is_silent) != 0
        || now.wrapping_sub(since) > 2 * REPLY_TIMEOUT_MS;
    if is_free {
        let is_due = now.wrapping_sub(slot.read(|w| &w.last_report)) > NEW_BACKEND_INTERVAL_MS;
        let reports = u16::from(is_due || slot.read(|w| &w.tag) == 0);
        slot.write(|w| &w.reports_next_reply, reports);
        slot.write(|w| &w.reports_next_data, reports);
        slot.write(
            |w| &w.reports_next_request,
            u8::from(reports != 0 && backend.has_protocol(Protocol::Udp)),
        );
        assign(slot, backend, tag);
        stop_waiting(slot);
    }
    is_free
}

#[inline(always)]
fn assign(slot: Shared<WatchSlot>, backend: &Address, tag: u32) {
    slot.at(|w| &w.backend).set(backend);
    slot.write(|w| &w.tag, tag);
    slot.write(|w| &w.has_new_connection, 0);
    slot.write(|w| &w.stalled_since, 0);
    slot.write(|w| &w.shedding_score, 0);
    slot.write(|w| &w.unanswered, 0);
    slot.write(|w| &w.period_floor, 0);
}

#[inline(always)]
fn stop_waiting(slot: Shared<WatchSlot>) {
    slot.write(|w| &w.waiting_since, 0);
    slot.write(|w| &w.connecting, 0);
    slot.write(|w| &w.is_silent, 0);
}

/// Stands for a connection that no socket of this node has opened.
pub const FORWARDED: u16 = 1;

/// Returns the nonzero number by which a slot remembers the socket that has connected last.
#[inline(always)]
pub fn opener(socket_cookie: u64) -> u16 {
    socket_cookie as u16 | 1 << 15
}

/// Records that a TCP connection to the backend is about to be opened.
#[inline(always)]
pub fn on_connect(backend: &Address, opener: u16) {
    if let Some(slot) = watch(backend) {
        slot.write(|w| &w.connecting, opener);
    }
}

/// Records that a TCP connection has ended. It counts only if the backend has not replied since a
/// connection was started, and if that connection was this `opener`'s. `None` matches any opener.
#[inline(always)]
pub fn on_close(short_tag: u16, is_unconnected: bool, opener: Option<u16>) {
    if let Some(slot) = slot_at(short_tag)
        && let latest @ 1.. = slot.read(|w| &w.connecting)
        && opener.is_none_or(|opener| opener == latest)
        && WatchSlot::short_tag(slot.read(|w| &w.tag)) == short_tag
    {
        slot.write(|w| &w.connecting, 0);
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

/// Records a SYN or a datagram that a device carries to the backend's own address. Its reply
/// crosses the same devices, so only these packets are counted to measure loss.
#[inline(always)]
pub fn on_request_packet(tag: u32) {
    // This test is inlined because most packets are not for a watched backend, and a function call
    // would cost more than the test.
    if let Some(slot) = slot_watching(tag) {
        count_request(slot);
    }
}

#[inline(never)]
fn count_request(slot: Shared<WatchSlot>) {
    let now = track_request(slot);
    let (requests, mut unanswered) =
        (slot.read(|w| &w.period_requests), slot.read(|w| &w.unanswered));
    slot.write(|w| &w.period_requests, requests + 1);
    if requests >= MIN_PERIOD_REQUESTS
        && now.wrapping_sub(slot.read(|w| &w.period_start)) >= PERIOD_MS
    {
        // Requests that were only in flight have been answered at some moment of the period. Those
        // that stayed unanswered throughout are lost. With no reply at all, the backend is silent
        // rather than lossy.
        let lost = slot.read(|w| &w.period_floor).checked_sub(1);
        unanswered = unanswered.saturating_sub(lost.unwrap_or(unanswered));
        slot.write(|w| &w.period_start, now);
        slot.write(|w| &w.period_requests, 0);
        slot.write(|w| &w.period_floor, 0);
        if lost.is_some_and(|lost| lost >= requests / REQUESTS_PER_LOSS) {
            report(slot, HealthEventKind::Lossy);
        }
    }
    slot.write(|w| &w.unanswered, unanswered + 1);
}

/// Records a SYN-ACK or a datagram that a device carries from the backend's own address.
#[inline(always)]
pub fn on_reply_packet(tag: u32) {
    if let Some(slot) = slot_watching(tag) {
        count_reply(slot);
    }
}

#[inline(never)]
fn count_reply(slot: Shared<WatchSlot>) {
    let (before, floor) = (slot.read(|w| &w.unanswered), slot.read(|w| &w.period_floor));
    // Nothing is written for a stream of replies, so that CPUs do not contend for the slot's cache
    // line.
    if before != 0 {
        slot.write(|w| &w.unanswered, before - 1);
        if floor == 0 || before < floor {
            slot.write(|w| &w.period_floor, before);
        }
    }
    track_reply(slot);
}

/// Records that a client has sent data to a TCP backend. Only the first data after a handshake
/// counts as a request, which keeps long connections cheap.
#[inline(always)]
pub fn on_data_to(tag: u32) {
    let is_new = |slot: &Shared<WatchSlot>| slot.read(|w| &w.has_new_connection) != 0;
    let Some(slot) = slot_watching(tag).filter(is_new) else { return };
    slot.write(|w| &w.has_new_connection, 0);
    let (now, since) = (kernel::milliseconds() | 1, slot.read(|w| &w.stalled_since));
    if since == 0 {
        slot.write(|w| &w.stalled_since, now);
    } else if is_overdue(since, now) {
        slot.write(|w| &w.stalled_since, now);
        slot.write(|w| &w.reports_next_data, 1);
        report(slot, HealthEventKind::Stalled);
    }
}

/// Records that a TCP backend has sent data. `status` is called only for the reply to a
/// connection's first request.
#[inline(always)]
pub fn on_data_from(tag: u32, status: impl FnOnce() -> Status) {
    let Some(slot) = slot_watching(tag) else { return };
    if slot.read(|w| &w.reports_next_data) != 0 {
        slot.write(|w| &w.reports_next_data, 0);
        report(slot, HealthEventKind::Served);
    }
    if slot.read(|w| &w.stalled_since) != 0 {
        slot.write(|w| &w.stalled_since, 0);
        track_status(slot, status());
    }
}

#[inline(always)]
fn track_status(slot: Shared<WatchSlot>, status: Status) {
    let score = match slot.read(|w| &w.shedding_score) {
        score if status == Status::Unavailable => (score + SHEDDING_STEP).min(SHEDDING_LIMIT),
        score => score.saturating_sub(1),
    };
    slot.write(|w| &w.shedding_score, score);
    if status == Status::Other {
        return;
    }
    let now = kernel::milliseconds();
    if now.wrapping_sub(slot.read(|w| &w.last_report)) >= REPLY_TIMEOUT_MS {
        slot.write(|w| &w.last_report, now);
        let is_shedding = score == SHEDDING_LIMIT;
        report(
            slot,
            if is_shedding { HealthEventKind::Shedding } else { HealthEventKind::ServerError },
        );
    }
}

/// The comparison is signed, because another CPU may have stored a time later than `now`.
#[inline(always)]
fn is_overdue(since: u32, now: u32) -> bool {
    now.wrapping_sub(since) as i32 > REPLY_TIMEOUT_MS as i32
}

/// Starts or checks the wait for the backend's reply, and returns the current time.
#[inline(always)]
fn track_request(slot: Shared<WatchSlot>) -> u32 {
    let (now, since) = (kernel::milliseconds() | 1, slot.read(|w| &w.waiting_since));
    if since == 0 {
        slot.write(|w| &w.waiting_since, now);
        if slot.read(|w| &w.reports_next_request) != 0 {
            slot.write(|w| &w.reports_next_request, 0);
            report(slot, HealthEventKind::Requested);
        }
    } else if is_overdue(since, now) {
        slot.write(|w| &w.waiting_since, now);
        slot.write(|w| &w.reports_next_reply, 1);
        slot.write(|w| &w.is_silent, 1);
        report(slot, HealthEventKind::Silent);
    }
    now
}

#[inline(always)]
pub fn on_reply_from(backend: &Address) {
    on_reply(tag_of(backend));
}

#[inline(always)]
pub fn on_reply(tag: u32) {
    if let Some(slot) = slot_watching(tag) {
        track_reply(slot);
    }
}

#[inline(always)]
fn track_reply(slot: Shared<WatchSlot>) {
    let reports_next_reply = slot.read(|w| &w.reports_next_reply);
    let connecting = slot.read(|w| &w.connecting);
    if slot.read(|w| &w.waiting_since) | u32::from(reports_next_reply | connecting) == 0 {
        return;
    }
    // The handshakes of the kubelet's probes and of the agent's own do not count, as no request
    // follows.
    if connecting != 0 {
        slot.write(|w| &w.has_new_connection, 1);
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

/// Reports a refusal after an ICMP error. Such an error can be about any packet, a probe included,
/// so it counts only while a client waits for the backend.
#[inline(always)]
pub fn on_icmp_error(tag: u32) {
    if let Some(slot) = slot_watching(tag).filter(|slot| slot.read(|w| &w.waiting_since) != 0) {
        report_failure(slot, HealthEventKind::Refused);
    }
}

#[inline(never)]
pub fn on_failure(backend: &Address, kind: HealthEventKind) {
    let tag = tag_of(backend);
    if let Some(slot) = slot(tag) {
        if slot.read(|w| &w.tag) != tag {
            if slot.read(|w| &w.is_held) != 0 {
                return;
            }
            assign(slot, backend, tag);
        }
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
