//! What the programs count, and what they tell `nearside trace`.

use crate::{Address, map_type};

macro_rules! counters {
    ($($(#[$meta:meta])* $counter:ident: $field:ident,)+) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
        #[repr(u8)]
        pub enum Counter {
            $($(#[$meta])* $counter,)+
        }

        map_type! {
            /// The one value of `counters`, for each CPU. nftables and conntrack count the rest of
            /// these events.
            pub struct Counters, 104 bytes {
                $(pub $field: u64,)+
            }
        }

        impl Counter {
            pub const ALL: &[Self] = &[$(Self::$counter,)+];

            /// What was done, an underscore, and why.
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
    /// Given up for a newer one, because conntrack is full.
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
    /// A record of the ring `decisions`: what a hook has done for a socket.
    pub struct TraceEvent, 64 bytes {
        pub frontend: Address,
        pub backend: Address,
        /// The calling process, and its name.
        pub process: u32,
        pub command: [u8; 16],
        /// An [`Counter`] or a [`PickMethod`].
        pub outcome: u32,
    }
}

/// How a backend was chosen. The numbers leave room for those of [`Counter`].
#[derive(Clone, Copy, Debug, PartialEq)]
#[repr(u32)]
pub enum PickMethod {
    AtRandom = 256,
    ByAffinity,
}

map_type! {
    /// The one value of `tracing`.
    pub struct Tracing, 8 bytes {
        pub is_on: u32,
        /// Decisions that the ring had no room for.
        pub lost: u32,
    }
}
