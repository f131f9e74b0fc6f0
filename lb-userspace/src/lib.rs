//! The nearside agent. Data flows, and imports point, one way:
//!
//! `source` → `cluster` → `plan` → `reconcile` → `datapath`
//!
//! The supported interface is the command line. These modules are private so that they can change.

mod agent;
mod cli;
mod cluster;
mod datapath;
mod follow;
mod healthz;
mod memory;
mod network;
mod plan;
mod probe;
mod reconcile;
mod resolver;
mod runtime;
mod snapshot;
mod source;

pub use cli::main;
