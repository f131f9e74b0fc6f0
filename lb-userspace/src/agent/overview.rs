//! Gathers the facts for `nearside status --pool` and `nearside ui`, and writes this node's summary
//! for the peers that gather theirs.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
    time::{Duration, Instant},
};

use jiff::Timestamp;
use lb_common::Address;

use super::{Agent, packet_path::PacketPath, pool::Pool};
use crate::{
    admin::{
        control::Responder,
        history::IncidentKind,
        overview::{
            Ejection, Event, Facts, FloatingIp, Health, Member, Offline, ServiceProblem, Summary,
        },
    },
    cluster::{Name, Problem, Service},
    peers::{Interface, PeerState, PeerView, View, show_mac},
    reconcile::Tally,
    util::memory,
};

/// On a healthy link the data's age stays under 48 s. A link that only drops packets gives no error
/// for some time longer.
const MAX_ONLINE_DATA_AGE: Duration = Duration::from_secs(60);
/// The limit for each list of faults, so that a flood of them costs the agent little memory.
const MAX_LISTED: usize = 100;
/// [`KernelFacts`] are reused for this many times as long as it has taken to read them.
const REST_FACTOR: u32 = 100;
const MAX_REST: Duration = Duration::from_secs(30);

/// The part of a summary that is read from the kernel.
#[derive(Clone)]
pub struct KernelFacts {
    connections: BTreeMap<String, u64>,
    warnings: Vec<String>,
}

/// The backends on a peer's node that the peer itself has ejected. They are known only while the
/// peer is alive.
fn ejected_by(peer: &PeerView) -> impl Iterator<Item = Address> {
    let ejected = peer.report.ejected.iter().filter(|_| peer.state == PeerState::Alive);
    ejected.map(|&(at, protocol)| Address::new(at.ip(), at.port(), protocol))
}

impl Agent {
    /// Answers from a task of its own, so that the event loop never waits for a peer.
    pub(super) fn survey_pool(&self, answers: Responder) {
        let mut facts = self.facts();
        let survey = self.inputs.pool.as_ref().map(|pool| pool.link.survey());
        tokio::spawn(async move {
            let summaries = match survey {
                Some(survey) => survey.await,
                None => BTreeMap::new(),
            };
            for node in &mut facts.nodes {
                let bytes = summaries.get(node.name.as_str());
                let summary = bytes.and_then(|bytes| Summary::decode(bytes, facts.time));
                summary.into_iter().for_each(|summary| node.set_summary(summary));
            }
            answers.send(Ok(facts));
            drop(summaries);
            memory::release_unused();
        });
    }

    pub(super) fn answer_peers(&self) {
        self.inputs.pool.iter().for_each(|pool| pool.link.set_summary(self.summary().encode()));
        memory::release_unused();
    }

    fn facts(&self) -> Facts {
        let (state, pool, no_view) =
            (&self.inputs.state, self.inputs.pool.as_ref(), View::default());
        let (name, view) = (state.own_node().as_str(), pool.map_or(&no_view, Pool::view));
        let mut own = Member::new(name, PeerState::Alive);
        own.address = state.node(name).and_then(|node| node.addresses.first().copied());
        own.set_summary(self.summary());
        let ejected = view.peers.values().flat_map(|peer| ejected_by(peer).take(MAX_LISTED));
        let ejections = self.ejections(ejected, |_| "it fails its own node's probes".into());
        let peers = view.peers.iter().map(|(name, peer)| self.member(name, peer, &ejections));
        let mut nodes = Vec::from_iter(peers.chain([own]));
        nodes.sort_by(|a, b| a.name.cmp(&b.name));
        for node in &mut nodes {
            let is_its = |holder: &Name| holder.as_str() == node.name;
            let held =
                view.holders.iter().filter(|(_, holder)| holder.as_ref().is_some_and(is_its));
            node.holds = held.map(|(&ip, _)| ip).collect();
        }
        Facts {
            time: Timestamp::now(),
            node: name.into(),
            pool: self.pool_of(name),
            peers_enabled: pool.is_some_and(Pool::has_peers_on),
            wrong_key_seen: pool.is_some_and(|pool| pool.link.has_seen_a_wrong_key()),
            nodes,
            addresses: self.floating_ips(view),
            problems: self.service_problems(),
        }
    }

