//! A kernel tunnel on the host, whose outer packets pass neither a socket hook nor TC ingress.

use nearside_lab::{Host, Service, at, output};

use super::{Edge, busy};
use crate::TARGET_PORT;

const VXLAN_PORT: u16 = 4789;

#[test]
fn a_vxlan_tunnel_on_the_host_can_have_a_cluster_ip_as_its_far_end() {
    let edge = Edge::new();
    for (number, backend) in [(1, &edge.local), (2, &edge.remote)] {
        let cluster_ips = [format!("10.96.1.{number}"), format!("fd00:96::10{number}")];
        let service =
            Service::new(&backend.name, &cluster_ips.join(",")).udp(VXLAN_PORT, VXLAN_PORT);
        edge.site.apply(&service);
        edge.site.apply(service.slice(&[backend]));
        edge.site.apply(service.slice6(&[backend]));

        let inside = [0, 1].map(|family| {
            let id = 2 * number + family;
            let add_end = |host: &Host, far_end: &str, last_octet: u8| {
                host.ip(&format!(
                    "link add tunnel{id} type vxlan id {id} remote {far_end} dstport {VXLAN_PORT} nolearning
                    link set tunnel{id} mtu 1400 up
                    address add 172.16.{id}.{last_octet}/24 dev tunnel{id}"
                ));
            };
            add_end(&edge.n1, &cluster_ips[family], 1);
            // Older kernels' NAT corrupts the outer checksum while the inner checksum is offloaded.
            output(edge.n1.command("ethtool").args(["-K", &format!("tunnel{id}"), "tx", "off"]));
            add_end(backend, &edge.n1.addresses()[family].to_string(), 2);
            at(&format!("172.16.{id}.2:{TARGET_PORT}"))
        });
        inside.into_iter().for_each(|far_side| edge.n1.reaches(far_side, &[&backend.name]));
        let flows = inside.into_iter().flat_map(|far_side| busy::open(&edge.n1, far_side, backend));
        busy::keep_busy(&Vec::from_iter(flows));
    }
}
