//! What operators and their tools ask the agent: the control socket, metrics, health and history.

pub mod control;
pub mod healthz;
pub mod history;
mod http_server;
pub mod metrics;
