//! Scenarios with real sockets on a real kernel. Run them with `cargo xtask test [FILTER]`.

mod cluster;
mod doubts;
mod files;
mod health;
mod host_names;
mod lifecycle;
mod limits;
mod load_balancer;
mod namespaces;
mod nodes;
mod packet;
mod peers;
mod reboot;
mod semantics;
mod shared_sets;
mod shipped;
mod spread;
mod stale_choice;
mod tools;
mod upgrade;
mod visible_rewrite;
mod weights;

use nearside_lab::{Host, Node, Server, Service, Site};

/// The port that backends listen on.
const TARGET_PORT: u16 = 8080;

/// The one-node fixture. It has Service `s` on TCP and UDP with no slice yet, a running agent,
/// backend pods A and B, and a client pod.
struct Stage {
    service: Service,
    servers: [Server; 2],
    a: Host,
    b: Host,
    client: Host,
    node: Node,
    site: Site,
}

/// The frontend of the fixtures' Service `s` over IPv4, over IPv6, and as an IPv4-mapped address.
const VIP: &str = "10.96.0.80:80";
const VIP6: &str = "[fd00:96::80]:80";
const VIP_MAPPED: &str = "[::ffff:10.96.0.80]:80";

impl Stage {
    fn new() -> Self {
        Self::on(Site::with_manifests())
    }

    fn on(site: Site) -> Self {
        let service =
            Service::new("s", "10.96.0.80,fd00:96::80").tcp(80, TARGET_PORT).udp(80, TARGET_PORT);
        site.apply(&service);
        let node = site.node("n1", "shop");
        let [a, b, client] = ["a", "b", "client"].map(|name| node.pod(name));
        Self {
            service,
            servers: [a.serve(TARGET_PORT), b.serve(TARGET_PORT)],
            a,
            b,
            client,
            node,
            site,
        }
    }

    /// Gives the Service these backends in both families, and waits until the kernel has them.
    #[track_caller]
    fn set_backends(&self, backends: &[&Host]) {
        self.site.apply(self.service.slice(backends));
        self.site.apply(self.service.slice6(backends));
        let names: Vec<_> = backends.iter().map(|backend| backend.name.as_str()).collect();
        for address in [VIP, VIP6].map(nearside_lab::at) {
            match backends {
                [] => self.client.is_refused(address),
                _ => self.client.reaches(address, &names),
            }
        }
        // A Service's frontends are updated one after another, so UDP may still lag behind TCP.
        nearside_lab::eventually("UDP agree with TCP", || {
            let view = self.node.kernel_view();
            let agree = |frontend| {
                let [tcp, udp] =
                    [6, 17].map(|protocol| view.get(&format!("{frontend}/{protocol}")));
                tcp.map(|tcp| tcp.join(",").replace("/6", "/17")) == udp.map(|udp| udp.join(","))
            };
            if agree(VIP) && agree(VIP6) { Ok(()) } else { Err(view) }
        });
    }
}