    /// Describes a peer from what this node already knows, since the peer may send no summary.
    fn member(&self, name: &Name, peer: &PeerView, ejections: &[Ejection]) -> Member {
        let recorder = &self.admin.recorder;
        // A node that the previous agent had found dead is shown as dead until it is heard.
        let loss = recorder
            .history
            .open(IncidentKind::PeerLost)
            .find(|loss| loss.subject == name.as_str());
        let (state, since) = match loss.filter(|_| peer.state == PeerState::Unheard) {
            Some(loss) => (PeerState::Dead, Some(loss.since)),
            None => (peer.state, recorder.pool.state_since(name)),
        };
        let mut member =
            Member { address: peer.address, since, ..Member::new(name.as_str(), state) };
        if peer.state == PeerState::Alive && !peer.has_extension {
            (member.health, member.version) = (Health::Running, Some("0.1.0".into()));
        }
        let its_own = BTreeSet::from_iter(ejected_by(peer).map(|backend| backend.to_string()));
        member.ejected = its_own.len();
        member.ejections =
            ejections.iter().filter(|e| its_own.contains(&e.backend)).cloned().collect();
        member
    }

    fn summary(&self) -> Summary {
        let (state, pool, recorder) = (&self.inputs.state, &self.inputs.pool, &self.admin.recorder);
        let (time, data_age) = (Timestamp::now(), self.admin.healthz.data_age());
        let source = match (&self.admin.api_client, self.inputs.from_api_server) {
            (None, _) => "manifests",
            (Some(_), true) => "apiServer",
            (Some(_), false) => "apiProxy",
        };
        let error = recorder.last_failure();
        // Behind an API proxy, the age can grow while changes still arrive.
        let is_silent = source == "apiServer" && data_age > Some(MAX_ONLINE_DATA_AGE);
        let since = data_age.and_then(|age| time.checked_sub(age).ok());
        let outages =
            recorder.history.open(IncidentKind::NoBackend).map(|incident| incident.detail.clone());

        let unready = "it has neither a snapshot nor a full list of Services yet";
        let faults =
            (!self.is_serving()).then_some(unready).into_iter().chain(self.kernel.damage());
        let device = self.kernel.devices.failure.iter().map(|failure| failure.message.clone());
        let KernelFacts { connections, warnings } = self.kernel_facts();
        let warnings = warnings.into_iter().chain(pool.iter().filter_map(Pool::why_alone));
        let peers = pool.iter().flat_map(|pool| &pool.view().peers);
        let lost_peers = peers.filter(|(_, peer)| peer.state != PeerState::Alive);
        let out = state.ejected() | state.degraded();
        let cause = |backend: &Address| {
            let diagnosis = self.health.as_ref().and_then(|health| health.diagnosis(backend));
            diagnosis.map_or("it has failed a probe".into(), |diagnosis| diagnosis.message)
        };
        let mut incidents = Vec::from_iter(recorder.history.incidents().iter().map(Event::of));
        incidents.sort_by_key(Event::recency);
        incidents.truncate(MAX_LISTED);
        Summary {
            time,
            version: env!("CARGO_PKG_VERSION").into(),
            healthy: self.admin.healthz.is_healthy(),
            source: source.into(),
            data_age_seconds: data_age.as_ref().map(Duration::as_secs),
            offline: (error.is_some() || is_silent).then_some(Offline { since, error }),
            services: state.service_count(),
            connections,
            faults: faults.map(Into::into).collect(),
            warnings: device.chain(warnings).collect(),
            lost_peers: lost_peers.map(|(name, _)| name.to_string()).collect(),
            outages: BTreeSet::from_iter(outages).into_iter().collect(),
            ejected: out.len(),
            ejections: self.ejections(out.into_iter().take(MAX_LISTED), cause),
            incidents,
        }
    }

    /// Reading these facts takes time in proportion to the Services and to other tools' rules. They
    /// are cached for long enough that an open `nearside ui` page cannot keep the event loop busy.
    fn kernel_facts(&self) -> KernelFacts {
        let (started, kept) = (Instant::now(), self.admin.kernel_facts.take());
        let (facts, until) = kept.filter(|&(_, until)| started < until).unwrap_or_else(|| {
            let mut counts = self.applier.reconciler.tally.closed();
            // If the maps cannot be read, the summary only lacks their counts.
            let _ = self.admin.inspector.each_frontend(|_, entry| Tally::add(&mut counts, &entry));
            let connections =
                counts.used_tiers().map(|(tier, count)| (tier.into(), count)).collect();
            let warnings = self.kernel.packet_path.iter().flat_map(PacketPath::warnings).collect();
            let rest = (REST_FACTOR * started.elapsed()).min(MAX_REST);
            (KernelFacts { connections, warnings }, started + rest)
        });
        self.admin.kernel_facts.set(Some((facts.clone(), until)));
        facts
    }

