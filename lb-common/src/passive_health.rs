//! The types of passive health, by which the programs notice failing backends in real traffic.

use crate::{Address, Protocol, map_type, packet::filter_hash};

pub const WATCH_SLOT_COUNT: usize = 2048;

map_type! {
    /// The value of `watch_slots`, which tracks one backend at a time. Its times are in
    /// milliseconds.
    pub struct WatchSlot, 64 bytes {
        pub backend: Address,
        /// A hash of `backend`, so that a packet can be matched to the slot with one comparison.
        pub tag: u32,
        /// The time of the backend's oldest unanswered request, or zero if there is none.
        pub waiting_since: u32,
        pub last_report: u32,
        /// This is nonzero if the backend is new or has failed, so that its next reply is reported
        /// to the agent.
        pub reports_next_reply: u16,
        /// This does the same for the next data that the backend sends over TCP.
        pub reports_next_data: u16,
        /// This is nonzero if a TCP connection to the backend has been started since its last
        /// reply, and says which socket has started the latest one.
        pub connecting: u16,
        /// This is nonzero once a timeout has been reported. Another backend may then take over the
        /// slot.
        pub is_silent: u8,
        /// This is nonzero while the agent suspects the backend. No other backend may then take
        /// over the slot, because the suspect's replies would go unseen, and a slow server could be
        /// ejected.
        pub is_held: u8,
        /// This is nonzero if a TCP handshake has completed, and no client has sent data since.
        pub has_new_connection: u8,
        /// This is nonzero if the agent wants to hear of the next request, to time its answer.
        pub reports_next_request: u8,
        /// This rises with each HTTP status 503, and falls more slowly with each other reply.
        pub shedding_score: u16,
        /// When a client first sent data on a new TCP connection, or zero if the backend has sent
        /// data since.
        pub stalled_since: u32,
        /// The number of SYNs and datagrams that have had no reply. It includes those in flight.
        pub unanswered: u32,
        /// Loss is measured in periods. This is when the current one began.
        pub period_start: u32,
        pub period_requests: u32,
        /// One more than the lowest value that a reply has left in `unanswered` during the period,
        /// or zero if there has been no reply.
        pub period_floor: u32,
    }
}

impl WatchSlot {
    /// Folds an IP address into one word, in network byte order. An IPv4 address stays as it is.
    /// IPv6 pods on different nodes often differ only in their prefix, so that counts too.
    #[inline(always)]
    pub fn fold([a, b, c, d]: [u32; 4]) -> u32 {
        let mix = |sum: u32, word: u32| (sum ^ u32::from_be(word)).wrapping_mul(0x9e37_79b1);
        mix(mix(mix(0, a), b), c ^ 0xffff_u32.to_be()).to_be() ^ d
    }

    /// Returns the short form of a backend's address by which its slot is found and recognised. A
    /// reply can overrule a probe, so the tag is long enough that other traffic does not match it.
    #[inline(always)]
    pub fn tag(folded_ip: u32, port: u16, protocol: u8) -> u32 {
        filter_hash(folded_ip, port) ^ u32::from(protocol ^ Protocol::Tcp as u8) << 16
    }

    #[inline(always)]
    pub fn tag_of(backend: &Address) -> u32 {
        Self::tag(Self::fold(backend.ip_words()), backend.port, backend.protocol)
    }

    /// The part of a tag that is enough to find its slot.
    #[inline(always)]
    pub fn short_tag(tag: u32) -> u16 {
        (tag >> 16) as u16
    }

    #[inline(always)]
    pub fn index(short_tag: u16) -> u32 {
        u32::from(short_tag) % WATCH_SLOT_COUNT as u32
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
    /// Like `Answered`, but for data on a TCP connection rather than for its handshake.
    Served,
    /// The backend accepts TCP connections, but sends nothing in reply to their data.
    Stalled,
    /// The first reply on a TCP connection was an HTTP status from 500 up.
    ServerError,
    /// Many of the first replies on TCP connections have the status 503, as an overloaded server's
    /// do.
    Shedding,
    /// The backend replies to some SYNs or datagrams, but not to others.
    Lossy,
    /// A request is on its way to a backend whose slot had `reports_next_request`.
    Requested,
}

impl HealthEvent {
    pub fn kind(&self) -> Option<HealthEventKind> {
        use HealthEventKind::{
            Answered, Lossy, Refused, Requested, Served, ServerError, Shedding, Silent, Stalled,
        };
        let kinds =
            [Answered, Refused, Silent, Served, Stalled, ServerError, Shedding, Lossy, Requested];
        kinds.into_iter().find(|&kind| kind as u32 == self.kind)
    }
}
