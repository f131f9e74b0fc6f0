//! Decides which Nodes to watch, and merges the results of those watches.
//!
//! Updates for every Node of a large fleet would fill a metered uplink, so the agent watches only
//! its own Node, the Nodes that share one of its tiers, and the labels of those with a weight.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::Arc,
    time::Duration,
};

use tokio::time::Instant;

use crate::{
    cluster::{Change, Kind, Name, Node, Object, Tier, Topology},
    peers::{MAX_NEARBY_PEERS, PeersWithoutPool},
};

/// How long to wait before counting the Nodes without a pool again, after finding too many.
const RECOUNT_INTERVAL: Duration = Duration::from_secs(6 * 3600);

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Selector {
    /// Selects this agent's own Node, by name.
    Own,
    /// Selects other Nodes with a label selector such as `key=value`.
    Label(String),
    /// Selects the other Nodes that have a weight, wherever they are. Only their labels are kept.
    /// It sorts last, so any other watch's copy of a Node is preferred.
    Weighted,
}

pub struct Nodes {
    topology: Topology,
    /// Every tier that a Service or a flag has used. A tier that falls out of use stays until the
    /// agent restarts.
    tiers: BTreeSet<Tier>,
    /// The time from which the other Nodes without a pool are watched as possible peers, for as
    /// long as they are few. It is `None` unless the peers are [`PeersWithoutPool::Nearby`].
    nearby_peers_from: Option<Instant>,
    /// The Nodes that each watch has reported. They are kept apart because a Node can match several
    /// selectors, and the watches report in any order.
    views: BTreeMap<Selector, HashMap<Name, Arc<Node>>>,
}

impl Nodes {
    pub fn new(topology: Topology) -> Self {
        Self {
            topology,
            tiers: BTreeSet::from([Tier::Pool]),
            nearby_peers_from: None,
            views: BTreeMap::new(),
        }
    }

    pub fn add_tiers(&mut self, tiers: &[Tier]) {
        let known = tiers.iter().filter(|tier| !matches!(tier, Tier::Unknown(_)));
        self.tiers.extend(known.cloned());
    }

    pub fn add_peers(&mut self, choice: PeersWithoutPool) {
        match choice {
            PeersWithoutPool::All => self.add_tiers(&[Tier::NodeGroup]),
            PeersWithoutPool::Nearby => self.nearby_peers_from = Some(Instant::now()),
        }
    }

    fn own(&self) -> Option<&Arc<Node>> {
        self.views.get(&Selector::Own)?.get(&self.topology.node)
    }

    /// The selector of the Nodes without a pool, if only the search for nearby peers needs them.
    fn nearby_peers(&self) -> Option<Selector> {
        self.nearby_peers_from.filter(|&from| from <= Instant::now())?;
        let own = self.own().filter(|own| self.topology.pool_of(own).is_none())?;
        let label = self.topology.selectors(&Tier::NodeGroup, own).pop()?;
        (!self.tiers.contains(&Tier::NodeGroup)).then_some(Selector::Label(label))
    }

    /// The number of Nodes beyond which this watch is given up.
    pub fn limit_of(&self, selector: &Selector) -> Option<usize> {
        (self.nearby_peers().as_ref() == Some(selector)).then_some(MAX_NEARBY_PEERS)
    }

    /// Whether a tier in use can hold any Node, so that [`Selector::Weighted`] is needed too.
    pub fn needs_all_weights(&self) -> bool {
        self.tiers.contains(&Tier::Any) || self.tiers.contains(&Tier::Cluster)
    }

    pub fn selectors(&self) -> BTreeSet<Selector> {
        let labels = self.own().into_iter().flat_map(|own| {
            self.tiers.iter().flat_map(move |tier| self.topology.selectors(tier, own))
        });
        labels.map(Selector::Label).chain([Selector::Own]).chain(self.nearby_peers()).collect()
    }

    /// Applies one watch's change, and returns the resulting changes to the union of all watches. A
    /// Node is removed only when no watch has it any more.
    pub fn merge(&mut self, selector: &Selector, change: Change) -> Vec<Change> {
        match change {
            Change::Put(Object::Node(node)) if *selector == Selector::Weighted => {
                let node = Arc::new(only_labels(&node));
                let mut others = self.views.iter().filter(|&(other, _)| other != selector);
                let is_known = others.any(|(_, view)| view.contains_key(&node.name));
                self.views
                    .entry(Selector::Weighted)
                    .or_default()
                    .insert(node.name.clone(), node.clone());
                Vec::from_iter((!is_known).then_some(Change::Put(Object::Node(node))))
            }
            change => self.merge_whole(selector, change),
        }
    }

