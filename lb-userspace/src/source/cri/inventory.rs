//! Turns the runtime's list of sandboxes into pods and their addresses. This file does no I/O.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    net::IpAddr,
};

use super::{
    Names, Pods,
    messages::{PodSandbox, PodSandboxStatus},
};
use crate::cluster::{Name, PodId};

/// How many pods are remembered after their last sandbox was removed. Such pods are reported with
/// no address, so that the agent stops using an endpoint that the cluster still lists.
pub const MAX_GONE: usize = 1024;

enum Network {
    Host,
    Own(Box<[IpAddr]>),
}

#[derive(Default)]
pub struct Inventory {
    /// The network of each sandbox, by sandbox id. It can be cached because a sandbox keeps its
    /// addresses for as long as it is ready.
    networks: BTreeMap<String, Network>,
    present: BTreeSet<PodId>,
    /// The pods whose sandboxes have all been removed, oldest first.
    gone: VecDeque<PodId>,
}

impl Inventory {
    pub fn needs_status(&self, sandbox: &PodSandbox) -> bool {
        match self.networks.get(&sandbox.id) {
            None => true,
            Some(Network::Host) => false,
            // cri-dockerd reports a sandbox as ready before the sandbox has its addresses.
            Some(Network::Own(addresses)) => sandbox.is_ready() && addresses.is_empty(),
        }
    }

    pub fn learn(&mut self, id: &str, status: &PodSandboxStatus) {
        let network = match status.is_on_host_network() {
            true => Network::Host,
            false => Network::Own(status.addresses()),
        };
        self.networks.insert(id.into(), network);
    }

    /// Only ready sandboxes count, since another pod may have a stopped one's address by now.
    pub fn names(&self, sandboxes: &[PodSandbox]) -> Names {
        let mut names = Names::new();
        for PodSandbox { id, metadata, .. } in sandboxes.iter().filter(|sandbox| sandbox.is_ready())
        {
            if let Some(Network::Own(addresses)) = self.networks.get(id) {
                let name = Name::namespaced(&metadata.namespace, &metadata.name);
                names.extend(addresses.iter().map(|&ip| (ip, name.clone())));
            }
        }
        names
    }

    /// Takes a complete list of the sandboxes, and returns each pod's current addresses.
    pub fn pods(&mut self, mut sandboxes: Vec<PodSandbox>) -> Pods {
        // A pod's best sandbox is sorted last, so that it overwrites the others. The attempt number
        // counts before the creation time, because the clock can step back.
        sandboxes.sort_by_key(|s| (s.is_ready(), s.metadata.attempt, s.created_at));
        let mut known = std::mem::take(&mut self.networks);
        let mut pods = Pods::new();
        for sandbox in sandboxes.into_iter().filter(|sandbox| !sandbox.metadata.uid.is_empty()) {
            let pod = PodId::of(&sandbox.metadata.uid);
            let Some(mut network) = known.remove(&sandbox.id) else {
                // A sandbox whose status is unknown may be on the host's network, so it adds no
                // pod. It only clears the addresses of its pod's older sandboxes.
                pods.entry(pod).and_modify(|addresses| *addresses = Box::default());
                continue;
            };
            if let Network::Own(addresses) = &mut network {
                if !sandbox.is_ready() {
                    *addresses = Box::default();
                }
                pods.insert(pod, addresses.clone());
            }
            self.networks.insert(sandbox.id, network);
        }

        self.gone.extend(&self.present);
        self.gone.retain(|pod| !pods.contains_key(pod));
        self.gone.drain(..self.gone.len().saturating_sub(MAX_GONE));
        self.present = pods.keys().copied().collect();
        pods.extend(self.gone.iter().map(|&pod| (pod, Box::default())));
        pods
    }
}
