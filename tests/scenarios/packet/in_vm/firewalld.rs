//! Services behind the real firewalld, which by default accepts little but DNATed connections.

use std::io::ErrorKind;

use nearside_lab::{Firewalld, Host, StackCounter, at};

use crate::packet::{Edge, busy};
use crate::{TARGET_PORT, VIP, VIP6};

#[test]
fn services_work_behind_firewalld_before_and_after_a_reload() {
    let edge = Edge::new();
    let firewalld = Firewalld::start(&edge.n1);
    let pod = edge.site.unhooked(&edge.n1.pod("client"));
    let stack = StackCounter::on(&edge.n1);
    let serves = |backend: &Host| {
        for ip in edge.local.addresses() {
            let direct = edge.outside.ask((ip, TARGET_PORT).into()).map_err(|error| error.kind());
            let rejection =
                if ip.is_ipv4() { ErrorKind::HostUnreachable } else { ErrorKind::PermissionDenied };
            assert_eq!(direct, Err(rejection), "firewalld rejects what is not translated");
        }
        let from_outside = edge.node_ports().map(|frontend| (&*edge.outside, frontend));
        for (client, frontend) in from_outside.into_iter().chain([VIP, VIP6].map(|v| (&pod, at(v))))
        {
            busy::open(client, frontend, backend).iter().for_each(|flow| stack.warm(flow));
        }
    };
    for backend in [&edge.local, &edge.remote] {
        edge.set_backend(backend);
        serves(backend);
        let open = edge.node_ports().map(|frontend| busy::open(&edge.outside, frontend, backend));
        open.iter().flatten().for_each(|flow| stack.warm(flow));
        firewalld.reload();
        open.iter().flatten().for_each(|flow| stack.warm(flow));
        serves(backend);
    }
}
