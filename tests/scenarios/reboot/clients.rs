//! Clients on both paths, and the steady load that they make.

use std::{net::SocketAddr, thread, time::Duration};

use nearside_lab::{Host, Node, Progress, Site, repeat_during};
use socket2::{Domain, Type};

use super::services::{SERVICES, frontends};

/// The load does not wait for answers, because the pods' traps count the misdirected requests.
const CONNECT_TIMEOUT: Duration = Duration::from_millis(20);
/// This pause leaves an emulated machine some time for its other work.
const REQUEST_INTERVAL: Duration = Duration::from_millis(20);

pub struct Clients {
    /// The clients are a pod on each path and the node itself.
    hosts: [Host; 3],
}

impl Clients {
    pub fn on(site: &Site, node: &Node) -> Self {
        let pod = node.pod("client");
        let hosts = [site.unhooked(&pod), pod, node.host_network_pod("node-client")];
        Self { hosts }
    }

    /// Waits until `pods` answer for the Service, to every client and in both families.
    #[track_caller]
    pub fn reach(&self, service: &str, pods: &[&str]) {
        for client in &self.hosts {
            for frontend in frontends(service) {
                client.reaches(frontend, pods);
                if let [pod] = pods {
                    client.udp(frontend).wait_for_answer(Some(pod), |udp| udp.ask_at(frontend));
                }
            }
        }
    }

    #[track_caller]
    pub fn are_refused(&self, service: &str) {
        for client in &self.hosts {
            for frontend in frontends(service) {
                client.is_refused(frontend);
            }
        }
    }

    /// Sends TCP and UDP to every Service for as long as `work` runs.
    pub fn under_load(&self, work: impl FnOnce(&Progress)) {
        let try_every_service = || {
            for frontend in SERVICES.iter().flat_map(|(name, _)| frontends(name)) {
                self.hosts.iter().for_each(|client| send(client, frontend));
                thread::sleep(REQUEST_INTERVAL);
            }
        };
        repeat_during(Duration::ZERO, [try_every_service], work);
    }
}

/// Opens one connection and sends one datagram, ignoring the results.
fn send(client: &Host, address: SocketAddr) {
    let _ = client.connect_within(address, CONNECT_TIMEOUT);
    let _ = client.socket(Domain::for_address(address), Type::DGRAM).send_to(b"?", &address.into());
}
