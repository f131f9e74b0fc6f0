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
    serves_ipv6: bool,
    options: Options,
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
        let table =
            Table::open().with_context(|| format!("the kernel needs {NFTABLES_OPTIONS}"))?;
        if options.caches_flows {
            datapath.start_flow_cache(networks.clone())?;
        }
        let path = Self {
            sweeper: datapath.start_sweeper()?,
            watch: Watch::new(&table).context("cannot watch nftables")?,
            damage: None,
            next_mend: Instant::now(),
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

    /// Its settings exist only once the table has turned conntrack on.
    pub fn raise_limits(&mut self) {
        self.limit_warnings =
            datapath::raise_limits(self.options.max_flows, self.options.caches_flows);
    }
}

impl Agent {
    /// For what depends on the cluster as a whole.
    pub(super) fn follow_cluster(&mut self) {
        let Some(path) = &mut self.packet_path else { return };
        let mut ranges = self.state.service_ranges();
        ranges.retain(|_| self.planner.owns_the_service_range());
        let has_new_ranges =
            std::mem::replace(&mut path.service_ranges, ranges) != path.service_ranges;
        let had_ipv6 = std::mem::replace(&mut path.serves_ipv6, self.state.has_ipv6_services());
        if path.serves_ipv6 && !had_ipv6 && self.is_serving {
            self.log_new_warnings();
        }
        if has_new_ranges {
            self.update_surroundings();
        }
    }

    pub(super) fn update_surroundings(&mut self) {
        if let Some((path, translations)) =
            self.packet_path.as_ref().zip(self.applier.reconciler.translations.as_mut())
        {
            let ranges = path.service_ranges.iter().copied().map(Element::ServiceRange);
            translations.set_surroundings(BTreeSet::from_iter(
                datapath::device_elements(&self.network).chain(ranges),
            ));
        }
    }

    pub(super) fn note_table_change(&mut self, notice: Notice) {
        if let Some(path) =
            self.packet_path.as_mut().filter(|path| path.damage != Some(Notice::Changed))
        {
            path.damage = Some(notice).filter(|_| self.is_serving);
        }
    }

    pub(super) fn mend_due(&self) -> Option<Instant> {
        self.packet_path.as_ref().filter(|path| path.damage.is_some()).map(|path| path.next_mend)
    }

    /// The next plan that is applied then writes the whole table.
    pub(super) fn mend_if_due(&mut self) {
        if self.mend_due().is_some_and(|due| due <= Instant::now())
            && let Some((path, translations)) =
                self.packet_path.as_mut().zip(self.applier.reconciler.translations.as_mut())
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
        let others =
            [forwarding_warning(path.serves_ipv6), forward_policy_warning()].into_iter().flatten();
        others.chain(path.limit_warnings.iter().cloned()).collect()
    }

    pub(super) fn log_new_warnings(&mut self) {
        let warnings = self.warnings();
        if let Some(path) = &mut self.packet_path {
            warnings
                .iter()
                .filter(|new| !path.logged_warnings.contains(new))
                .for_each(|new| warn!("{new}"));
            path.logged_warnings = warnings;
        }
    }
}
