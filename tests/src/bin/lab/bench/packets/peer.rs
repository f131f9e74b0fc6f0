//! The peer of the node that holds a pool's address. The peer has the only endpoint behind that
//! address, and shares the client's end of the holder's wire.

use std::{
    fs,
    net::{Ipv4Addr, SocketAddrV4},
};

use nearside_lab::{Node, Pool, Service, eventually, output};
use serde_json::json;

use super::super::{
    contender::Contender,
    traffic::{Backend, PORT},
};

pub struct Peer {
    pub backend: Backend,
    /// The flags with which both agents run.
    pub flags: [String; 2],
    node: Node,
}

impl Peer {
    pub fn start(holder: &Contender, device: &str, ip: Ipv4Addr, frontend: SocketAddrV4) -> Self {
        let (cluster, site) = (holder.cluster, &holder.cluster.site);
        let mut node = cluster.new_node("peer");
        let namespace = node.network_path();
        cluster
            .outside
            .ip(&format!("link add link {device} name shared netns {namespace} type macvlan"));
        node.ip(&format!("link set shared up\naddress add {ip}/24 dev shared"));
        for member in [&node, &holder.node] {
            let mut object = nearside_lab::node(&member.name, &[("nearside/pool", "held")]);
            object["status"]["addresses"] =
                json!([{ "type": "InternalIP", "address": member.ipv4 }]);
            site.apply(object);
        }
        let pod = node.pod("held");
        let service = Service::new("held", "10.96.0.81").udp(frontend.port(), PORT);
        site.apply(service.slice(&[&pod]));
        site.apply(&service.with("externalIPs", json!([frontend.ip()])));
        fs::write(site.file("keys"), Pool::KEY).unwrap();
        let flags = [
            format!("--peer-key-file={}", site.file("keys").display()),
            format!("--announce-ranges={}/32", frontend.ip()),
        ];
        node.start_agent(&flags.each_ref().map(String::as_str));
        let own = (pod.ipv4, PORT).into();
        Self { backend: Backend::on(pod, [own]), flags, node }
    }

    pub fn wait_until_used_by(&self, holder: &Node) {
        eventually("the holder spread to its peer", || {
            let explained = output(holder.nearside("explain").arg("held"));
            explained
                .contains(&format!("over {} 100%", self.node.name))
                .then_some(())
                .ok_or(explained)
        });
    }
}

impl Drop for Peer {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            self.node.wipe_datapath();
        }
    }
}
