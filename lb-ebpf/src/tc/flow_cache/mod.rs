//! The flow cache, which lets the packets of busy flows skip the kernel's network stack.
//!
//! `meter` reports a busy flow to the agent, which adds it to the `flow_cache` map. `learn` watches
//! one of the flow's packets cross the stack, and records its next hop. For the next second,
//! `lookup` hands similar packets to `rewrite`, which applies the NAT and redirects them.

pub mod learn;
mod lookup;
pub mod meter;
mod rewrite;

pub use lookup::look_up;

/// What the flow cache has done with a packet.
#[derive(Clone, Copy, PartialEq)]
pub enum Lookup {
    /// The packet's flow is not in the cache.
    Unknown,
    /// The flow is in the cache, but this packet must go through the stack.
    TakesTheStack,
    Dropped,
    Redirected,
}
