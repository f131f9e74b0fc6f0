//! Typed access to the BPF maps.
//!
//! `access` has the traits that everything else is written against, so that tests can put maps in
//! memory in place of the kernel's. `service` bundles the maps that the reconciler writes, and is
//! built from `frontends` and `source_ranges`. `connections` and `cached_flows` serve the
//! background threads, `spreads` is for a pool's address, and `ring` reads the programs' events.
//! `agent_only` creates the maps that no program uses, with types from `btf`, and `pinned_store`
//! and `unsaved` wrap them.

mod access;
mod agent_only;
mod btf;
mod cached_flows;
mod connections;
mod frontends;
mod pinned_store;
pub mod ring;
mod service;
mod source_ranges;
mod spreads;
mod unsaved;

#[cfg(test)]
pub use access::{ArrayMap, Scan};
pub use access::{Map, ScanMap, WriteMap, array, copy_affinity, hash_map, into_io};
pub use agent_only::AgentMaps;
pub use cached_flows::CachedFlows;
pub use connections::Connections;
pub use pinned_store::PinnedStore;
#[cfg(test)]
pub use service::Stores;
pub use service::{ServiceMaps, SetMaps};
pub use source_ranges::SourceRange;
pub use spreads::SpreadMaps;
pub use unsaved::{FrontendBitmap, Unsaved};
