//! The nearside agent and its command line.
//!
//! A change in the cluster passes through five stages, in this order:
//!
//! 1. `source` reads it from the API server, from manifests or from the container runtime.
//! 2. `cluster` stores it, and marks the frontends that it can affect as dirty.
//! 3. `plan` selects the backends of each dirty frontend. A new balancing rule goes here.
//! 4. `reconcile` compares that selection with the kernel's, writes the difference and retries.
//! 5. `datapath` is the kernel's side: programs, maps, nftables, conntrack and devices.
//!
//! `health` and `peers` add observations to `cluster`, `snapshot` keeps it on disk, and `admin`
//! answers operators. `agent` is the event loop that drives them all, and only `cli` imports it.
//! `controller` is a process of its own, which writes the status of LoadBalancer Services.
//! `network` describes the node's devices and addresses, `spread` spreads the connections to a
//! pool's address over the pool's nodes, and `util` has small shared functions.
//!
//! The supported interface is the command line. These modules are private so that they can change.

mod admin;
mod agent;
mod cli;
mod cluster;
mod controller;
mod datapath;
#[cfg(feature = "fuzzing")]
pub mod fuzz;
mod health;
mod network;
mod peers;
mod plan;
mod reconcile;
mod snapshot;
mod source;
mod spread;
mod util;

#[cfg(not(fuzzing))]
pub use cli::main;
