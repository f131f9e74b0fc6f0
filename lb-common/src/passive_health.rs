//! What the kernel notices about backends, as a side effect of real traffic.

use crate::{Address, map_type};

map_type! {
    /// Value of `witnesses`: a slot that watches one backend at a time. Times are milliseconds.
    pub struct WatchSlot, 40 bytes {
        pub backend: Address,
        /// The backend's filter bit and protocol, which is all that most packets are compared with.
        pub tag: u32,
        /// Zero unless a request is unanswered.
        pub waiting_since: u32,
        pub last_report: u32,
        /// Not zero if the agent wants to hear of the next answer.
        pub reports_next_reply: u32,
        /// Not zero if a TCP socket has dialled it since its last answer.
        pub is_connecting: u16,
        /// Not zero once its silence has been reported, after which it need not keep the slot.
        pub is_silent: u16,
    }
}

map_type! {
    /// A record of the ring `signs`.
    pub struct HealthEvent, 24 bytes {
        pub backend: Address,
        /// A [`HealthEventKind`].
        pub kind: u32,
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
#[repr(u32)]
pub enum HealthEventKind {
    /// For the first time, or for the first time since a failure.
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