    fn merge_whole(&mut self, selector: &Selector, change: Change) -> Vec<Change> {
        let limit = self.limit_of(selector);
        let view = self.views.entry(selector.clone()).or_default();
        let mut removed = Vec::new();
        match change {
            Change::Put(object) => {
                if let Object::Node(node) = &object {
                    view.insert(node.name.clone(), node.clone());
                }
                if let Some(limit) = limit.filter(|&limit| view.len() > limit) {
                    tracing::info!(
                        "over {limit} other Nodes have no pool, so they are not watched as peers"
                    );
                    self.nearby_peers_from = Some(Instant::now() + RECOUNT_INTERVAL);
                }
                return vec![Change::Put(object)];
            }
            Change::Addresses(_) => return vec![change],
            Change::Remove(_, name) => removed.extend(view.remove_entry(&name)),
            Change::KeepOnly(_, listed) => {
                removed.extend(view.extract_if(|n, _| !listed.contains(n)))
            }
        }
        // The copies from the weighted Nodes' watch can be minutes old, and must not keep a Node in
        // a tier that it has left.
        if let Some(weighted) = self.views.get_mut(&Selector::Weighted) {
            for (name, last) in &removed {
                if weighted.get(name).is_some_and(|copy| copy.labels == last.labels) {
                    weighted.remove(name);
                }
            }
        }
        self.fall_back(removed)
    }

    /// Replaces the Nodes that one watch has lost by another watch's copies, or else removes them.
    fn fall_back(&mut self, removed: impl IntoIterator<Item = (Name, Arc<Node>)>) -> Vec<Change> {
        self.views.retain(|_, view| !view.is_empty());
        let fall_back = |(name, _)| match self.views.values().find_map(|view| view.get(&name)) {
            Some(node) => Change::Put(Object::Node(node.clone())),
            None => Change::Remove(Kind::Node, name),
        };
        removed.into_iter().map(fall_back).collect()
    }

    pub fn forget(&mut self, selector: &Selector) -> Vec<Change> {
        let removed = self.views.remove(selector).unwrap_or_default();
        self.fall_back(removed)
    }
}

/// An API proxy may send a whole Node, though only its metadata was asked for.
fn only_labels(node: &Node) -> Node {
    Node {
        name: node.name.clone(),
        labels: node.labels.clone(),
        is_leaving: false,
        is_cordoned: false,
        is_unreachable: false,
        readiness: Default::default(),
        addresses: [].into(),
        pool_addresses: None,
        boot_id: None,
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
            is_cordoned: false,
            is_unreachable: false,
            readiness: Default::default(),
            addresses: [].into(),
            pool_addresses: None,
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

        nodes.add_tiers(&[Tier::Label("x/rack".into()), Tier::Label("x/absent".into())]);
        assert!(!nodes.needs_all_weights());
        nodes.add_tiers(&[Tier::Any]);
        assert!(nodes.needs_all_weights());
        assert_eq!(nodes.selectors(), pool.into_iter().chain([label("x/Rack=7")]).collect());
    }

    #[tokio::test(start_paused = true)]
    async fn nodes_without_a_pool_are_watched_for_nearby_peers_only_while_they_are_few() {
        let (mut nodes, unpooled) = (nodes(), label("!a/p,!b/p"));
        nodes.add_peers(PeersWithoutPool::Nearby);
        nodes.merge(&Selector::Own, Change::Put(node("here", &[])));
        for number in 0..=MAX_NEARBY_PEERS {
            assert!(nodes.selectors().contains(&unpooled));
            nodes.merge(&unpooled, Change::Put(node(&format!("n{number}"), &[])));
        }
        assert_eq!(nodes.selectors(), [Selector::Own].into());
        tokio::time::advance(RECOUNT_INTERVAL).await;
        assert!(nodes.selectors().contains(&unpooled));

        nodes.add_tiers(&[Tier::NodeGroup]);
        assert_eq!(nodes.limit_of(&unpooled), None, "a Service needs them all");
    }

    #[test]
    fn a_weighted_node_has_only_labels_and_neither_replaces_nor_outlasts_the_pools_copy() {
        let (mut nodes, pool) = (nodes(), label("a/p=shop"));
        let Object::Node(bare) = node("peer", &[("a/p", "shop")]) else { panic!() };
        let whole = Node { addresses: [[10, 0, 0, 1].into()].into(), ..Node::clone(&bare) };
        let put = Change::Put(Object::Node(whole.into()));
        let is_bare = |changes: Vec<Change>| matches!(&changes[..], [Change::Put(Object::Node(node))] if *node == bare);
        assert!(is_bare(nodes.merge(&Selector::Weighted, put.clone())));
        nodes.merge(&pool, put.clone());
        assert!(nodes.merge(&Selector::Weighted, put.clone()).is_empty());
        assert!(is_bare(nodes.forget(&pool)));

        nodes.merge(&pool, put);
        let changes = nodes.merge(&pool, Change::Remove(Kind::Node, "peer".into()));
        assert!(matches!(changes[..], [Change::Remove(Kind::Node, _)]));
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
