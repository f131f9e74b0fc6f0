//! What a pod can have around it: namespaces nested in it, and other cgroups in its namespace.

use std::net::{Ipv4Addr, Ipv6Addr};

use crate::{Host, Node, sandbox};

impl Host {
    /// Adds a network namespace behind this one, like a pod of a cluster that runs in this host.
    /// `subnet` must differ for each such namespace. Its packets leave this host masqueraded.
    pub fn nest(&self, name: &str, subnet: u8) -> Host {
        let addresses = |host: u8| {
            let ipv6 = Ipv6Addr::new(0xfd00, 0x172, subnet.into(), 0, 0, 0, 0, host.into());
            (Ipv4Addr::new(172, 20, subnet, host), ipv6)
        };
        let ((gateway4, gateway6), (ipv4, ipv6)) = (addresses(1), addresses(2));
        let (network, cgroup) = (sandbox::new_network(), self.cgroup().join(name));
        let nested = Host::new((name, &self.node), (ipv4, ipv6), network, cgroup);
        for host in [self, &nested] {
            host.sysctl("ipv6/conf/default/accept_dad", "0");
            host.sysctl("ipv6/conf/all/accept_dad", "0");
        }
        self.sysctl("ipv4/ip_forward", "1");
        self.sysctl("ipv6/conf/all/forwarding", "1");
        self.nft(
            "add table inet nest
            add chain inet nest post { type nat hook postrouting priority 100; }
            add rule inet nest post oifname eth0 masquerade",
        );
        self.ip(&format!(
            "link add nest{subnet} type veth peer name eth0 netns {}
            link set nest{subnet} up
            address add {gateway4}/24 dev nest{subnet}
            address add {gateway6}/64 dev nest{subnet}",
            nested.network_path()
        ));
        nested.ip(&format!(
            "link set lo up
            link set eth0 up
            address add {ipv4}/24 dev eth0
            address add {ipv6}/64 dev eth0
            route add default via {gateway4}
            route add default via {gateway6}"
        ));
        nested
    }
}

impl Node {
    /// Returns a process in `pod`'s network namespace but in another of this node's cgroups, like
    /// the proxy of Istio's ambient mode.
    pub fn visitor(&self, pod: &Host) -> Host {
        pod.twin(&format!("{}-visitor", pod.name), &self.cgroup)
    }
}
