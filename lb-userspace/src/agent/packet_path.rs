//! Looks after what the packet path needs from the node: its nftables table, and conntrack's
//! limits.

use std::{
    collections::BTreeSet,
    time::{Duration, Instant},
};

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

/// If the table needs this many repairs with less than [`CALM_AFTER`] between them, another tool is
/// undoing each one.
const MAX_REPAIRS_IN_A_ROW: u32 = 3;
const CALM_AFTER: Duration = Duration::from_secs(3);
/// A table that looks whole after notifications were lost may still lack elements, so it is written
/// again. That happens no more often than this, because another tool's large changes can cause such
/// losses all the time.
const PRECAUTION_INTERVAL: Duration = Duration::from_secs(30);

pub struct PacketPath {
    pub sweeper: Sweeper,
    pub watch: Watch,
    /// What another program may have done to the table since the agent last wrote it.
    damage: Option<Notice>,
    /// Repairs are spaced out, so that a tool that keeps removing the table does not cost a core.
    earliest_repair: Instant,
    /// Whether a repair has begun, and the table has not been written since.
    is_repairing: bool,
    /// The number of repairs in a row, and the time at which that count is reset unless another
    /// repair comes.
    repairs: Option<(u32, Instant)>,
    needs_precaution: bool,
    earliest_precaution: Instant,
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
            is_repairing: false,
            repairs: None,
            needs_precaution: false,
            earliest_precaution: Instant::now(),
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

    /// A pending [`Notice::Changed`] is never replaced by [`Notice::Unknown`], which only says that
    /// the table may have changed.
    pub fn note_table_change(&mut self, notice: Notice) {
        if self.damage != Some(Notice::Changed) {
            self.damage = Some(notice);
        }
    }

    /// When [`Self::repair_if_due`] next has something to do.
    pub fn next_repair(&self) -> Option<Instant> {
        let repair = self.damage.as_ref().map(|_| self.earliest_repair);
        let precaution = self.needs_precaution.then_some(self.earliest_precaution);
        [repair, precaution, self.repairs.map(|(_, end)| end)].into_iter().flatten().min()
    }

    /// If the table is damaged, makes the next pass over the maps write all of it again.
    pub fn repair_if_due(&mut self, translations: &mut Translations<Table>) {
        let now = Instant::now();
        self.repairs.take_if(|(_, end)| *end <= now);
        if let Some(notice) = self.damage.take_if(|_| self.earliest_repair <= now) {
            self.earliest_repair = now + RETRY_AFTER;
            self.needs_precaution = notice == Notice::Unknown && translations.table.has_all_rules();
            if !self.needs_precaution {
                warn!("something else has changed the nftables table; writing it again");
                let count = self.repairs.map_or(0, |(count, _)| count).saturating_add(1);
                (self.is_repairing, self.repairs) = (true, Some((count, now + CALM_AFTER)));
                translations.request_table_rewrite();
            }
        }
        if self.needs_precaution && self.earliest_precaution <= now {
            (self.needs_precaution, self.earliest_precaution) = (false, now + PRECAUTION_INTERVAL);
            translations.request_table_rewrite();
        }
    }

    /// Call it after a pass that has left nothing unwritten.
    pub fn note_table_written(&mut self) {
        self.is_repairing = false;
    }

    /// Whether a repair has failed, or another tool undoes every repair.
    pub fn cannot_keep_table(&self) -> bool {
        self.is_repairing || self.repairs.is_some_and(|(count, _)| count >= MAX_REPAIRS_IN_A_ROW)
    }

    pub fn table_damage(&self) -> Option<&'static str> {
        if self.is_repairing {
            Some("something else has changed the nftables table, and it cannot be written again")
        } else if self.cannot_keep_table() || self.damage == Some(Notice::Changed) {
            Some("something else keeps changing the nftables table")
        } else {
            None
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
