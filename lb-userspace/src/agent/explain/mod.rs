//! Answers `nearside explain`: the reasons that the plan has recorded, beside what the kernel
//! holds.

mod probe;

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
};

use lb_common::{Address, Scope};

use super::Agent;
use crate::{
    admin::control::{
        EndpointView, Explanation, FrontendView, Responder, Route, ServiceView, Subject, Why,
    },
    cluster::{FrontendKind, Name, Service},
    peers::PeerState,
    plan::{Candidate, Entry, Reach, Reason, Selections, fractions},
};

/// Each frontend costs a selection and a read of the maps, during which the event loop waits.
const MAX_FRONTENDS: usize = 64;

impl Agent {
    /// Answers from a task of its own, since lookups and probes would hold up the event loop.
    pub(super) fn explain(&self, subject: &Subject, with_probes: bool, answers: Responder) {
        let mut explanation = self.explanation(subject);
        let (client, topology) = (self.admin.api_client.clone(), self.planner.topology.clone());
        let unknown =
            explanation.iter().flat_map(|e| probe::unknown_nodes(e, &self.inputs.state)).collect();
        tokio::spawn(async move {
            if let Ok(explanation) = &mut explanation {
                probe::find_pools(explanation, unknown, client, &topology).await;
                if with_probes {
                    probe::probe(explanation).await;
                }
            }
            answers.send(explanation);
        });
    }

    fn explanation(&self, subject: &Subject) -> Result<Explanation, String> {
        if !self.is_serving() {
            return Err("the agent has neither a snapshot nor a full list yet".into());
        }
        let (names, is_frontend) = self.services_meant_by(subject);
        let services = names.iter().filter_map(|name| self.inputs.state.service(name));
        let is_shown = |frontend: &Address| !is_frontend || subject.is_at(frontend);
        let services: Vec<_> = services.map(|service| self.view(service, is_shown)).collect();
        if services.is_empty() {
            return Err(self.why_unknown(subject));
        }
        let node = self.planner.topology.node.as_str();
        Ok(Explanation {
            node: node.into(),
            pool: self.pool_of(node),
            services,
            unreachable_nodes: None,
            untested_nodes: None,
        })
    }

    /// An address stands for the Services that have it as a frontend, or else for those that have
    /// it as an endpoint. The returned flag says whether the address is a frontend.
    fn services_meant_by(&self, subject: &Subject) -> (BTreeSet<Name>, bool) {
        if let Subject::Service(name) = subject {
            return ([name.clone()].into(), false);
        }
        let frontends = self.inputs.state.frontends().into_iter().filter(|f| subject.is_at(f));
        let owners =
            frontends.filter_map(|frontend| self.planner.owner(&self.inputs.state, &frontend));
        let is_node_port = matches!(subject, Subject::Port(..));
        let owners = owners.filter(|claim| !is_node_port || claim.kind == FrontendKind::NodePort);
        let owners: BTreeSet<_> = owners.map(|claim| claim.service.name.clone()).collect();
        if !owners.is_empty() || is_node_port {
            return (owners, true);
        }
        let users = self.inputs.state.backends().filter(|(_, backend)| subject.is_at(backend));
        (users.flat_map(|(slice, _)| slice.services()).cloned().collect(), false)
    }

    fn why_unknown(&self, subject: &Subject) -> String {
        let name = match subject {
            Subject::Service(name) => name,
            Subject::Port(port, _) => return format!("this node serves no NodePort {port}"),
            Subject::Address(..) => {
                return "no Service has that frontend or endpoint, so its traffic is left as it is"
                    .into();
            }
        };
        let is_about = |object: &str| {
            object
                .split_once(' ')
                .is_some_and(|(kind, own)| kind.starts_with("Service") && own == name.as_str())
        };
        let mut errors = self.admin.recorder.problems.iter().filter(|problem| problem.is_error());
        match errors.find(|problem| problem.object.as_deref().is_some_and(is_about)) {
            Some(problem) => {
                format!("Service {name} is not served; the last report was: {problem}")
            }
            None => format!(
                "Service {name} does not exist, or is an ExternalName, or is headless and not under --headless-ports"
            ),
        }
    }

