//! A randomly generated Service, which is configured alike for kube-proxy and for nearside.

use std::{
    fmt,
    net::{IpAddr, SocketAddr},
};

use fastrand::Rng;
use nearside_lab::{Host, Service, Site};
use serde_json::{Value, json};

use super::{Client, Side, firewall::Rule};
use crate::TARGET_PORT;

const CLIENTS: [Client; 5] =
    [Client::Pod, Client::UnhookedPod, Client::Host, Client::Outside, Client::Distant];

pub type Probe = (Client, Target);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Target {
    ClusterIp,
    NodePort,
    LoadBalancer,
    ExternalIp,
}

pub struct Case {
    index: usize,
    pub is_ipv6: bool,
    pub is_udp: bool,
    pub has_affinity: bool,
    pub internal_local: bool,
    pub rule: Option<Rule>,
    /// The client and target for which one flow is kept busy, if any.
    pub busy: Option<Probe>,
    has_distant_client: bool,
    targets: Vec<Target>,
    service: Service,
    slices: [Value; 2],
}

impl Case {
    pub fn create(site: &Site, index: usize, sides: &[Side; 2], random: &mut Rng) -> Self {
        let mut case = Self {
            index,
            // The index fixes the family, because the API server forbids changing a slice's address
            // type.
            is_ipv6: index.is_multiple_of(3),
            is_udp: random.u8(..3) == 0,
            has_affinity: random.u8(..8) == 0,
            internal_local: random.u8(..4) == 0,
            rule: None,
            busy: None,
            has_distant_client: false,
            targets: vec![Target::ClusterIp],
            service: Service::new("", ""),
            slices: Default::default(),
        };
        let protocol = if case.is_udp { "UDP" } else { "TCP" };
        let policy = |is_local| if is_local { "Local" } else { "Cluster" };
        let mut service =
            Service::new(&format!("case-{index}"), &case.ip(Target::ClusterIp).to_string())
                .port(protocol, case.port(Target::ClusterIp), TARGET_PORT)
                .with("internalTrafficPolicy", policy(case.internal_local))
                .with("sessionAffinity", if case.has_affinity { "ClientIP" } else { "None" });
        let kind = random.u8(..4);
        if kind > 0 {
            case.targets.push(Target::NodePort);
            service = service.node_port(case.port(Target::NodePort));
        }
        if kind > 1 {
            case.targets.push(Target::LoadBalancer);
            let mode = if random.u8(..6) == 0 { "Proxy" } else { "VIP" };
            service =
                service.balanced(json!([{ "ip": case.ip(Target::LoadBalancer), "ipMode": mode }]));
            if random.bool() {
                let admitted = [Client::Pod, Client::Host, Client::Outside, Client::Distant]
                    .into_iter()
                    .filter(|_| random.bool());
                let ips = admitted.flat_map(|client| {
                    sides.each_ref().map(|side| case.ip_of(side.client(client)))
                });
                let ranges = ips.map(|ip| format!("{ip}/{}", if ip.is_ipv4() { 32 } else { 128 }));
                service = service.with("loadBalancerSourceRanges", Value::from_iter(ranges));
            }
        }
        if random.u8(..3) == 0 {
            case.targets.push(Target::ExternalIp);
            service = service.with("externalIPs", json!([case.ip(Target::ExternalIp)]));
        }
        if case.targets.len() > 1 {
            let is_local = random.bool();
            service = service.with("externalTrafficPolicy", policy(is_local));
            if is_local && kind > 1 {
                // If the API server chose this port, it could take another case's node port.
                service = service.with("healthCheckNodePort", case.port(Target::NodePort) + 1000);
            }
        }
        site.apply(&service);
        Self { service, ..case }
    }

    pub fn delete(&self, site: &Site) {
        site.delete(&self.service);
    }

    /// Leaves each group of hosts out, or puts it in one of two slices with random conditions.
    pub fn change_endpoints(&mut self, site: &Site, groups: &[&[&Host]], random: &mut Rng) {
        self.slices = [0, 1].map(|number| {
            let slice =
                if self.is_ipv6 { self.service.slice6(&[]) } else { self.service.slice(&[]) };
            slice.named(&format!("case-{}-{number}", self.index)).into()
        });
        for group in groups {
            let conditions = match random.u8(..10) {
                0 => json!({}),
                1 | 2 => json!({ "ready": true }),
                3 => json!({ "ready": false, "serving": false }),
                4 => json!({ "ready": false, "serving": true, "terminating": true }),
                5 => json!({ "ready": false, "serving": false, "terminating": true }),
                _ => continue,
            };
            let endpoints = group.iter().map(|host| json!({ "addresses": [self.ip_of(host)], "nodeName": host.node, "conditions": conditions }));
            let endpoints: Vec<_> = endpoints.collect();
            self.slices[random.usize(..2)]["endpoints"].as_array_mut().unwrap().extend(endpoints);
        }
        self.slices.iter().for_each(|slice| site.apply(slice.clone()));
    }

    pub fn change_traffic(&mut self, random: &mut Rng) {
        self.has_distant_client = random.u8(..3) == 0;
        self.rule = Rule::generate(self, random);
        let probes = Vec::from_iter(self.packet_path_probes());
        self.busy = random.choice(probes).filter(|_| random.bool());
    }

    pub fn probes(&self) -> impl Iterator<Item = Probe> {
        let all = self.targets.iter().flat_map(|&target| CLIENTS.map(|client| (client, target)));
        all.filter(|probe| match probe {
            (Client::Outside | Client::Distant, Target::ClusterIp) => false,
            (Client::Distant, _) => self.has_distant_client,
            _ => true,
        })
    }

    pub fn packet_path_probes(&self) -> impl Iterator<Item = Probe> {
        self.probes().filter(|(client, _)| client.uses_the_packet_path())
    }

    pub fn address(&self, target: Target, side: &Side) -> SocketAddr {
        let ip = if target == Target::NodePort { self.ip_of(&side.node) } else { self.ip(target) };
        (ip, self.port(target)).into()
    }

    /// No two cases share a port, so that a firewall rule can tell the cases apart. None has a
    /// port of NFS or SMB, at which the host deliberately gets a single backend.
    pub fn port(&self, target: Target) -> u16 {
        self.index as u16 + if target == Target::NodePort { 30_100 } else { 5100 }
    }

    pub fn ip_of(&self, host: &Host) -> IpAddr {
        host.addresses()[usize::from(self.is_ipv6)]
    }

    fn ip(&self, target: Target) -> IpAddr {
        let host = self.index + if target == Target::ExternalIp { 101 } else { 1 };
        let text = match (target, self.is_ipv6) {
            (Target::ClusterIp, false) => format!("10.96.1.{host}"),
            (Target::ClusterIp, true) => format!("fd00:96::1{host:03}"),
            (_, false) => format!("192.0.2.{host}"),
            (_, true) => format!("2001:db8::{host}"),
        };
        text.parse().unwrap()
    }
}

impl fmt::Display for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (service, [a, b]) = (Value::from(&self.service), &self.slices);
        write!(f, "rule {:?}, ", self.rule)?;
        write!(f, "{} {} {} {}", service["spec"], service["status"], a["endpoints"], b["endpoints"])
    }
}
