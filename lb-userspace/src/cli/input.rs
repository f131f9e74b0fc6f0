//! The flags that `run`, `plan` and `controller` share, from which the source and the planner are
//! built. clap prints the fields' doc comments as the `--help` text.

use std::{net::SocketAddr, path::PathBuf};

use clap::{ArgAction, Args, builder::NonEmptyStringValueParser};
use http::Uri;
use ipnet::IpNet;

use super::values::{Hosts, api_backend, hosts, label_key, namespace, range, server_url};
use crate::{
    cluster::{DEFAULT_POOL_LABELS, Locality, Topology},
    peers::PeersWithoutPool,
    plan::Planner,
    source::{Source, api},
};

#[derive(Args)]
pub struct Credentials {
    /// Connect to the API server with this kubeconfig, instead of the pod's credentials
    #[arg(long, env = "NEARSIDE_KUBECONFIG", value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// The API server's own URL, needed because its ClusterIP does not work until nearside is
    /// running
    #[arg(long, env = "NEARSIDE_API_SERVER", value_name = "URL", value_parser = server_url)]
    api_server: Option<Uri>,
}

impl Credentials {
    pub async fn resolve(self) -> anyhow::Result<kube::Config> {
        api::configure(self.kubeconfig.as_deref(), self.api_server).await
    }
}

#[derive(Args)]
pub struct Input {
    /// This node's name in the cluster
    #[arg(long, env = "NEARSIDE_NODE_NAME", value_name = "NAME", value_parser = NonEmptyStringValueParser::new())]
    node_name: String,
    #[command(flatten)]
    credentials: Credentials,
    /// Read YAML or JSON from this folder or file, instead of an API server
    #[arg(long, env = "NEARSIDE_MANIFESTS", value_name = "PATH", conflicts_with_all = ["kubeconfig", "api_server"])]
    manifests: Option<PathBuf>,
    /// The tiers for Services that set no locality of their own, such as node,pool,any or node=70,any
    #[arg(long, env = "NEARSIDE_DEFAULT_LOCALITY", value_name = "TIERS", default_value = "any")]
    default_locality: Locality,
    /// The Node labels that name a node's pool; the first one that a Node has is used
    #[arg(long, env = "NEARSIDE_POOL_LABEL", value_name = "KEYS", value_delimiter = ',', default_values = DEFAULT_POOL_LABELS, value_parser = label_key)]
    pool_label: Vec<String>,
    /// Serve only the Services whose service-proxy-name label has this value
    #[arg(long, env = "NEARSIDE_SERVICE_PROXY_NAME", value_name = "NAME")]
    service_proxy_name: Option<String>,
    /// Serve NodePorts only at the node's addresses in these ranges [default: all addresses]
    #[arg(long, env = "NEARSIDE_NODEPORT_ADDRESSES", value_name = "CIDRS", value_delimiter = ',', value_parser = range)]
    nodeport_addresses: Vec<IpNet>,
    /// Serve externalIPs and nearside/addresses in these ranges, to pods and the host too, and
    /// nowhere else
    #[arg(long, env = "NEARSIDE_EXTERNAL_IP_RANGES", value_name = "CIDRS", value_delimiter = ',', value_parser = range)]
    external_ip_ranges: Vec<IpNet>,
    /// Give each pool the addresses with these host numbers in its nodes' subnet, such as 240-243,
    /// unless a Node of the pool has the annotation nearside/pool-addresses
    #[arg(long, env = "NEARSIDE_POOL_ADDRESS_HOSTS", value_name = "NUMBERS", value_parser = hosts)]
    pub pool_address_hosts: Option<Hosts>,
    /// Also serve LoadBalancer Services that have no loadBalancerClass at the pool's addresses
    #[arg(long, env = "NEARSIDE_DEFAULT_LOAD_BALANCER", default_value_t = false, action = ArgAction::Set, num_args = 0..=1, default_missing_value = "true")]
    default_load_balancer: bool,
    /// In these namespaces, translate a headless Service's port to its targetPort at each
    /// endpoint's address
    #[arg(long, env = "NEARSIDE_HEADLESS_PORTS", value_name = "NAMESPACES", value_delimiter = ',', value_parser = namespace)]
    headless_ports: Vec<String>,
    /// This cluster's name in the source-cluster label of imported EndpointSlices
    #[arg(long, env = "NEARSIDE_CLUSTER_NAME", value_name = "NAME", value_parser = NonEmptyStringValueParser::new())]
    cluster_name: Option<String>,
    /// Send the traffic of default/kubernetes to this address, instead of its endpoints
    #[arg(long, env = "NEARSIDE_KUBERNETES_BACKEND", value_name = "IP:PORT", value_parser = api_backend, conflicts_with = "manifests")]
    kubernetes_backend: Option<SocketAddr>,
}

impl Input {
    pub async fn resolve(
        self,
        peers: Option<PeersWithoutPool>,
    ) -> anyhow::Result<(Source, Planner)> {
        let topology = Topology {
            node: self.node_name.trim().into(),
            cluster: self.cluster_name.map(|name| name.trim().into()),
            pool_labels: self.pool_label,
        };
        let scope = api::Scope {
            topology: topology.clone(),
            default_locality: self.default_locality.clone(),
            peers,
            headless_namespaces: self.headless_ports.clone(),
            kubernetes_backend: self.kubernetes_backend,
        };
        let source = match self.manifests {
            Some(path) => Source::Manifests(path),
            None => Source::Api(Box::new(self.credentials.resolve().await?), scope),
        };
        let planner = Planner {
            topology,
            default_locality: self.default_locality,
            proxy_name: self.service_proxy_name.map(Box::from),
            node_port_ranges: self.nodeport_addresses,
            external_ip_ranges: self.external_ip_ranges,
            announce_ranges: Vec::new(),
            is_default_load_balancer: self.default_load_balancer,
            pool_address_hosts: self.pool_address_hosts.map(|hosts| hosts.0).unwrap_or_default(),
            headless_namespaces: self.headless_ports,
            watches_backends: true,
        };
        Ok((source, planner))
    }
}
