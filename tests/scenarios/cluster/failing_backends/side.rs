//! One balancer's pool. Each node has a client pod, and a pod with an address for every cell.

use std::{fs, net::Ipv4Addr};

use nearside_lab::{Host, Node, Pool, Process, Runtime, Site, node};
use serde_json::json;

use super::cell::{Cell, Fault, LOSS_PERCENT, NODES};

pub struct Side {
    pub number: u8,
    pub members: [Member; NODES],
}

pub struct Member {
    pub client: Host,
    pub pod: Host,
    _kube_proxy: Option<Process>,
    _runtime: Option<Runtime>,
    pub node: Node,
}

impl Side {
    pub fn with_kube_proxy(site: &Site, cells: &[Cell]) -> Self {
        let members = std::array::from_fn(|index| {
            let member = Member::new(site, &format!("theirs-{index}"), cells);
            Member { _kube_proxy: Some(member.node.start_kube_proxy(site)), ..member }
        });
        Self { number: 0, members }
    }

    /// The agents are peers and have a container runtime, as in a default install.
    pub fn with_nearside(site: &Site, cells: &[Cell]) -> Self {
        let key = site.file("peer-key");
        fs::write(&key, Pool::KEY).unwrap();
        let members = std::array::from_fn(|index| {
            let name = format!("ours-{index}");
            let mut member = Member::new(site, &name, cells);
            let mut object = node(&name, &[("nearside/pool", "shop")]);
            object["status"]["addresses"] =
                json!([{ "type": "InternalIP", "address": member.node.ipv4 }]);
            site.apply(object);
            let runtime = Runtime::start(site.file(&format!("{name}.sock")));
            let ips = cells.iter().map(|cell| member.backend_ip(cell));
            runtime.set_pods(ips.map(|ip| (ip.to_string(), ip.into())));
            let [key, socket] = [&key, runtime.socket()].map(|path| path.to_str().unwrap());
            member.node.start_agent(&["--peer-key-file", key, "--runtime-socket", socket]);
            Member { _runtime: Some(runtime), ..member }
        });
        Self { number: 1, members }
    }
}

impl Member {
    fn new(site: &Site, name: &str, cells: &[Cell]) -> Self {
        let node = site.bare_node(name);
        let [client, pod] = ["client", "backends"].map(|role| node.pod(&format!("{name}-{role}")));
        let member = Self { client, pod, _kube_proxy: None, _runtime: None, node };
        let lines = |line: &dyn Fn(Ipv4Addr) -> String| -> String {
            cells.iter().map(|cell| line(member.backend_ip(cell)) + "\n").collect()
        };
        // Routes by way of the pod need one entry in the machine's neighbour table, which is small.
        let (pod, node) = (member.pod.ipv4, member.node.ipv4);
        member.pod.ip(&lines(&|ip| format!("address add {ip}/32 dev eth0")));
        member.node.ip(&lines(&|ip| format!("route add {ip} via {pod} src {node}")));
        member.pod.nft(&format!(
            "add table ip faults
            add set ip faults lossy {{ type ipv4_addr; }}
            add chain ip faults in {{ type filter hook input priority 0; }}
            add rule ip faults in ip daddr @lossy numgen random mod 100 < {LOSS_PERCENT} drop"
        ));
        member
    }

    pub fn backend_ip(&self, cell: &Cell) -> Ipv4Addr {
        let [a, b, c, _] = self.pod.ipv4.octets();
        Ipv4Addr::new(a, b, c, 100 + cell.number)
    }

    /// Starts to drop packets for those of `cells` whose backend on this node is lossy.
    pub fn start_losses(&self, node: usize, cells: &[Cell]) {
        for cell in cells.iter().filter(|cell| cell.fault_on(node) == Fault::Lossy) {
            self.pod.nft(&format!("add element ip faults lossy {{ {} }}", self.backend_ip(cell)));
        }
    }
}