    /// Finds the Service and the node of each backend, in one pass over the slices.
    fn ejections(
        &self,
        backends: impl Iterator<Item = Address>,
        cause: impl Fn(&Address) -> String,
    ) -> Vec<Ejection> {
        let state = &self.inputs.state;
        let describe = |backend: Address| Ejection {
            backend: backend.to_string(),
            degraded: state.is_degraded(&backend) && !state.is_ejected(&backend),
            cause: cause(&backend),
            ..Ejection::default()
        };
        let mut found = BTreeMap::from_iter(backends.map(|b| (b, describe(b))));
        if found.is_empty() {
            return Vec::new();
        }
        for (slice, endpoint) in state.endpoints() {
            let (ip, service) = (state.address_of(endpoint).unwrap_or(endpoint.ip), &slice.service);
            for port in &slice.ports {
                // The slices come in no order, so the lowest name is chosen to keep the result
                // stable.
                if let Some(ejection) = found.get_mut(&Address::new(ip, port.number, port.protocol))
                    && ejection.service.as_deref().is_none_or(|other| service.as_str() < other)
                {
                    ejection.service = Some(service.to_string());
                    ejection.node = endpoint.node_name().map(Into::into);
                }
            }
        }
        found.into_values().collect()
    }

    /// Returns `None` if the node has neither peers nor any floating IP.
    pub(super) fn unheld_addresses(&self) -> Option<usize> {
        let pool = self.inputs.pool.as_ref()?;
        let ips = self.floating_ips(pool.view());
        let unheld = ips.iter().filter(|ip| ip.node.is_none());
        (pool.is_in_use() || !ips.is_empty()).then(|| unheld.count())
    }

    /// The addresses that have a holder or a bid, and those that should have one.
    fn floating_ips(&self, view: &View) -> Vec<FloatingIp> {
        let (planner, state) = (&self.planner, &self.inputs.state);
        let is_on_a_subnet = |ip| Interface::facing(ip, &self.kernel.devices.network).is_some();
        let (mut ips, _) =
            planner.announceable(state, &planner.announced_ranges(state), is_on_a_subnet);
        ips.extend(state.services().flat_map(|service| state.pool_ips(service)));
        ips.extend(view.holders.keys());
        let describe = |address: IpAddr| {
            let claims =
                state.claimed_within(address.into()).filter_map(|f| planner.owner(state, f));
            let services = BTreeSet::from_iter(claims.map(|claim| &claim.service.name));
            FloatingIp {
                address,
                node: view.holders.get(&address).and_then(Option::as_ref).map(Name::to_string),
                services: services.into_iter().take(MAX_LISTED).map(Name::to_string).collect(),
                conflict: view.conflicts.get(&address).map(show_mac),
                on_subnet: is_on_a_subnet(address),
                has_bids: view.holders.contains_key(&address),
            }
        };
        ips.into_iter().map(describe).collect()
    }

    /// The errors that still apply. The recorder's list would also have those that have been fixed.
    fn service_problems(&self) -> Vec<ServiceProblem> {
        let state = &self.inputs.state;
        let of_service = |service: &Service| {
            let locality = service.locality.as_ref().and_then(|(annotation, locality)| {
                Some(format!("{}: {}", annotation.key(), locality.complaint()?))
            });
            let mut errors = service.size_problem().into_iter().chain(state.pool_problems(service));
            let text = locality.or_else(|| Some(errors.find(Problem::is_error)?.message))?;
            Some((service.name.to_string(), text))
        };
        let left_out = self.inputs.pool.iter().flat_map(|pool| &pool.left_out);
        let unserved = self.applier.reported.iter().chain(left_out).filter_map(|problem| {
            let (_, name) = problem.object.as_deref()?.split_once(' ')?;
            problem.is_error().then(|| (name.to_string(), problem.message.clone()))
        });
        let mut first = BTreeSet::new();
        for problem in state.services().filter_map(of_service).chain(unserved) {
            first.insert(problem);
            if first.len() > MAX_LISTED {
                first.pop_last();
            }
        }
        first.into_iter().map(|(service, text)| ServiceProblem { service, text }).collect()
    }
}
