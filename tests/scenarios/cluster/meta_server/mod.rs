//! The agent behind KubeEdge's MetaServer, which breaks many of the Kubernetes API's promises.
//!
//! These scenarios also run with KubeEdge's own programs, if the lab is given their paths.

mod objects;
mod outages;
mod rights;
mod uplink;

use nearside_lab::{KubeEdge, Node, Server, Service, Site, node};

use crate::TARGET_PORT;

/// Two nodes of one pool that have no agent yet, and a Service `s` whose only backend is on N2.
struct Shop {
    service: Service,
    _server: Server,
    n1: Node,
    n2: Node,
    site: Site,
}

impl Shop {
    fn behind(settings: KubeEdge) -> Self {
        let site = Site::behind_kubeedge(settings);
        let [n1, n2] = ["n1", "n2"].map(|name| {
            site.apply(node(name, &[("nearside/pool", "shop")]));
            site.bare_node(name)
        });
        let service = Service::new("s", "10.96.0.80").tcp(80, TARGET_PORT);
        let service = service.annotated("nearside/locality", "pool");
        site.apply(&service);
        site.apply(service.slice(&[&n2]));
        Self { service, _server: n2.serve(TARGET_PORT), n1, n2, site }
    }

    fn new() -> Self {
        Self::behind(KubeEdge::default())
    }

    fn launch_agent(&mut self) {
        self.n1.launch_agent(&mut self.n1.agent_command());
    }

    /// Whether N1's kernel has a TCP frontend at this `IP:PORT`.
    fn has_frontend(&self, address: &str) -> bool {
        self.n1.kernel_view().contains_key(&format!("{address}/6"))
    }

    /// Adds a port named `https` to the Service.
    fn add_https(&mut self) {
        let service = self.service.clone().tcp(443, TARGET_PORT);
        self.service = service.with_port(serde_json::json!({ "name": "https" }));
        self.site.apply(&self.service);
        self.site.apply(self.service.slice(&[&self.n2]));
    }
}
