//! The types of passive health, by which the programs notice failing backends in real traffic.

use crate::{Address, map_type};

map_type! {
    /// The value of `watch_slots`, which tracks one backend at a time. Its times are in
    /// milliseconds.
    pub struct WatchSlot, 40 bytes {
        pub backend: Address,
        /// This combines the backend's filter bit and protocol, so that a packet can be matched to
        /// the slot with one comparison.
        pub tag: u32,
        /// The time of the backend's oldest unanswered request, or zero if there is none.
        pub waiting_since: u32,
        pub last_report: u32,
        /// This is nonzero if the backend is new or has failed, so that its next reply is reported
        /// to the agent.
        pub reports_next_reply: u32,
        /// This is nonzero if a TCP connection to the backend has been started since its last
        /// reply.
        pub is_connecting: u16,
        /// This is nonzero once a timeout has been reported. Another backend may then take over the
        /// slot.
        pub is_silent: u16,
    }
}

map_type! {
    /// A record in the ring `health_events`.
    pub struct HealthEvent, 24 bytes {
        pub backend: Address,
        /// This holds a [`HealthEventKind`].
        pub kind: u32,
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
#[repr(u32)]
pub enum HealthEventKind {
    /// The backend has replied for the first time, or for the first time since a failure.
    Answered,
    Refused,
    Silent,
}

impl HealthEvent {
    pub fn kind(&self) -> Option<HealthEventKind> {
        let kinds = [HealthEventKind::Answered, HealthEventKind::Refused, HealthEventKind::Silent];
        kinds.into_iter().find(|&kind| kind as u32 == self.kind)
    }
}
