//! The Prometheus metrics, whose number of series does not grow with the cluster. They need no
//! credentials, so they hold a name from the cluster only if the operator has asked for it.
//!
//! `page` writes the text, and `by_service` chooses the Services that get series of their own.

mod by_service;
mod page;

use std::{
    collections::HashMap,
    net::SocketAddr,
    time::{Duration, Instant},
};

use by_service::ByService;
use http::StatusCode;
use jiff::Timestamp;
use lb_common::{Address, Counts, Frontend};
use page::Page;
use prometheus::{
    Histogram, HistogramOpts, TEXT_FORMAT, exponential_buckets, process_collector::ProcessCollector,
};
use tokio::sync::{mpsc, oneshot};

use crate::{
    admin::{
        control::PoolStatus,
        http_server::{Server, not_found, respond},
    },
    cluster::{Name, Severity},
    datapath::Inspector,
    peers::PeerState,
    reconcile::Tally,
};

/// A pending scrape, to which the agent's event loop sends the rendered metrics.
pub type Scrape = oneshot::Sender<anyhow::Result<String>>;

/// These bucket bounds are taken from kube-proxy, so that quantiles on existing dashboards keep
/// their meaning.
const PROGRAMMING_BUCKETS: [f64; 16] =
    [0.25, 0.5, 1., 2., 3., 5., 10., 20., 30., 45., 60., 90., 120., 180., 240., 300.];

/// Which names from the cluster the metrics hold.
#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Names {
    None,
    /// The name of this node's pool, as a label of every series
    Pool,
    /// The pool's name, and counts for the busiest Services
    Services,
}

/// The values that the agent supplies for each scrape.
pub struct Sample<'a> {
    pub tally: &'a mut Tally,
    /// Finds the Service that has a frontend.
    pub service_of: &'a dyn Fn(&Address) -> Option<Name>,
    pub pool_name: Option<String>,
    pub is_serving: bool,
    pub is_healthy: bool,
    pub data_age: Option<Duration>,
    pub services: usize,
    pub ejected: usize,
    pub probes: u64,
    /// The pool's status and this node's name, or `None` if peers are off and no address is
    /// announced.
    pub pool: Option<(PoolStatus, &'a str)>,
    /// How many of the pool's floating IPs no node holds, or `None` if there are neither peers nor
    /// floating IPs.
    pub unheld: Option<usize>,
}

pub struct Metrics {
    _server: Option<Server>,
    pub started: Timestamp,
    names: Names,
    by_service: ByService,
    syncs: Histogram,
    programming: Histogram,
    last_sync: Timestamp,
    pub ejections: u64,
    pub source_failures: u64,
    /// The numbers of warnings and of errors, in that order.
    problems: [u64; 2],
}

impl Metrics {
    pub fn start(
        address: Option<SocketAddr>,
        names: Names,
        scrapes: mpsc::Sender<Scrape>,
    ) -> anyhow::Result<Self> {
        let answer = move |path: &str| {
            let scrapes = (path == "/metrics").then(|| scrapes.clone());
            async move {
                let Some(scrapes) = scrapes else { return not_found() };
                let (scrape, text) = oneshot::channel();
                let _ = scrapes.send(scrape).await;
                match text.await.unwrap_or_else(|error| Err(error.into())) {
                    Ok(text) => respond(StatusCode::OK, TEXT_FORMAT, text),
                    Err(error) => respond(
                        StatusCode::INTERNAL_SERVER_ERROR,
                        "text/plain",
                        format!("{error:#}\n"),
                    ),
                }
            }
        };
        let histogram = |name, help, buckets| {
            Histogram::with_opts(HistogramOpts::new(name, help).buckets(buckets))
        };
        Ok(Self {
            _server: address.map(|address| Server::start(address, Vec::new(), answer)),
            started: Timestamp::now(),
            names,
            by_service: ByService::default(),
            syncs: histogram(
                "kubeproxy_sync_proxy_rules_duration_seconds",
                "Time taken to bring changes into the maps.",
                exponential_buckets(0.001, 2.0, 15)?,
            )?,
            programming: histogram(
                "kubeproxy_network_programming_duration_seconds",
                "Time from the change of a pod or Service until the maps had it.",
                PROGRAMMING_BUCKETS.into(),
            )?,
            last_sync: Timestamp::UNIX_EPOCH,
            ejections: 0,
            source_failures: 0,
            problems: [0; 2],
        })
    }

    pub fn note_sync(&mut self, duration: Duration) {
        self.syncs.observe(duration.as_secs_f64());
        self.last_sync = Timestamp::now();
    }

    /// Records the latency of a change. A change from before the agent started is skipped, since
    /// its delay says nothing about this agent's speed.
    pub fn note_programmed(&self, triggered_at: Timestamp) {
        let latency = Timestamp::now().duration_since(triggered_at);
        if triggered_at.as_second() >= self.started.as_second() && !latency.is_negative() {
            self.programming.observe(latency.as_secs_f64());
        }
    }

    pub fn note_problem(&mut self, severity: Severity) {
        self.problems[usize::from(severity == Severity::Error)] += 1;
    }

