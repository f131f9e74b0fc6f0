//! Sorts endpoints into tiers, as seen from this node.

use crate::cluster::{Endpoint, Node, State, Tier, Topology, ZONE_LABEL};

/// Tells whether an endpoint is in a tier. If a Node or a label is unknown, the answer is no.
pub struct TierMatcher<'a> {
    state: &'a State,
    topology: &'a Topology,
    own: Option<&'a Node>,
}

impl<'a> TierMatcher<'a> {
    pub fn new(state: &'a State, topology: &'a Topology) -> Self {
        Self { state, topology, own: state.node(topology.node.as_str()) }
    }

    pub fn own_name(&self) -> &'a str {
        self.topology.node.as_str()
    }

    pub fn own_zone(&self) -> Option<&'a str> {
        self.own?.label(ZONE_LABEL)
    }

    pub fn contains(&self, tier: &Tier, endpoint: &Endpoint) -> bool {
        let is_here = self.state.is_here(endpoint);
        let node = || self.state.node(endpoint.node_name()?);
        let known_and_equal = |ours: Option<&str>, theirs| ours.is_some() && ours == theirs;
        let pool = |node: Option<&'a Node>| self.topology.pool_of(node?);
        match tier {
            Tier::Node => is_here,
            Tier::Pool => is_here || known_and_equal(pool(self.own), pool(node())),
            Tier::NodeGroup => {
                is_here || self.own.and(node()).is_some() && pool(self.own) == pool(node())
            }
            Tier::AnyLabel(keys) => self.own.zip(node()).is_some_and(|(own, node)| {
                keys.iter().any(|key| known_and_equal(own.label(key), node.label(key)))
            }),
            Tier::Zone => known_and_equal(
                self.own_zone(),
                endpoint.zone.as_deref().or_else(|| node()?.label(ZONE_LABEL)),
            ),
            Tier::Label(key) => self
                .own
                .and_then(|own| own.label_in_any_case(key))
                .is_some_and(|(key, ours)| node().and_then(|node| node.label(key)) == Some(ours)),
            Tier::Cluster => !endpoint.is_foreign,
            Tier::Any => true,
            Tier::Unknown(_) => false,
        }
    }
}
