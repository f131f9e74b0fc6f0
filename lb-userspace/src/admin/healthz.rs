//! `/healthz`, `/livez` and each `healthCheckNodePort`, to kube-proxy's contract, and `/readyz`.

use std::{
    collections::BTreeMap,
    future::ready,
    net::{Ipv6Addr, SocketAddr},
    time::Duration,
};

use http::{Response, StatusCode};
use ipnet::IpNet;
use jiff::Timestamp;
use serde_json::{Value, json};
use tokio::{sync::watch, time::Instant};

use crate::{
    admin::http_server::{self, Server, not_found},
    cluster::{Name, Service},
};

/// kube-proxy needs it back when nearside is disabled.
pub const KUBE_PROXY_PORT: u16 = 10_256;

/// How long a change may wait unapplied before the agent counts as stuck.
const PATIENCE: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, Default)]
pub struct Condition {
    /// A change is waiting because the maps did not take it.
    pub is_behind: bool,
    pub lacks_an_uplink: bool,
    pub node_is_leaving: bool,
}

#[derive(Default)]
struct Status {
    /// `None` until the first sync.
    last_updated: Option<Timestamp>,
    is_disabled: bool,
    condition: Condition,
    behind_since: Option<Instant>,
    /// How old the cluster state was at some moment, which spares trusting the wall clock again.
    data_age: Option<(Instant, Duration)>,
    /// By port, the Service and its ready endpoints on this node.
    checks: BTreeMap<u16, (Name, usize)>,
}

pub struct Healthz {
    status: watch::Sender<Status>,
    _servers: Vec<Server>,
    check_servers: BTreeMap<u16, Server>,
    node_port_ranges: Vec<IpNet>,
}

impl Healthz {
    pub fn start(addresses: &[SocketAddr], node_port_ranges: Vec<IpNet>) -> Self {
        let (status, current) = watch::channel(Status::default());
        let answer = move |path: &str| ready(current.borrow().probe(path));
        let serve = |&address| Server::start(address, Vec::new(), answer.clone());
        let _servers = addresses.iter().map(serve).collect();
        Self { status, _servers, check_servers: BTreeMap::new(), node_port_ranges }
    }

    /// Called after each pass over the maps.
    pub fn set_condition(&self, condition: Condition) {
        self.status.send_modify(|status| {
            let since = status.behind_since.unwrap_or_else(Instant::now);
            status.behind_since = condition.is_behind.then_some(since);
            (status.condition, status.last_updated) = (condition, Some(Timestamp::now()));
        });
    }

    pub fn set_disabled(&self) {
        self.status.send_modify(|status| status.is_disabled = true);
    }

    pub fn is_healthy(&self) -> bool {
        self.status.borrow().is_healthy()
    }

    pub fn data_age(&self) -> Option<Duration> {
        self.status.borrow().data_age()
    }

    pub fn set_heard(&self, moment: std::time::Instant) {
        self.status.send_modify(|status| status.data_age = Some((moment.into(), Duration::ZERO)));
    }

    /// The age stays unknown if the clock has gone back since.
    pub fn set_data_time(&self, time: Timestamp) {
        let age = Duration::try_from(Timestamp::now().duration_since(time)).ok();
        self.status.send_modify(|status| status.data_age = age.map(|age| (Instant::now(), age)));
    }

    pub fn set_checks<'a>(&mut self, checks: impl Iterator<Item = (u16, &'a Service, usize)>) {
        let checks: BTreeMap<_, _> =
            checks.map(|(port, service, count)| (port, (service.name.clone(), count))).collect();
        self.check_servers.retain(|port, _| checks.contains_key(port));
        for &port in checks.keys() {
            self.check_servers.entry(port).or_insert_with(|| {
                let (current, ranges) = (self.status.subscribe(), self.node_port_ranges.clone());
                let answer = move |_: &str| ready(current.borrow().check(port));
                Server::start((Ipv6Addr::UNSPECIFIED, port).into(), ranges, answer)
            });
        }
        self.status.send_modify(|status| status.checks = checks);
    }
}

impl Status {
    fn is_live(&self) -> bool {
        self.behind_since.is_none_or(|since| since.elapsed() < PATIENCE)
    }

    fn is_healthy(&self) -> bool {
        self.is_live() && self.last_updated.is_some() && !self.condition.lacks_an_uplink
    }

    fn data_age(&self) -> Option<Duration> {
        self.data_age.map(|(at, age)| at.elapsed() + age)
    }

    fn probe(&self, path: &str) -> Response<String> {
        let mut body = json!({
            "lastUpdated": self.last_updated.unwrap_or(Timestamp::UNIX_EPOCH),
            "currentTime": Timestamp::now(),
            "healthy": self.is_live(),
            "dataAgeSeconds": self.data_age().map(|age| age.as_secs()),
        });
        match path {
            "/livez" => respond(self.is_live(), &body),
            "/readyz" => respond(self.is_healthy() || self.is_disabled, &body),
            "/healthz" => {
                let is_healthy = self.is_healthy();
                (body["healthy"], body["nodeEligible"]) =
                    (is_healthy.into(), (!self.condition.node_is_leaving).into());
                respond(is_healthy && !self.condition.node_is_leaving, &body)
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
    let status = if is_well { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE };
    http_server::respond(status, "application/json", format!("{body}\n"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn the_agent_is_stuck_once_a_change_has_waited_a_minute() {
        let health = Healthz::start(&[], Vec::new());
        let codes = |health: &Healthz| {
            ["/livez", "/healthz"].map(|path| health.status.borrow().probe(path).status().as_u16())
        };
        assert_eq!(codes(&health), [200, 503]);
        for (is_behind, seconds, expected) in
            [(false, 600, 200), (true, 59, 200), (true, 1, 503), (false, 0, 200)]
        {
            health.set_condition(Condition { is_behind, ..Condition::default() });
            tokio::time::advance(Duration::from_secs(seconds)).await;
            assert_eq!(codes(&health), [expected; 2]);
        }
    }
}
