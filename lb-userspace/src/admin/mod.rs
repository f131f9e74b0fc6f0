//! The interfaces through which operators and their tools inspect the agent.
//!
//! `control` is the Unix socket that the commands use. `healthz` and `metrics` answer over HTTP,
//! both through `http_server`. `history` records the incidents that `nearside status` shows.

pub mod control;
pub mod healthz;
pub mod history;
mod http_server;
pub mod metrics;
