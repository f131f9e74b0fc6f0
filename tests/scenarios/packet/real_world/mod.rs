//! Conditions of real networks, and behaviour that kube-proxy's users rely on.

/// Generates a `cold` and a `warm` test for each scenario that takes a [`Cache`].
macro_rules! cold_and_warm {
    ($($scenario:ident),+ $(,)?) => {$(
        mod $scenario {
            use crate::packet::real_world::Cache;

            #[test]
            fn cold() {
                super::$scenario(Cache::Cold);
            }

            #[test]
            fn warm() {
                super::$scenario(Cache::Warm);
            }
        }
    )+};
}

mod capacity;
mod firewall;
mod flow;
mod forwarding;
mod fragments;
mod local_addresses;
mod multi_homed;
mod replies;
mod resets;
mod routes;
mod slow_clients;
mod terminating;

use std::{collections::BTreeSet, net::SocketAddr, time::Duration};

use flow::{Cache, Flow};
use nearside_lab::{Host, Service, eventually};

use super::{Edge, NODE_PORT};
use crate::TARGET_PORT;

/// How long each attempt waits when a scenario polls for an answer.
const POLL_TIMEOUT: Duration = Duration::from_millis(300);

/// One of the addresses of a Service that has a single backend.
#[derive(Clone, Copy)]
struct Target<'a> {
    frontend: SocketAddr,
    backend: &'a Host,
}

impl Edge {
    /// Gives a Service these backends in both families.
    fn apply_with_backends(&self, service: &Service, backends: &[&Host]) {
        self.site.apply(service);
        self.site.apply(service.slice(backends));
        self.site.apply(service.slice6(backends));
    }

    /// Adds another NodePort Service, and waits until N1 serves it. Returns its NodePorts on N1.
    #[track_caller]
    fn publish(&self, number: u16, backends: &[&Host]) -> [SocketAddr; 2] {
        self.apply_with_backends(&numbered_service(number), backends);
        let frontends = self.n1.addresses().map(|ip| (ip, NODE_PORT + number).into());
        frontends.into_iter().for_each(|frontend| is_served(&self.outside, frontend, backends));
        frontends
    }

    /// Publishes a Service for each of `backends`, numbered from 1.
    #[track_caller]
    fn publish_each<'a>(&self, backends: &[&'a Host]) -> Vec<Target<'a>> {
        let targets = (1..).zip(backends).flat_map(|(number, &backend)| {
            self.publish(number, &[backend]).map(|frontend| Target { frontend, backend })
        });
        targets.collect()
    }

    /// Counts the outside client's retransmitted TCP segments, which reveal stalls without any
    /// timing.
    fn outside_retransmissions(&self) -> u64 {
        self.outside.statistic("Tcp", "RetransSegs")
    }
}

fn numbered_service(number: u16) -> Service {
    Service::new(&format!("s{number}"), &format!("10.96.1.{number},fd00:96::10{number}"))
        .tcp(80, TARGET_PORT)
        .udp(80, TARGET_PORT)
        .node_port(NODE_PORT + number)
}

/// Waits until new flows, of TCP and of UDP, are answered by all of `backends` and no one else.
#[track_caller]
fn is_served(client: &Host, frontend: SocketAddr, backends: &[&Host]) {
    let names: Vec<_> = backends.iter().map(|backend| backend.name.as_str()).collect();
    client.reaches(frontend, &names);
    eventually(&format!("{}'s datagrams reach {names:?} at {frontend}", client.name), || {
        let ask =
            |_| client.transient_udp(frontend, POLL_TIMEOUT).ask_at(frontend).map(|got| got.0);
        match (0..24).map(ask).collect::<Result<BTreeSet<_>, _>>() {
            Ok(seen) if seen == names.iter().map(|name| name.to_string()).collect() => Ok(()),
            other => Err(other),
        }
    });
}

/// Takes an IPv4 and an IPv6 value, in that order, and returns the one for the family of `like`.
fn same_family<T: Copy>(pair: [T; 2], like: SocketAddr) -> T {
    pair[usize::from(like.is_ipv6())]
}
