//! A site is a set of nodes on one switch, each of which routes to its own pods.
//!
//! Node N is `10.0.0.(10+N)`, and its pods are `10.244.N.2` onward. The switch, `10.0.0.1`, is
//! every node's gateway, runs the API server, and drops packets for addresses outside the site.

use std::{
    fs,
    net::{Ipv4Addr, Ipv6Addr},
    ops::Deref,
    path::PathBuf,
    sync::atomic::{AtomicU8, Ordering},
};

use serde_json::Value;

use crate::{
    ApiServer, CloudCore, EdgeCore, Host, KubeEdge, Platform, PlatformProxy, Process, objects,
    platform::{NodeProxy, YurtHub},
    sandbox::{self, Sandbox},
};

pub struct Site {
    cloud_core: Option<CloudCore>,
    api_server: Option<ApiServer>,
    platform: Option<Platform>,
    pub switch: Host,
    nodes: AtomicU8,
    sandbox: Sandbox,
}

impl Site {
    /// Creates a site whose agents all read one folder of manifests. If `LAB_PLATFORM` is set, the
    /// site is behind that platform instead.
    pub fn with_manifests() -> Self {
        Platform::of_this_run().map_or_else(Self::bare, Self::behind)
    }

    /// Creates a site whose agents each reach the API server through a platform's API proxy on
    /// their node.
    pub fn behind(platform: Platform) -> Self {
        match platform {
            Platform::MetaServer => Self::behind_kubeedge(KubeEdge::default()),
            _ => Self { platform: Some(platform), ..Self::with_api_server() },
        }
    }

    pub fn behind_kubeedge(settings: KubeEdge) -> Self {
        let site = Self::with_api_server();
        let cloud_core = Some(CloudCore::start(&site, settings));
        Self { cloud_core, platform: Some(Platform::MetaServer), ..site }
    }

    pub fn cloud_core(&self) -> &CloudCore {
        self.cloud_core.as_ref().expect("this site is not behind KubeEdge")
    }

    fn bare() -> Self {
        let sandbox = Sandbox::enter();
        let switch = Host::new(
            ("switch", ""),
            addresses(0, 0, 1),
            sandbox::current_network(),
            sandbox.cgroup.join("switch"),
        );
        prepare(&switch, true);
        switch.ip("link add site type bridge mcast_snooping 0
            link set site address 02:00:00:00:00:01 up
            address add 10.0.0.1/24 dev site
            address add fd00::1/64 dev site
            route add blackhole 0.0.0.0/0
            route add blackhole ::/0");
        let (cloud_core, api_server, platform, nodes) = Default::default();
        let site = Self { cloud_core, api_server, platform, switch, nodes, sandbox };
        fs::create_dir(site.manifests()).unwrap();
        site
    }

    /// Creates a site with a real etcd and kube-apiserver.
    pub fn with_api_server() -> Self {
        let mut site = Self::bare();
        site.api_server = Some(ApiServer::start(&site.switch));
        site
    }

    pub fn api_server(&self) -> &ApiServer {
        self.api_server.as_ref().expect("this site has no API server")
    }

    pub fn manifests(&self) -> PathBuf {
        sandbox::path("manifests")
    }

    /// Returns a path for a scenario's own file.
    pub fn file(&self, name: &str) -> PathBuf {
        sandbox::path(name)
    }

    /// Creates or replaces an object.
    #[track_caller]
    pub fn apply(&self, object: impl Into<Value>) {
        let object = object.into();
        if let Some(api_server) = &self.api_server {
            return api_server.apply(&object);
        }
        let file = self.manifest_of(&object);
        let draft = file.with_extension("draft");
        fs::write(&draft, object.to_string()).unwrap();
        fs::rename(draft, file).unwrap();
    }

    #[track_caller]
    pub fn delete(&self, object: impl Into<Value>) {
        match &self.api_server {
            Some(api_server) => api_server.delete(&object.into()),
            None => fs::remove_file(self.manifest_of(&object.into())).unwrap(),
        }
    }

    /// Adds a node with a Node object in `pool`, and waits until its agent serves.
    pub fn node(&self, name: &str, pool: &str) -> Node {
        self.apply(objects::node(name, &[("nearside/pool", pool)]));
        let mut node = self.bare_node(name);
        node.start_agent(&[]);
        node
    }

    /// Adds a machine to the switch, with no Node object and no agent.
    pub fn bare_node(&self, name: &str) -> Node {
        let number = self.nodes.fetch_add(1, Ordering::Relaxed) + 1;
        let cgroup = self.sandbox.cgroup.join(name);
        let (ipv4, ipv6) = addresses(0, 0, 10 + number);
        let host =
            Host::new((name, name), (ipv4, ipv6), sandbox::new_network(), cgroup.join("host"));
        prepare(&host, true);
        let (pods4, pods6) = addresses(244, number, 0);
        self.switch.ip(&format!(
            "link add node{number} type veth peer name eth0 netns {}
            link set node{number} master site up
            route add {pods4}/24 via {ipv4}
            route add {pods6}/64 via {ipv6}",
            host.network_path()
        ));
        host.ip(&format!(
            "link set eth0 up
            address add {ipv4}/24 dev eth0
            address add {ipv6}/64 dev eth0
            route add default via 10.0.0.1
            route add default via fd00::1"
        ));
        let source = match (&self.api_server, self.platform) {
            (Some(server), Some(platform)) => {
                ("--kubeconfig", server.kubeconfig_through(platform.address()))
            }
            (Some(server), None) => ("--kubeconfig", server.agent_kubeconfig()),
            (None, _) => ("--manifests", self.manifests()),
        };
        let start = |platform| match platform {
            Platform::MetaServer => NodeProxy::EdgeCore(self.cloud_core().join(self, &host)),
            _ => NodeProxy::YurtHub(YurtHub::start(platform, &host, self.api_server())),
        };
        Node {
            agent: None,
            platform: self.platform.map(start),
            host,
            cgroup,
            source,
            number,
            pods: AtomicU8::new(0),
        }
    }

    /// Returns a process in `host`'s network namespace but outside the node's cgroup. The socket
    /// hooks do not see it, so its traffic takes the packet path.
    pub fn unhooked(&self, host: &Host) -> Host {
        host.twin(&format!("{}-unhooked", host.name), &self.sandbox.cgroup)
    }

    fn manifest_of(&self, object: &Value) -> PathBuf {
        let (kind, namespace, name) = objects::identity(object);
        self.manifests().join(format!("{kind}-{namespace}-{name}.json"))
    }
}

pub struct Node {
    pub(crate) agent: Option<Process>,
    platform: Option<NodeProxy>,
    host: Host,
    /// The cgroup that holds the node's own processes and all of its pods.
    pub cgroup: PathBuf,
    /// The flag that tells an agent where the site's objects are.
    pub source: (&'static str, PathBuf),
    number: u8,
    pods: AtomicU8,
}

impl Node {
    pub fn platform(&self) -> &dyn PlatformProxy {
        match self.platform.as_ref().expect("this site is behind no platform") {
            NodeProxy::YurtHub(yurt_hub) => yurt_hub,
            NodeProxy::EdgeCore(edge_core) => &**edge_core,
        }
    }

