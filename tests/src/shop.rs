//! A pool whose nodes each have one pod, with a client outside that dials the pool's address.

use std::{fs, net::SocketAddr};

use serde_json::{Value, json};

use crate::{Host, Node, Pool, Service, Site, eventually, eventually_eq, node, output};

pub struct Shop {
    /// Pod `pod-N` is on node `nN`, counting from zero.
    pub pods: Vec<Host>,
    pub nodes: Vec<Node>,
    pub client: Node,
    labels: Vec<(&'static str, &'static str)>,
    pub site: Site,
}

impl Shop {
    pub const IPS: [&str; 2] = ["10.0.0.240", "fd00::f0"];
    pub const LABELS: &[(&str, &str)] = &[("nearside/pool", "shop")];

    /// Starts `count` nodes with these labels, and their agents.
    pub fn on(site: Site, count: usize, labels: &[(&'static str, &'static str)]) -> Self {
        fs::write(site.file("keys"), Pool::KEY).unwrap();
        let client = site.bare_node("outside");
        let mut shop =
            Self { pods: Vec::new(), nodes: Vec::new(), client, labels: labels.into(), site };
        (0..count).for_each(|_| shop.add_node());
        (0..count).for_each(|node| shop.start_agent(node));
        shop
    }

    /// The pool's address in each family, at a port.
    pub fn frontends(port: u16) -> [SocketAddr; 2] {
        Self::IPS.map(|ip| SocketAddr::new(ip.parse().unwrap(), port))
    }

    /// Returns a Service with no ports yet, at both of the pool's addresses.
    pub fn service(name: &str, number: u8) -> Service {
        Service::new(name, &format!("10.96.0.{number},fd00:96::{number}"))
            .balanced(json!(Self::IPS.map(|ip| json!({ "ip": ip }))))
    }

    /// Adds a node and its pod, with no agent yet.
    pub fn add_node(&mut self) {
        let number = self.nodes.len();
        self.nodes.push(self.site.bare_node(&format!("n{number}")));
        self.pods.push(self.nodes[number].pod(&format!("pod-{number}")));
        self.site.apply(self.node_object(number));
    }

    pub fn node_object(&self, number: usize) -> Value {
        let mut object = node(&self.nodes[number].name, &self.labels);
        object["status"]["addresses"] =
            json!([{ "type": "InternalIP", "address": self.nodes[number].ipv4 }]);
        object
    }

    /// Kills the node's agent if it has one, starts another, and waits until that one serves.
    #[track_caller]
    pub fn start_agent(&mut self, node: usize) {
        let keys = format!("--peer-key-file={}", self.site.file("keys").display());
        self.nodes[node].start_agent(&[&keys, "--announce-ranges=10.0.0.240/28,fd00::f0/124"]);
    }

    /// Applies a Service whose endpoints are the pods with these numbers.
    pub fn publish(&self, service: &Service, ready: &[usize], terminating: &[usize]) {
        let pods = Vec::from_iter(ready.iter().chain(terminating).map(|&pod| &self.pods[pod]));
        for slice in [service.slice(&pods), service.slice6(&pods)] {
            let mut slice = Value::from(slice);
            for endpoint in &mut slice["endpoints"].as_array_mut().unwrap()[ready.len()..] {
                endpoint["conditions"] =
                    json!({ "ready": false, "serving": true, "terminating": true });
            }
            self.site.apply(slice);
        }
        self.site.apply(service);
    }

    /// Returns each frontend of a Service as one agent spreads it, with each node's share.
    pub fn shares(&self, asked: usize, service: &str) -> Vec<Vec<(String, f64)>> {
        let printed = self.nodes[asked].nearside("explain").args([service, "-o", "json"]).output();
        let explained: Value = serde_json::from_slice(&printed.unwrap().stdout).unwrap_or_default();
        let list = |value: &Value| value.as_array().cloned().unwrap_or_default();
        let share =
            |node: Value| (node["node"].as_str().unwrap().into(), node["share"].as_f64().unwrap());
        let frontends = list(&explained["services"][0]["spread"]).into_iter();
        frontends
            .map(|frontend| list(&frontend["nodes"]).into_iter().map(share).collect())
            .collect()
    }

    /// Waits until the agents on `asked` spread every frontend of a Service over exactly `nodes`,
    /// and agree on who holds each address.
    #[track_caller]
    pub fn wait_for_spread(&self, asked: &[usize], service: &str, nodes: &[usize]) {
        let wanted = Vec::from_iter(nodes.iter().map(|&node| self.nodes[node].name.clone()));
        for &asked in asked {
            eventually(&format!("n{asked} spread {service} over {wanted:?}"), || {
                let shares = self.shares(asked, service);
                let is_right = |frontend: &Vec<(String, f64)>| {
                    frontend.len() == wanted.len()
                        && frontend.iter().all(|(node, _)| wanted.contains(node))
                };
                (shares.len() >= 2 && shares.iter().all(is_right)).then_some(()).ok_or(shares)
            });
        }
        for ip in Self::IPS {
            let holder = || self.holder(asked[0], ip);
            asked
                .iter()
                .for_each(|&other| eventually_eq(|| self.holder(other, ip) == holder(), true));
        }
    }

    /// Waits until an agent knows the holder of an address, and returns the holder's number.
    #[track_caller]
    pub fn holder(&self, asked: usize, ip: &str) -> usize {
        eventually(&format!("a holder of {ip}"), || {
            let printed = self.nodes[asked].nearside("status").args(["-o", "json"]).output();
            let status: Value =
                serde_json::from_slice(&printed.unwrap().stdout).unwrap_or_default();
            let addresses = status["agent"]["peers"]["addresses"].as_array();
            let held = addresses.and_then(|all| all.iter().find(|held| held["address"] == ip));
            let is_holder = |node: &Node| held.is_some_and(|held| held["node"] == node.name);
            self.nodes.iter().position(is_holder).ok_or(addresses.cloned())
        })
    }

    /// Makes the client send its frames for the pool's addresses to this node, whoever holds them.
    pub fn enter_by(&self, node: usize) {
        let link = output(self.nodes[node].command("ip").args(["-j", "link", "show", "eth0"]));
        let mac = serde_json::from_str::<Value>(&link).unwrap()[0]["address"].take();
        for ip in Self::IPS {
            self.client
                .ip(&format!("neighbour replace {ip} lladdr {} dev eth0", mac.as_str().unwrap()));
        }
    }

    /// Cuts the node off and kills its agent. The node falls silent at once, while its neighbours'
    /// links stay up.
    pub fn cut_power(&mut self, node: usize) {
        let port = self.nodes[node].ipv4.octets()[3] - 10;
        self.site.switch.ip(&format!("link set node{port} nomaster"));
        drop(self.nodes[node].take_agent());
    }
}
