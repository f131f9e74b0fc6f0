//! Sums up the kernel's frontends by Service, for the page's list of where traffic goes.

use std::{
    collections::{BTreeMap, BTreeSet},
    hash::BuildHasher,
    net::IpAddr,
};

use lb_common::{Address, Counts, Frontend, Scope};
use serde::Serialize;

use crate::{
    admin::control::{self, Owner, Request},
    cli::flags::Folders,
    cluster::FrontendKind,
    datapath::Inspector,
    reconcile::Tally,
};

#[derive(Serialize)]
pub struct ServiceTraffic {
    name: String,
    /// The first frontend. `frontends` is the number of all of them.
    frontend: String,
    frontends: usize,
    backends: usize,
    /// This changes when one backend replaces another, so that the page explains the Service again.
    fingerprint: u32,
    /// The tiers that new connections go to.
    tiers: Vec<&'static str>,
    connections: BTreeMap<&'static str, u64>,
}

#[derive(Default)]
struct Sum {
    /// The flag puts the ClusterIPs first.
    frontends: BTreeSet<(bool, Address)>,
    backends: BTreeSet<IpAddr>,
    /// How the next hundred connections to each frontend would be counted.
    next_connections: Counts,
    connections: Counts,
}

/// Returns the Services that have a frontend on this node, in order of name.
pub fn read(folders: &Folders) -> anyhow::Result<Vec<ServiceTraffic>> {
    let owners: Vec<Owner> = control::ask(&folders.state_dir, &Request::Owners)?;
    let frontends = Inspector::of_pins(&folders.pin_dir)?.frontends()?;
    let mut sums = BTreeMap::<String, Sum>::new();
    for owner in owners {
        let frontend: Address = bytemuck::cast(owner.frontend);
        let Some((entry, backends)) = frontends.get(&frontend) else { continue };
        let sum = sums.entry(owner.service.to_string()).or_default();
        let earlier = owner.connections.unwrap_or_default();
        sum.connections.by_tier.iter_mut().zip(earlier).for_each(|(sum, count)| *sum += count);
        Tally::add(&mut sum.connections, entry);
        // The entries of other scopes repeat a frontend for outside clients or for loopback.
        if frontend.has_scope(Scope::Inside) {
            sum.frontends.insert((owner.kind != FrontendKind::ClusterIp.name(), frontend));
            sum.backends.extend(backends.addresses.iter().map(Address::ip_addr));
            if entry.count > 0 {
                Tally::add(&mut sum.next_connections, &Frontend { connections: 100, ..*entry });
            }
        }
    }
    let traffic = sums.into_iter().map(|(name, sum)| ServiceTraffic {
        name,
        frontend: sum.frontends.first().map(|(_, at)| at.to_string()).unwrap_or_default(),
        frontends: sum.frontends.len(),
        backends: sum.backends.len(),
        fingerprint: fnv::FnvBuildHasher::default().hash_one(&sum.backends) as u32,
        tiers: sum.next_connections.used_tiers().map(|(tier, _)| tier).collect(),
        connections: sum.connections.used_tiers().collect(),
    });
    Ok(traffic.collect())
}