    pub fn render(&mut self, kernel: &Inspector, mut sample: Sample) -> anyhow::Result<String> {
        let page = Page::new(sample.pool_name.as_deref().filter(|_| self.names != Names::None))?;
        page.collect(ProcessCollector::for_self())?;
        page.collect(self.syncs.clone())?;
        page.collect(self.programming.clone())?;
        page.plain(
            "kubeproxy_sync_proxy_rules_last_timestamp_seconds",
            "When the maps last took a change.",
            self.last_sync.as_second() as u64,
        )?;
        page.labelled(
            "nearside_build_info",
            "The agent's release.",
            "version",
            [(env!("CARGO_PKG_VERSION"), 1)],
        )?;
        page.plain("nearside_healthy", "Whether /readyz succeeds.", sample.is_healthy.into())?;
        page.plain("nearside_services", "Services in the cluster state.", sample.services as u64)?;
        if let Some(age) = sample.data_age {
            page.plain(
                "nearside_data_age_seconds",
                "Time since the cluster state was known to be current.",
                age.as_secs(),
            )?;
        }
        page.plain(
            "nearside_source_failures_total",
            "Times that the source could not be read.",
            self.source_failures,
        )?;
        page.labelled(
            "nearside_problems_total",
            "Faults reported in objects.",
            "severity",
            ["warning", "error"].into_iter().zip(self.problems),
        )?;
        page.plain("nearside_ejections_total", "Backends taken out.", self.ejections)?;
        page.plain("nearside_ejected_backends", "Backends that are out.", sample.ejected as u64)?;
        page.plain("nearside_probes_total", "Probes sent to backends.", sample.probes)?;
        sample.pool.iter().try_for_each(|(pool, node)| describe_pool(&page, pool, node))?;
        if let Some(count) = sample.unheld {
            let help = "The pool's outside addresses that no node holds.";
            page.plain("nearside_unheld_addresses", help, count as u64)?;
        }
        self.describe_connections(&page, kernel, &mut sample)?;
        describe_kernel(&page, kernel)?;
        Ok(page.into_text()?)
    }

    fn describe_connections(
        &mut self,
        page: &Page,
        kernel: &Inspector,
        Sample { tally, service_of, is_serving, .. }: &mut Sample,
    ) -> anyhow::Result<()> {
        // Until the agent serves, the maps that it reads may be empty ones that no program uses.
        let counts = if *is_serving {
            let (mut current, mut used) = (Counts::default(), HashMap::new());
            kernel.each_frontend(|frontend, entry| {
                Tally::add(&mut current, &entry);
                if self.names == Names::Services {
                    let mut own = tally.earlier(&frontend);
                    Tally::add(&mut own, &entry);
                    if own != Counts::default() {
                        used.insert((frontend, entry.service_port), own.by_destination);
                    }
                }
            })?;
            self.by_service.update(used, *service_of, Instant::now());
            tally.report(current)
        } else {
            tally.reported()
        };
        page.labelled(
            "nearside_connections_total",
            "Connections and UDP flows given a backend.",
            "tier",
            Frontend::TIERS.into_iter().zip(counts.by_tier).skip(1),
        )?;
        page.add(
            "nearside_pool_connections_total",
            "Connections and UDP flows, by whether their backend is in this node's pool.",
            ["destination"],
            destinations(counts.by_destination).map(|(label, count)| ([label], count)),
        )?;
        if self.names == Names::Services {
            let series = self.by_service.series().flat_map(|(service, counts)| {
                destinations(counts).map(move |(label, count)| ([service, label], count))
            });
            page.add(
                "nearside_service_connections_total",
                "Connections and UDP flows of the busiest Services, and of all others together.",
                ["service_name", "destination"],
                series,
            )?;
        }
        Ok(())
    }
}

fn destinations(counts: by_service::ByDestination) -> impl Iterator<Item = (&'static str, f64)> {
    let connections = counts.map(|count| count as f64 / f64::from(Frontend::WHOLE));
    Counts::DESTINATIONS.into_iter().zip(connections)
}

fn describe_kernel(page: &Page, kernel: &Inspector) -> anyhow::Result<()> {
    let usage = kernel.usage()?;
    page.labelled(
        "nearside_map_entries",
        "Entries in use.",
        "map",
        usage.iter().map(|u| (u.map, u.used.into())),
    )?;
    page.labelled(
        "nearside_map_capacity",
        "Entries that fit.",
        "map",
        usage.iter().map(|u| (u.map, u.capacity.into())),
    )?;

    let counters = kernel.counters()?;
    for (prefix, name, help, label) in [
        ("refused_", "nearside_refusals_total", "Connections and datagrams refused.", "cause"),
        ("dropped_", "nearside_drops_total", "Packets dropped.", "cause"),
        (
            "passed_",
            "nearside_unreadable_packets_total",
            "Packets passed on because they could not be read.",
            "cause",
        ),
        ("flows_", "nearside_flows_total", "The packet path's flows.", "event"),
    ] {
        let own =
            |(event, &count): (&&'static str, &u64)| Some((event.strip_prefix(prefix)?, count));
        page.labelled(name, help, label, counters.iter().filter_map(own))?;
    }
    Ok(())
}

fn describe_pool(page: &Page, pool: &PoolStatus, node: &str) -> prometheus::Result<()> {
    let count = |state| pool.peers.iter().filter(|peer| peer.state == state).count() as u64;
    let states = PeerState::ALL.map(|state| (state.name(), count(state)));
    page.labelled("nearside_peers", "The pool's other nodes.", "state", states)?;
    let rejected = pool.rejected.iter().map(|(cause, &count)| (cause.as_str(), count));
    page.labelled(
        "nearside_peer_rejections_total",
        "Peers' messages not taken.",
        "cause",
        rejected,
    )?;
    let held = pool.addresses.iter().filter(|holder| holder.node.as_deref() == Some(node));
    page.plain("nearside_announced_addresses", "Outside addresses held here.", held.count() as u64)
}
