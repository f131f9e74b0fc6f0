//! The unreachable backends on other nodes, grouped by Service. It does no I/O and reads no clock.
//!
//! Probes find out when such backends are back. But a network policy that blocks probes looks the
//! same as an outage, so now and then one backend of each group is given to clients as a trial. If
//! clients reach it, the whole group returns.

use std::collections::{BTreeMap, BTreeSet};

use lb_common::Address;
use tokio::time::Instant;

use super::{
    backoff,
    record::{EJECTION_TIME, EJECTION_TIME_IF_PROBE_ALLOWED, Health, MAX_EJECTION_TIME},
};
use crate::cluster::Name;

struct Outage {
    backends: BTreeSet<Address>,
    /// When the outage began, or had its last trial.
    since: Instant,
    trials: u32,
    /// Whether clients have reached one of the backends at a time when probes could not.
    blocks_probes: bool,
}

impl Outage {
    fn next_trial(&self) -> Instant {
        self.since
            + match self.backends.len() {
                _ if self.blocks_probes => {
                    backoff(EJECTION_TIME, self.trials, EJECTION_TIME_IF_PROBE_ALLOWED)
                }
                1 => backoff(EJECTION_TIME_IF_PROBE_ALLOWED, self.trials, MAX_EJECTION_TIME),
                _ => MAX_EJECTION_TIME,
            }
    }
}

#[derive(Default)]
pub struct Outages(BTreeMap<Name, Outage>);

impl Outages {
    pub fn add(&mut self, record: &Health, now: Instant) {
        let Some(service) = record.target.service() else { return };
        let outage = self.0.entry(service.clone()).or_insert_with(|| Outage {
            backends: BTreeSet::new(),
            since: now,
            trials: record.expiries,
            blocks_probes: false,
        });
        outage.backends.insert(record.target.address);
        outage.blocks_probes |= record.is_probe_blocked();
    }

    pub fn remove(&mut self, backend: &Address) {
        self.0.retain(|_, outage| !(outage.backends.remove(backend) && outage.backends.is_empty()));
    }

    pub fn size_of(&self, service: Option<&Name>) -> usize {
        service.and_then(|service| self.0.get(service)).map_or(0, |outage| outage.backends.len())
    }

    pub fn backends(&self) -> impl Iterator<Item = Address> {
        self.0.values().flat_map(|outage| outage.backends.iter().copied())
    }

    pub fn next_trial(&self) -> Option<Instant> {
        self.0.values().map(Outage::next_trial).min()
    }

    /// Returns one backend of each outage whose trial is due.
    pub fn take_trials(&mut self, now: Instant) -> Vec<Address> {
        let due = self.0.values_mut().filter(|outage| outage.next_trial() <= now);
        let trials = due.filter_map(|outage| {
            (outage.since, outage.trials) = (now, outage.trials + 1);
            outage.backends.iter().nth(fastrand::usize(..outage.backends.len())).copied()
        });
        trials.collect()
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use lb_common::Protocol;

    use super::*;
    use crate::plan::Target;

    #[test]
    fn clients_try_one_backend_of_an_unreachable_site_every_ten_minutes() {
        let (mut outages, start) = (Outages::default(), Instant::now());
        for host in 1..=30 {
            let address = Address::new([10, 0, 0, host].into(), 80, Protocol::Tcp);
            let service_port = Some(("default/web".into(), 80));
            outages.add(&Health::new(Target { address, service_port, ..Target::default() }), start);
        }
        let trials =
            (0..=3600).map(|second| outages.take_trials(start + Duration::from_secs(second)).len());
        assert_eq!(trials.sum::<usize>(), 6);
        Vec::from_iter(outages.backends()).iter().for_each(|backend| outages.remove(backend));
        assert_eq!(outages.next_trial(), None);
    }
}
