//! Services on a kernel without IPv6, in a VM that is booted with `ipv6.disable=1`.

use nearside_lab::{at, eventually_eq, has_ipv6};

use super::{Edge, ask_both};
use crate::VIP;

#[test]
fn ipv4_works_in_a_kernel_without_ipv6() {
    assert!(!has_ipv6());
    let edge = Edge::new();
    let pod = edge.n1.pod("pod");
    let clients = [
        (&*edge.outside, edge.node_ports()[0]),
        (&pod, at(VIP)),
        (&edge.site.unhooked(&pod), at(VIP)),
    ];
    for backend in [&edge.local, &edge.remote] {
        edge.set_backend(backend);
        for (client, frontend) in clients {
            assert!(ask_both(client, frontend).starts_with(&backend.name));
        }
    }
    let healthz =
        || edge.outside.get((edge.n1.ipv4, 10_256).into(), "/healthz").ok().map(|got| got.0);
    eventually_eq(healthz, Some(200));
}
