//! Decides which Nodes to watch, and merges the results of those watches.
//!
//! Updates for every Node of a large fleet would fill a metered uplink, so the agent watches only
//! its own Node and the Nodes that share one of its tiers.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap, HashSet},
    sync::Arc,
};

use crate::cluster::{Change, Kind, Name, Node, Object, Tier, Topology};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Selector {
    /// Selects this agent's own Node, by name.
    Own,
    /// Selects other Nodes with a label selector such as `key=value`.
    Label(String),
}

pub struct Nodes {
    topology: Topology,
    /// Every tier that a Service or a flag has used. A tier that falls out of use stays until the
    /// agent restarts.
    tiers: BTreeSet<Tier>,
    /// The Nodes that each watch has reported. They are kept apart because a Node can match several
    /// selectors, and the watches report in any order.
    views: BTreeMap<Selector, HashMap<Name, Arc<Node>>>,
}

impl Nodes {
    pub fn new(topology: Topology) -> Self {
        Self { topology, tiers: BTreeSet::from([Tier::Pool]), views: BTreeMap::new() }
    }

    pub fn add_tiers(&mut self, tiers: &[Tier]) {
        let known = tiers.iter().filter(|tier| !matches!(tier, Tier::Unknown(_)));
        self.tiers.extend(known.cloned());
    }

    pub fn selectors(&self) -> BTreeSet<Selector> {
        let own = self.views.get(&Selector::Own).and_then(|view| view.get(&self.topology.node));
        let labels = own.into_iter().flat_map(|own| {
            self.tiers.iter().flat_map(move |tier| self.topology.selectors(tier, own))
        });
        labels.map(Selector::Label).chain([Selector::Own]).collect()
    }

    /// Applies one watch's change, and returns the resulting changes to the union of all watches. A
    /// Node is removed only when no watch has it any more.
    pub fn merge(&mut self, selector: &Selector, change: Change) -> Vec<Change> {
        let view = self.views.entry(selector.clone()).or_default();
        let mut removed = Vec::new();
        match change {
            Change::Put(object) => {
                if let Object::Node(node) = &object {
                    view.insert(node.name.clone(), node.clone());
                }
                return vec![Change::Put(object)];
            }
            Change::Addresses(_) => return vec![change],
            Change::Remove(_, name) => removed.extend(view.remove_entry(&name)),
            Change::KeepOnly(_, listed) => {
                removed.extend(view.extract_if(|n, _| !listed.contains(n)))
            }
        }
        self.views.retain(|_, view| !view.is_empty());
        let fall_back = |(name, _)| match self.views.values().find_map(|view| view.get(&name)) {
            Some(node) => Change::Put(Object::Node(node.clone())),
            None => Change::Remove(Kind::Node, name),
        };
        removed.into_iter().map(fall_back).collect()
    }

    pub fn forget(&mut self, selector: &Selector) -> Vec<Change> {
        self.merge(selector, Change::KeepOnly(Kind::Node, HashSet::new()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn node(name: &str, labels: &[(&str, &str)]) -> Object {
        let labels = labels.iter().map(|&(key, value)| (key.into(), value.into())).collect();
        Object::Node(Arc::new(Node {
            name: name.into(),
            labels,
            is_leaving: false,
            is_unreachable: false,
            addresses: [].into(),
            boot_id: None,
        }))
    }

    fn label(text: &str) -> Selector {
        Selector::Label(text.into())
    }

    fn nodes() -> Nodes {
        Nodes::new(Topology {
            node: "here".into(),
            cluster: None,
            pool_labels: vec!["a/p".into(), "b/p".into()],
        })
    }

    #[test]
    fn only_tiers_in_use_are_watched() {
        let mut nodes = nodes();
        assert_eq!(nodes.selectors(), [Selector::Own].into());

        let labels = [("b/p", "shop"), ("x/Rack", "7"), ("topology.kubernetes.io/zone", "z")];
        nodes.merge(&Selector::Own, Change::Put(node("here", &labels)));
        let pool = [Selector::Own, label("a/p=shop"), label("b/p=shop")];
        assert_eq!(nodes.selectors(), pool.clone().into());

        nodes.add_tiers(&[Tier::Label("x/rack".into()), Tier::Label("x/absent".into()), Tier::Any]);
        assert_eq!(nodes.selectors(), pool.into_iter().chain([label("x/Rack=7")]).collect());
    }

    #[test]
    fn a_node_stays_until_the_last_watch_loses_it() {
        let mut nodes = nodes();
        let (first, second) = (label("a/p=shop"), label("b/p=shop"));
        let newer = node("peer", &[("a/p", "shop")]);
        nodes.merge(&first, Change::Put(newer.clone()));
        nodes.merge(&second, Change::Put(node("peer", &[("b/p", "shop")])));

        let changes = nodes.merge(&second, Change::Remove(Kind::Node, "peer".into()));
        assert!(matches!(&changes[..], [Change::Put(kept)] if *kept == newer));
        assert!(matches!(nodes.forget(&first)[..], [Change::Remove(Kind::Node, _)]));
    }
}