    pub fn edge_core(&self) -> &dyn EdgeCore {
        match &self.platform {
            Some(NodeProxy::EdgeCore(edge_core)) => &**edge_core,
            _ => panic!("this site is not behind KubeEdge"),
        }
    }

    /// Adds a pod on a routed veth pair. The node's route to the pod uses the node's main address
    /// as its source, so that a wildcard UDP server on the node replies from the address that the
    /// pod sent to. If an agent serves, this returns once the agent has set up the pod's device.
    pub fn pod(&self, name: &str) -> Host {
        let pod = self.unplugged_pod(name);
        let (ipv4, ipv6, number) = (pod.ipv4, pod.ipv6, pod.ipv4.octets()[3]);
        let (gateway4, gateway6) = self.pod_gateways();
        let namespace = pod.network_path();
        self.ip(&format!("link add pod{number} type veth peer name eth0 netns {namespace}"));
        // The agent would add this qdisc ten seconds later, for lack of a runtime that reports the
        // pod. The kernel drops packets while it does so, which would fail a running scenario.
        if lacks_tcx() {
            self.add_clsact(&format!("pod{number}"));
        }
        self.ip(&format!(
            "link set pod{number} up
            address add {gateway4}/32 dev pod{number}
            address add {gateway6}/128 dev pod{number}
            route add {ipv4} dev pod{number} src {}
            route add {ipv6} dev pod{number} src {}",
            self.ipv4, self.ipv6
        ));
        pod.ip(&format!(
            "link set eth0 up
            address add {ipv4}/32 dev eth0
            address add {ipv6}/128 dev eth0
            route add default via {gateway4} dev eth0 onlink
            route add default via {gateway6} dev eth0 onlink"
        ));
        self.wait_for_device(&format!("pod{number}"));
        pod
    }

    pub(crate) fn unplugged_pod(&self, name: &str) -> Host {
        self.pod_at(
            name,
            addresses(244, self.number, self.pods.fetch_add(1, Ordering::Relaxed) + 2),
        )
    }

    /// Adds a pod that a CNI plugin such as ipvlan puts on the nodes' own network. A node can have
    /// only one.
    pub fn pod_on_the_switch(&self, name: &str, plugin: Value) -> Host {
        let pod = self.pod_at(name, addresses(0, 0, 200 + self.number));
        self.plug_in(&pod, addresses(0, 0, 1), &[plugin]);
        pod
    }

    fn pod_at(&self, name: &str, addresses: (Ipv4Addr, Ipv6Addr)) -> Host {
        let cgroup = self.cgroup.join("pods").join(name);
        let pod = Host::new((name, &self.name), addresses, sandbox::new_network(), cgroup);
        prepare(&pod, false);
        pod
    }

    pub(crate) fn pod_gateways(&self) -> (Ipv4Addr, Ipv6Addr) {
        addresses(244, self.number, 1)
    }
}

impl Deref for Node {
    type Target = Host;

    fn deref(&self) -> &Host {
        &self.host
    }
}

/// Whether the kernel is older than Linux 6.6, so that TC programs need a `clsact` qdisc.
pub fn lacks_tcx() -> bool {
    let release = fs::read_to_string("/proc/sys/kernel/osrelease").unwrap();
    let version = release.split(['.', '-']).map_while(|number| number.parse::<u32>().ok());
    version.lt([6, 6])
}

fn addresses(network: u8, subnet: u8, host: u8) -> (Ipv4Addr, Ipv6Addr) {
    let ipv6 = Ipv6Addr::new(0xfd00, network.into(), subnet.into(), 0, 0, 0, 0, host.into());
    (Ipv4Addr::new(10, network, subnet, host), ipv6)
}

fn prepare(host: &Host, forwards: bool) {
    host.sysctl("ipv6/conf/all/accept_dad", "0");
    host.sysctl("ipv6/conf/default/accept_dad", "0");
    let forwards = if forwards { "1" } else { "0" };
    host.sysctl("ipv4/ip_forward", forwards);
    host.sysctl("ipv6/conf/all/forwarding", forwards);
    // Tests cause ICMP errors, for refusals and MTUs, faster than the default rate limit allows.
    host.sysctl("ipv4/icmp_ratemask", "0");
    host.sysctl("ipv6/icmp/ratemask", "\n");
    host.ip("link set lo up");
}
