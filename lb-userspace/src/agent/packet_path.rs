//! Looks after what the packet path needs from the node: its nftables table, and conntrack's limits.

use std::{collections::BTreeSet, time::Instant};

use anyhow::Context;
use ipnet::IpNet;
use tokio::sync::watch;
use tracing::warn;

use super::RETRY_AFTER;
use crate::{
    cluster::State,
    datapath::{self, Datapath, Element, NFTABLES_OPTIONS, Notice, Options, Sweeper, Table, Watch},
    network::{Network, forward_policy_warning, forwarding_warning},
    plan::Planner,
    reconcile::Translations,
};

pub struct PacketPath {
    pub sweeper: Sweeper,
    pub watch: Watch,
    /// What another program may have done to the table since the agent last wrote it.
    damage: Option<Notice>,
    /// Repairs are spaced out, so that a tool that keeps removing the table does not cost a core.
    earliest_repair: Instant,
    service_ranges: Vec<IpNet>,
    serves_ipv6: bool,
    options: Options,
    limit_warnings: Vec<String>,
    logged_warnings: Vec<String>,
}

impl PacketPath {
    /// Starts the helper threads. Traffic is not affected yet.
    pub fn start(
        datapath: &mut Datapath,
        options: Options,
        planner: &Planner,
        networks: &watch::Receiver<Network>,
    ) -> anyhow::Result<(Self, Translations<Table>)> {
        let table =
            Table::open().with_context(|| format!("the kernel needs {NFTABLES_OPTIONS}"))?;
        if options.caches_flows {
            datapath.start_flow_cache(networks.clone())?;
        }
        let path = Self {
            sweeper: datapath.start_sweeper()?,
            watch: Watch::new(&table).context("cannot watch nftables")?,
            damage: None,
            earliest_repair: Instant::now(),
            service_ranges: Vec::new(),
            serves_ipv6: false,
            options,
            limit_warnings: Vec::new(),
            logged_warnings: Vec::new(),
        };
        let ids = datapath.backend_ids()?;
        let inherited = datapath.inherited_ids().context("cannot read the backends' ids")?;
        Ok((path, Translations::new(table, ids, inherited, planner.topology.node.as_str())))
    }

    /// Call it once the table is written, since conntrack's sysctls exist only while it is in use.
    pub fn raise_limits(&mut self) {
        self.limit_warnings =
            datapath::raise_limits(self.options.max_flows, self.options.caches_flows);
    }

    /// Returns whether the Service ranges have changed.
    pub fn follow_cluster(&mut self, planner: &Planner, state: &State, is_serving: bool) -> bool {
        let had_ipv6 = std::mem::replace(&mut self.serves_ipv6, state.has_ipv6_services());
        if self.serves_ipv6 && !had_ipv6 && is_serving {
            self.log_new_warnings();
        }
        let mut ranges = state.service_ranges();
        ranges.retain(|_| planner.owns_the_service_range());
        std::mem::replace(&mut self.service_ranges, ranges) != self.service_ranges
    }

    /// The table's elements that belong to no one Service: devices, pods and Service ranges.
    pub fn node_elements(&self, network: &Network) -> BTreeSet<Element> {
        let ranges = self.service_ranges.iter().copied().map(Element::ServiceRange);
        datapath::device_elements(network).chain(ranges).collect()
    }

    /// A certain change is never downgraded to a possible one.
    pub fn note_table_change(&mut self, notice: Notice) {
        if self.damage != Some(Notice::Changed) {
            self.damage = Some(notice);
        }
    }

    pub fn next_repair(&self) -> Option<Instant> {
        self.damage.as_ref().map(|_| self.earliest_repair)
    }

    /// If the table is damaged, makes the next pass over the maps write all of it again.
    pub fn repair_if_due(&mut self, translations: &mut Translations<Table>) {
        if self.next_repair().is_some_and(|due| due <= Instant::now()) {
            self.earliest_repair = Instant::now() + RETRY_AFTER;
            if self.damage.take() == Some(Notice::Changed) || !translations.table.has_all_rules() {
                warn!("something else has changed the nftables table; writing it again");
                translations.request_table_rewrite();
            }
        }
    }

    /// The node's settings that keep some traffic from being served, each with its fix.
    pub fn warnings(&self) -> Vec<String> {
        let others = [forwarding_warning(self.serves_ipv6), forward_policy_warning()];
        others.into_iter().flatten().chain(self.limit_warnings.iter().cloned()).collect()
    }

    pub fn log_new_warnings(&mut self) {
        let warnings = self.warnings();
        for warning in warnings.iter().filter(|new| !self.logged_warnings.contains(new)) {
            warn!("{warning}");
        }
        self.logged_warnings = warnings;
    }
}
