//! The counters that the programs keep, and the events that they send to `nearside trace`.

use crate::{Address, map_type};

macro_rules! counters {
    ($($(#[$meta:meta])* $counter:ident: $field:ident,)+) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
        #[repr(u8)]
        pub enum Counter {
            $($(#[$meta])* $counter,)+
        }

        map_type! {
            /// The only value of the per-CPU map `counters`. The programs increment only some of
            /// the fields, and the agent reads the other counts from nftables and conntrack.
            pub struct Counters, 104 bytes {
                $(pub $field: u64,)+
            }
        }

        impl Counter {
            pub const ALL: &[Self] = &[$(Self::$counter,)+];

            /// Returns the counter's name, which gives the action and then the cause, as in
            /// `refused_no_backend`.
            pub const fn name(self) -> &'static str {
                match self {
                    $(Self::$counter => stringify!($field),)+
                }
            }
        }

        impl Counters {
            #[inline(always)]
            pub fn of(&mut self, counter: Counter) -> &mut u64 {
                match counter {
                    $(Counter::$counter => &mut self.$field,)+
                }
            }
        }
    };
}

counters! {
    FlowOpened: flows_opened,
    /// Conntrack was full, and dropped a flow to make room for a newer one.
    FlowEvicted: flows_evicted,
    NoBackend: refused_no_backend,
    RefusedNoLocalBackend: refused_no_local_backend,
    NoMemory: refused_no_memory,
    TableFull: dropped_table_full,
    NoPort: dropped_no_port,
    SourceRange: dropped_source_range,
    DroppedNoLocalBackend: dropped_no_local_backend,
    RewriteFailed: dropped_rewrite_failed,
    Contended: dropped_contended,
    Truncated: passed_truncated,
    Malformed: passed_malformed,
}

map_type! {
    /// A record in the ring `trace_events`, which says what a hook has done for a socket.
    pub struct TraceEvent, 72 bytes {
        /// The cookie of the socket's network namespace. It still identifies the pod after the
        /// process has exited.
        pub namespace: u64,
        pub frontend: Address,
        pub backend: Address,
        /// This is the id of the calling process, and `command` is its name.
        pub process: u32,
        pub command: [u8; 16],
        /// This holds a [`Counter`] for a failure, or a [`PickMethod`] for a success.
        pub outcome: u32,
    }
}

/// How a backend was chosen. The numbers start above those of [`Counter`], because both enums are
/// stored in [`TraceEvent::outcome`].
#[derive(Clone, Copy, Debug, PartialEq)]
#[repr(u32)]
pub enum PickMethod {
    AtRandom = 256,
    ByAffinity,
}

map_type! {
    /// The only value of the map `tracing`, by which the agent turns trace events on.
    pub struct Tracing, 8 bytes {
        pub is_on: u32,
        /// The number of trace events that were dropped because the ring was full.
        pub lost: u32,
    }
}
