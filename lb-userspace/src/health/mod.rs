//! `/healthz`, `/livez` and each `healthCheckNodePort`, to kube-proxy's contract.

mod server;

use std::{
    collections::BTreeMap,
    net::{Ipv6Addr, SocketAddr},
    time::Duration,
};

use http::{Response, StatusCode};
use jiff::Timestamp;
use serde_json::{Value, json};
use server::Server;
use tokio::{sync::watch, time::Instant};

use crate::cluster::{Name, Service};

/// How long a change may wait unapplied before the agent counts as stuck.
const PATIENCE: Duration = Duration::from_secs(60);

#[derive(Default)]
struct Status {
    /// `None` until the first sync.
    last_updated: Option<Timestamp>,
    behind_since: Option<Instant>,
    node_is_leaving: bool,
    /// By port, the Service and its ready endpoints on this node.
    checks: BTreeMap<u16, (Name, usize)>,
}

pub struct Health {
    status: watch::Sender<Status>,
    _server: Option<Server>,
    check_servers: BTreeMap<u16, Server>,
}

impl Health {
    pub fn start(address: Option<SocketAddr>) -> Self {
        let (status, current) = watch::channel(Status::default());
        let _server =
            address.map(|address| Server::start(address, move |path| current.borrow().probe(path)));
        Self { status, _server, check_servers: BTreeMap::new() }
    }

    /// Called after each pass over the maps.
    pub fn update<'a>(
        &mut self,
        is_behind: bool,
        node_is_leaving: bool,
        checks: impl Iterator<Item = (u16, &'a Service, usize)>,
    ) {
        let checks: BTreeMap<_, _> =
            checks.map(|(port, service, count)| (port, (service.name.clone(), count))).collect();
        self.check_servers.retain(|port, _| checks.contains_key(port));
        for &port in checks.keys() {
            self.check_servers.entry(port).or_insert_with(|| {
                let current = self.status.subscribe();
                Server::start((Ipv6Addr::UNSPECIFIED, port).into(), move |_| {
                    current.borrow().check(port)
                })
            });
        }
        self.status.send_modify(|status| {
            let behind_since = is_behind.then(|| status.behind_since.unwrap_or_else(Instant::now));
            *status = Status {
                last_updated: Some(Timestamp::now()),
                behind_since,
                node_is_leaving,
                checks,
            };
        });
    }
}

impl Status {
    fn is_live(&self) -> bool {
        self.behind_since.is_none_or(|since| since.elapsed() < PATIENCE)
    }

    fn probe(&self, path: &str) -> Response<String> {
        let mut body = json!({
            "lastUpdated": self.last_updated.unwrap_or(Timestamp::UNIX_EPOCH),
            "currentTime": Timestamp::now(),
            "healthy": self.is_live(),
        });
        match path {
            "/livez" => respond(self.is_live(), &body),
            "/healthz" => {
                let is_healthy = self.is_live() && self.last_updated.is_some();
                (body["healthy"], body["nodeEligible"]) =
                    (is_healthy.into(), (!self.node_is_leaving).into());
                respond(is_healthy && !self.node_is_leaving, &body)
            }
            _ => not_found(),
        }
    }

    fn check(&self, port: u16) -> Response<String> {
        let Some((service, count)) = self.checks.get(&port) else { return not_found() };
        let (namespace, name) = service.parts();
        let body = json!({
            "service": { "namespace": namespace, "name": name },
            "localEndpoints": count,
            "serviceProxyHealthy": self.is_live(),
        });
        let mut response = respond(*count > 0 && self.is_live(), &body);
        response.headers_mut().insert("x-load-balancing-endpoint-weight", (*count).into());
        response
    }
}

fn respond(is_well: bool, body: &Value) -> Response<String> {
    let mut response = Response::new(format!("{body}\n"));
    *response.status_mut() = if is_well { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE };
    response
        .headers_mut()
        .insert("content-type", http::HeaderValue::from_static("application/json"));
    response
}

fn not_found() -> Response<String> {
    let mut response = Response::new(String::new());
    *response.status_mut() = StatusCode::NOT_FOUND;
    response
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn the_agent_is_stuck_once_a_change_has_waited_a_minute() {
        let mut health = Health::start(None);
        let codes = |health: &Health| {
            ["/livez", "/healthz"].map(|path| health.status.borrow().probe(path).status().as_u16())
        };
        assert_eq!(codes(&health), [200, 503]);
        for (is_behind, seconds, expected) in
            [(false, 600, 200), (true, 59, 200), (true, 1, 503), (false, 0, 200)]
        {
            health.update(is_behind, false, std::iter::empty());
            tokio::time::advance(Duration::from_secs(seconds)).await;
            assert_eq!(codes(&health), [expected; 2]);
        }
    }
}