    fn view(&self, service: &Service, is_shown: impl Fn(&Address) -> bool) -> ServiceView {
        let (planner, state) = (&self.planner, &self.inputs.state);
        let frontends: BTreeSet<_> = state.frontends_claimed_by(&service.name).collect();
        let owned = frontends.iter().filter_map(|frontend| {
            let claim = planner.owner(state, frontend)?;
            let is_elsewhere = !state.addresses().contains(&frontend.ip_addr());
            let rank = (!is_shown(frontend), claim.kind, is_elsewhere);
            let is_main = !frontend.has_scope(Scope::Outside);
            (claim.service.name == service.name && is_main).then_some((rank, *frontend))
        });
        let mut owned = Vec::from_iter(owned);
        owned.sort();
        let omitted = owned.split_off(MAX_FRONTENDS.min(owned.len()));
        let scopes = owned.iter().flat_map(|(_, main)| [*main, main.with_scope(Scope::Outside)]);
        let entries = scopes.filter(|frontend| frontends.contains(frontend));
        let mut selections = Selections::default();
        let mut entries =
            Vec::from_iter(entries.filter_map(|f| planner.entry_among(state, &f, &mut selections)));
        entries.sort_by_key(|entry| (entry.kind, entry.frontend));
        let mut routes = Vec::<Route>::new();
        for entry in entries.iter().filter(|entry| is_shown(&entry.frontend)) {
            let mut route = self.route(entry);
            let is_alike = |other: &&mut Route| {
                (&other.rule, &other.endpoints, &other.frontends[0].protocol)
                    == (&route.rule, &route.endpoints, &route.frontends[0].protocol)
            };
            match routes.iter_mut().find(is_alike) {
                Some(other) => other.frontends.append(&mut route.frontends),
                None => routes.push(route),
            }
        }
        let object = Some(service.title());
        let lost = frontends.iter().flat_map(|frontend| planner.problems(state, frontend));
        let problems = lost
            .chain(service.size_problem())
            .chain(planner.unused_parts(state, service))
            .chain(
                self.applier
                    .reported
                    .iter()
                    .chain(self.inputs.pool.iter().flat_map(|pool| &pool.left_out))
                    .cloned(),
            )
            .filter(|p| p.object == object);
        let mut problems: Vec<_> = problems.map(|problem| problem.to_string()).collect();
        problems.extend(
            self.kernel.spreader.as_ref().and_then(|spreader| spreader.complaint(&service.name)),
        );
        problems.extend(service.locality.as_ref().and_then(|(_, locality)| locality.complaint()));
        problems.extend(
            planner
                .left_out_by(state, service)
                .map(|key| format!("this node does not serve it, by {key}")),
        );
        let outside = entries
            .iter()
            .filter(|e| matches!(e.kind, FrontendKind::LoadBalancer | FrontendKind::ExternalIp));
        let outside: BTreeSet<_> = outside.map(|entry| entry.frontend.ip_addr()).collect();
        // NodePorts go last, because a summary shows only the first few frontends, and a NodePort
        // has one at each of the node's addresses.
        let mut ways = Vec::from_iter(&entries);
        ways.sort_by_key(|entry| {
            (!is_shown(&entry.frontend), entry.kind == FrontendKind::NodePort)
        });
        let (namespace, name) = service.name.parts();
        ServiceView {
            namespace: namespace.into(),
            name: name.into(),
            affinity_seconds: service.affinity_seconds,
            warnings: self.dead_node_warnings(&routes),
            routes,
            omitted_frontends: omitted.iter().filter(|(_, frontend)| is_shown(frontend)).count(),
            from_outside: ways.into_iter().filter_map(|entry| way_in(entry, &entries)).collect(),
            spread: self.spread_views(
                entries.iter().map(|entry| entry.frontend).filter(is_shown).collect(),
            ),
            addresses: outside
                .into_iter()
                .filter_map(|ip| self.inputs.pool.as_ref()?.holder_of(ip))
                .collect(),
            problems,
        }
    }

    /// Warns of each dead or lost node that still has an endpoint in use. That happens if the
    /// endpoint is the last one, or if nothing can confirm that it has failed.
    fn dead_node_warnings(&self, routes: &[Route]) -> Vec<String> {
        let mut by_node = BTreeMap::<_, BTreeSet<_>>::new();
        for endpoint in routes.iter().flat_map(|route| &route.endpoints).filter(|e| e.used) {
            let Some(node) = endpoint.node.as_deref() else { continue };
            let is_lost = self.inputs.state.node(node).is_some_and(|node| node.is_unreachable)
                && node != self.planner.topology.node.as_str();
            let evidence = match endpoint.peer {
                Some(PeerState::Dead) => "is dead",
                Some(PeerState::Unheard) | None if is_lost => "is lost to the control plane",
                _ => continue,
            };
            by_node.entry((node, evidence)).or_default().insert(endpoint.address);
        }
        let warning = |((node, evidence), ips): ((&str, &str), BTreeSet<IpAddr>)| {
            let endpoints = match ips.first() {
                Some(ip) if ips.len() == 1 => format!("its endpoint {ip} is"),
                _ => format!("{} of its endpoints are", ips.len()),
            };
            format!("node {node} {evidence}, and {endpoints} still in use")
        };
        by_node.into_iter().map(warning).collect()
    }

