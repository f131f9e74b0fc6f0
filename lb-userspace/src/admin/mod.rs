//! The interfaces through which operators and their tools inspect the agent.
//!
//! `control` is the Unix socket that the commands use. `healthz` and `metrics` answer over HTTP,
//! both through `http_server`. `history` records the incidents that `nearside status` shows.
//! `overview` is the model of the whole pool.

pub mod control;
pub mod healthz;
pub mod history;
pub mod http_server;
pub mod metrics;
pub mod overview;
