//! The parts of an explanation that come from the network: Nodes that are looked up, and probes.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use futures::{StreamExt, stream};
use tokio::time::{sleep, timeout};

use crate::{
    admin::control::{EndpointView, Explanation},
    cluster::{BackendHealth, State, Topology},
    health::{Diagnosis, HealthMonitor, Reply, dial},
    plan::Candidate,
    source::api::{self, Client},
};

/// The timeout is short, because operators need `explain` most when the API server cannot be
/// reached.
const LOOK_UP_TIMEOUT: Duration = Duration::from_secs(2);
const LOOK_UPS_AT_ONCE: usize = 4;
const PROBES_AT_ONCE: usize = 256;
const PROBING_TIMEOUT: Duration = Duration::from_secs(45);

fn endpoints(explanation: &mut Explanation) -> impl Iterator<Item = &mut EndpointView> {
    let routes = explanation.services.iter_mut().flat_map(|service| &mut service.routes);
    routes.flat_map(|route| &mut route.endpoints)
}

pub fn unknown_nodes(explanation: &Explanation, state: &State) -> BTreeSet<String> {
    let routes = explanation.services.iter().flat_map(|service| &service.routes);
    let nodes = routes.flat_map(|route| &route.endpoints).filter_map(|e| e.node.clone());
    nodes.filter(|node| state.node(node).is_none()).collect()
}

/// Asks the API server for the pools of `nodes`, since the agent watches only Nodes in its own
/// tiers.
pub async fn find_pools(
    explanation: &mut Explanation,
    nodes: BTreeSet<String>,
    client: Option<Client>,
    topology: &Topology,
) {
    let Some(client) = client else { return };
    let found = stream::iter(nodes).map(|name| {
        let client = client.clone();
        async move { api::find_node(client, &name).await }
    });
    let found = found.buffer_unordered(LOOK_UPS_AT_ONCE).take_until(sleep(LOOK_UP_TIMEOUT));
    for node in found.collect::<Vec<_>>().await.iter().flatten() {
        for endpoint in
            endpoints(explanation).filter(|e| e.node.as_deref() == Some(node.name.as_str()))
        {
            endpoint.pool = topology.pool_of(node).map(Into::into);
        }
    }
}

/// What this node's probes, or else those of the endpoint's own node, have found wrong with it.
pub fn diagnosis(
    monitor: Option<&HealthMonitor>,
    state: &State,
    candidate: &Candidate,
) -> Option<Diagnosis> {
    let Candidate { endpoint, address, .. } = candidate;
    let own = || monitor?.diagnosis(address);
    let by_its_node = || {
        let node = endpoint.node_name().filter(|&node| state.is_live_peer(node))?;
        state.is_ejected_by_its_node(endpoint, address).then(|| Diagnosis::reported_by(node))
    };
    let is_watched = state.service_of(candidate.slice)?.health != BackendHealth::Ignored;
    own().or_else(by_its_node).filter(|_| is_watched)
}

/// Probes every endpoint once, and sums up which nodes could not be reached.
pub async fn probe(explanation: &mut Explanation) {
    let targets: BTreeSet<_> = endpoints(explanation).filter_map(|e| e.target.clone()).collect();
    let probes =
        stream::iter(targets).map(|target| async move { (target.clone(), dial(target).await) });
    let mut replies = BTreeMap::new();
    let probes = probes.buffer_unordered(PROBES_AT_ONCE).for_each(|(target, reply)| {
        replies.insert(target, reply);
        std::future::ready(())
    });
    let _ = timeout(PROBING_TIMEOUT, probes).await;

    let [mut reached, mut missed, mut untested] = [(); 3].map(|()| BTreeSet::new());
    reached.insert(explanation.node.clone());
    for endpoint in endpoints(explanation) {
        endpoint.probe = endpoint.target.as_ref().and_then(|target| replies.get(target).copied());
        let must_answer = endpoint.target.as_ref().is_some_and(|target| target.must_answer());
        let nodes = match endpoint.probe {
            Some(Reply::Answers | Reply::Refuses | Reply::Hangs | Reply::Fails) => &mut reached,
            Some(Reply::Unreachable) => &mut missed,
            Some(Reply::Silent) if must_answer => &mut missed,
            Some(Reply::Silent | Reply::Unknown) | None => &mut untested,
        };
        nodes.extend(endpoint.node.clone());
    }
    explanation.unreachable_nodes = Some(missed.difference(&reached).cloned().collect());
    explanation.untested_nodes =
        Some(untested.difference(&(&reached | &missed)).cloned().collect());
}
