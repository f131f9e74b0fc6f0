//! Keeps what the packet path needs of the node: its nftables table whole, and conntrack fit.

use std::{collections::BTreeSet, time::Instant};

use anyhow::Context;
use ipnet::IpNet;
use tokio::sync::watch;
use tracing::warn;

use super::{Agent, RETRY_AFTER};
use crate::{
    datapath::{self, Datapath, Element, NFTABLES_OPTIONS, Notice, Options, Sweeper, Table, Watch},
    network::{Network, forward_policy_warning, forwarding_warning},
    plan::Planner,
    reconcile::Translations,
};

pub struct PacketPath {
    pub sweeper: Sweeper,
    pub watch: Watch,
    /// What someone else may have done to the table, since it was last written.
    damage: Option<Notice>,
    /// No sooner, so that a tool that keeps removing the table does not cost a whole core.
    next_mend: Instant,
    service_ranges: Vec<IpNet>,
    max_flows: u32,
    limit_warnings: Vec<String>,
    logged_warnings: Vec<String>,
}

impl PacketPath {
    /// Changes nothing that traffic meets.
    pub fn start(
        datapath: &mut Datapath,
        options: Options,
        planner: &Planner,
        networks: &watch::Receiver<Network>,
    ) -> anyhow::Result<(Self, Translations<Table>)> {
        let table = Table::open().with_context(|| format!("the kernel needs {NFTABLES_OPTIONS}"))?;
        if options.caches_flows {
            datapath.start_flow_cache(networks.clone())?;
        }
        let path = Self {
            sweeper: datapath.start_sweeper()?,
            watch: Watch::new(&table).context("cannot watch nftables")?,
            damage: None,
            next_mend: Instant::now(),
            service_ranges: Vec::new(),
            max_flows: options.max_flows,
            limit_warnings: Vec::new(),
            logged_warnings: Vec::new(),
        };
        let ids = datapath.backend_ids()?;
        let inherited = datapath.inherited_ids().context("cannot read the backends' ids")?;
        Ok((path, Translations::new(table, ids, inherited, planner.topology.node.as_str())))
    }

    /// Its settings exist only once the table has turned conntrack on.
    pub fn raise_limits(&mut self) {
        self.limit_warnings = datapath::raise_limits(self.max_flows);
    }
}

impl Agent {
    pub(super) fn update_service_ranges(&mut self) {
        let Some(path) = self.packet_path.as_mut().filter(|_| self.planner.owns_the_service_range()) else {
            return;
        };
        let ranges = self.state.service_ranges();
        if std::mem::replace(&mut path.service_ranges, ranges) != path.service_ranges {
            self.update_surroundings();
        }
    }

    pub(super) fn update_surroundings(&mut self) {
        if let Some((path, translations)) = self.packet_path.as_ref().zip(self.applier.reconciler.translations.as_mut()) {
            let ranges = path.service_ranges.iter().copied().map(Element::ServiceRange);
            translations.set_surroundings(BTreeSet::from_iter(datapath::device_elements(&self.network).chain(ranges)));
        }
    }

    pub(super) fn note_table_change(&mut self, notice: Notice) {
        if let Some(path) = self.packet_path.as_mut().filter(|path| path.damage != Some(Notice::Changed)) {
            path.damage = Some(notice).filter(|_| self.is_serving);
        }
    }

    pub(super) fn mend_due(&self) -> Option<Instant> {
        self.packet_path.as_ref().filter(|path| path.damage.is_some()).map(|path| path.next_mend)
    }

    /// The next plan that is applied then writes the whole table.
    pub(super) fn mend_if_due(&mut self) {
        if self.mend_due().is_some_and(|due| due <= Instant::now())
            && let Some((path, translations)) = self.packet_path.as_mut().zip(self.applier.reconciler.translations.as_mut())
        {
            path.next_mend = Instant::now() + RETRY_AFTER;
            if path.damage.take() == Some(Notice::Changed) || !translations.table.has_all_rules() {
                warn!("something else has changed the nftables table; writing it again");
                translations.distrust_table();
            }
        }
    }

    /// What the node's settings keep from working, each with its fix.
    pub(super) fn warnings(&self) -> Vec<String> {
        let Some(path) = &self.packet_path else { return Vec::new() };
        // Most nodes without IPv6 Services do not forward IPv6, and need not.
        let has_ipv6 = self.state.claimed().any(|frontend| !frontend.is_ipv4());
        let forwarding = [forwarding_warning(true), forwarding_warning(false).filter(|_| has_ipv6)];
        let others = forwarding.into_iter().chain([forward_policy_warning()]).flatten();
        others.chain(path.limit_warnings.iter().cloned()).collect()
    }

    pub(super) fn log_new_warnings(&mut self) {
        let warnings = self.warnings();
        if let Some(path) = &mut self.packet_path {
            warnings.iter().filter(|new| !path.logged_warnings.contains(new)).for_each(|new| warn!("{new}"));
            path.logged_warnings = warnings;
        }
    }
}
