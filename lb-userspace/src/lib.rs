//! The nearside agent. Data flows one way, and no stage imports `agent`, which wires them:
//!
//! `source` → `cluster` → `plan` → `reconcile` → `datapath`
//!
//! The supported interface is the command line. These modules are private so that they can change.

mod agent;
mod announce;
mod check;
mod cli;
mod cluster;
mod control;
mod datapath;
mod disk;
mod follow;
mod healthz;
mod history;
mod http_server;
mod memory;
mod metrics;
mod network;
mod peers;
mod plan;
mod probe;
mod reconcile;
mod resolver;
mod runtime;
mod snapshot;
mod source;
mod standby;
mod text;

pub use cli::main;