    fn route(&self, entry: &Entry) -> Route {
        let Entry { frontend, selection, .. } = entry;
        let held = self.applier.reconciler.current(frontend).ok().flatten().unwrap_or_default();
        let shares = fractions(&held.backends.shares, held.backends.active.len());
        let held = BTreeMap::from_iter(held.backends.active.iter().copied().zip(shares));
        let known: BTreeSet<_> = selection.candidates.iter().map(|c| c.address).collect();
        let bare = |address: &Address| EndpointView {
            address: address.ip_addr(),
            port: address.port,
            listed_address: None,
            address_from: None,
            peer: None,
            node: None,
            pool: None,
            cluster: None,
            tier: None,
            used: held.contains_key(address),
            weight: None,
            share: held.get(address).copied().unwrap_or_default(),
            reason: Why::OnlyInKernel,
            kept_because: None,
            health: None,
            probe: None,
            target: None,
        };
        let listed = selection.candidates.iter().map(|candidate| {
            let &Candidate { slice, endpoint, address, weight, tier, reason, .. } = candidate;
            EndpointView {
                listed_address: Some(endpoint.ip).filter(|&ip| ip != address.ip_addr()),
                address_from: Some(self.inputs.state.origin_of(endpoint)),
                peer: endpoint
                    .node_name()
                    .and_then(|node| self.inputs.pool.as_ref()?.state_of(node)),
                node: endpoint.node_name().map(Into::into),
                pool: endpoint.node_name().and_then(|node| self.pool_of(node)),
                cluster: slice.imported.as_ref().and_then(|i| i.cluster.as_deref()).map(Into::into),
                tier: tier.map(ToString::to_string),
                weight: Some(f64::from(weight) / 100.0),
                reason: match (reason == Reason::Chosen, held.contains_key(&address)) {
                    (true, false) => Why::NotInKernel,
                    (false, true) => Why::OnlyInKernel,
                    _ => Why::Planned(reason),
                },
                kept_because: candidate.kept_because(),
                health: probe::diagnosis(self.health.as_ref(), &self.inputs.state, candidate),
                target: candidate.probe_target(&self.inputs.state),
                ..bare(&address)
            }
        });
        Route {
            frontends: vec![FrontendView {
                address: frontend.ip_addr(),
                port: frontend.port,
                protocol: frontend.protocol_name().into(),
                kind: entry.kind.name().into(),
                clients: entry.clients().into(),
            }],
            rule: selection.rule.name().into(),
            balance: selection.balance.name().into(),
            tiers: selection.tiers.iter().map(ToString::to_string).collect(),
            tier: selection.tiers_in_use(),
            endpoints: listed
                .chain(held.keys().filter(|held| !known.contains(held)).map(bare))
                .collect(),
        }
    }
}

/// Describes how an outside client can use this frontend. `None` if no outside client can.
fn way_in(entry: &Entry, all: &[Entry]) -> Option<String> {
    let Entry { frontend, kind, source_ranges, .. } = entry;
    if !kind.is_external() || !frontend.has_scope(Scope::Inside) {
        return None;
    }
    let mut way = match kind {
        FrontendKind::NodePort => format!("{frontend}, a NodePort"),
        _ => format!("{frontend}, if the network leads that address to a node"),
    };
    way += match entry.reach {
        Reach::All => "",
        Reach::OnlyOutside => {
            "; pods and the host are diverted only in --external-ip-ranges, and never at a Node's address"
        }
        Reach::UnlessHostListens => "; not while the host itself listens on that port",
    };
    if matches!(source_ranges[..], [only] if only.broadcast().is_unspecified()) {
        way += "; closed, since no valid source range is of its address family";
    } else if !source_ranges.is_empty() {
        let ranges: Vec<_> = source_ranges.iter().map(ToString::to_string).collect();
        way += &format!("; only from {}", ranges.join(", "));
    }
    let outside = frontend.with_scope(Scope::Outside);
    way += match all.iter().find(|other| other.frontend == outside) {
        Some(local) if local.selection.backends.is_empty() => {
            "; not at this node, which has no endpoint for its Local policy"
        }
        Some(_) => "; the backend sees the client's address",
        None => "",
    };
    Some(way)
}
