//! The packet path, beside a node with nothing on it and a node with kube-proxy.

use std::net::SocketAddr;

use nearside_lab::{Host, Service, Site, eventually};

use super::connect::{BACKEND_PORT, Listeners};

const NODE_PORT: u16 = 30_080;
const BYSTANDER_TARGET: f64 = 1.07;

pub fn compare(verdict: &mut impl FnMut(bool) -> &'static str) {
    let site = &Site::with_api_server();
    let node = &site.node("node", "site");
    let [plain, proxied, far, outside] =
        ["plain", "proxied", "far", "outside"].map(|name| site.bare_node(name));
    let _kube_proxy = proxied.start_kube_proxy(site);
    let [from, to, plain_from, plain_to, backend] = [
        (node, "from"),
        (node, "to"),
        (&plain, "plain-from"),
        (&plain, "plain-to"),
        (&far, "far-pod"),
    ]
    .map(|(node, name)| node.pod(name));
    let listeners = Listeners::on(&[&to, &plain_to, &backend]);
    let service = Service::new("far", "10.96.0.80").tcp(80, BACKEND_PORT).node_port(NODE_PORT);
    site.apply(&service);
    site.apply(service.slice(&[&backend]));
    let at = |host: &Host, port| {
        let address = SocketAddr::from((host.ipv4, port));
        move |_: &mut fastrand::Rng| address
    };
    for node in [node, &proxied] {
        eventually("the NodePort", || {
            listeners.try_connect(&outside, (node.ipv4, NODE_PORT).into())
        });
    }

    println!("\nTCP connect between two pods of a node, to no Service");
    let [without, with] = listeners
        .race([(&plain_from, &at(&plain_to, BACKEND_PORT)), (&from, &at(&to, BACKEND_PORT))]);
    without.report("node without nearside", &without);
    let ratio = with.report("node with nearside", &without);
    println!("    target {BYSTANDER_TARGET}× {}", verdict(ratio <= BYSTANDER_TARGET));

    println!("\nTCP connect from outside to a NodePort, with the backend on another node");
    let [theirs, ours] =
        listeners.race([(&outside, &at(&proxied, NODE_PORT)), (&outside, &at(node, NODE_PORT))]);
    theirs.report("kube-proxy, nftables", &theirs);
    let ratio = ours.report("nearside", &theirs);
    println!("    target under 1× {}", verdict(ratio < 1.0));
}
