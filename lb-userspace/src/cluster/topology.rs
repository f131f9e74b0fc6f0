//! How labels place nodes in pools and tiers.

use super::{Name, Node, Tier};

pub const ZONE_LABEL: &str = "topology.kubernetes.io/zone";

pub const DEFAULT_POOL_LABELS: [&str; 4] = [
    "nearside/pool",
    "apps.openyurt.io/nodepool",
    "apps.openyurt.io/desired-nodepool",
    "apps.kubeedge.io/belonging-to",
];

/// Which node this is, and how labels put nodes in tiers.
#[derive(Clone, Debug)]
pub struct Topology {
    pub node: Name,
    /// The name by which imported slices refer to this cluster.
    pub cluster: Option<Box<str>>,
    /// A node's pool is the value of the first of these labels that the node has.
    pub pool_labels: Vec<String>,
}

impl Topology {
    pub fn pool_of<'a>(&self, node: &'a Node) -> Option<&'a str> {
        self.pool_labels.iter().find_map(|key| node.label(key))
    }

    /// The label selectors to watch for a tier. Every other node in that tier matches at least one.
    pub fn selectors(&self, tier: &Tier, own: &Node) -> Vec<String> {
        let equal = |(key, value): (&str, &str)| format!("{key}={value}");
        let shared = |key: &str| Some(equal((key, own.label(key)?)));
        let pool_labels = self.pool_labels.iter();
        match (tier, self.pool_of(own)) {
            (Tier::Pool | Tier::NodeGroup, Some(pool)) => {
                pool_labels.map(|key| equal((key, pool))).collect()
            }
            (Tier::NodeGroup, None) => {
                vec![Vec::from_iter(pool_labels.map(|key| format!("!{key}"))).join(",")]
            }
            (Tier::Zone, _) => Vec::from_iter(shared(ZONE_LABEL)),
            (Tier::Label(key), _) => Vec::from_iter(own.label_in_any_case(key).map(equal)),
            (Tier::AnyLabel(keys), _) => keys.iter().filter_map(|key| shared(key)).collect(),
            (Tier::Node | Tier::Pool | Tier::Cluster | Tier::Any | Tier::Unknown(_), _) => {
                Vec::new()
            }
        }
    }
}
