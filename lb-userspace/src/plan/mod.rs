//! The plan: which backends each frontend gets. A pure function of the cluster state.

mod select;
#[cfg(test)]
mod tests;
mod tiers;

use std::hash::Hasher;

use lb_common::Address;
use select::Selection;

use crate::cluster::{Locality, Port, Problem, Service, Severity, State, Topology};

pub struct Planner {
    pub topology: Topology,
    pub default_locality: Locality,
}

/// The plan for one frontend.
#[derive(Debug, PartialEq)]
pub struct Entry<'a> {
    pub frontend: Address,
    pub service: &'a Service,
    pub port: &'a Port,
    pub selection: Selection<'a>,
    /// Other Services that claim this frontend and do not get it.
    pub outranked: Vec<&'a Service>,
}

impl Planner {
    /// `None` if no Service claims the frontend.
    pub fn entry<'a>(&'a self, state: &'a State, frontend: &Address) -> Option<Entry<'a>> {
        let mut claimants: Vec<&Service> = state.claimants(frontend).collect();
        claimants.sort_by_key(|service| (service.created.unwrap_or(i64::MAX), &service.name));
        let (&service, outranked) = claimants.split_first()?;
        let (_, port) = service.frontends().find(|(claimed, _)| claimed == frontend)?;
        Some(Entry {
            frontend: *frontend,
            service,
            port,
            selection: select::select(self, state, service, port, frontend),
            outranked: outranked.to_vec(),
        })
    }

    /// The whole plan, by Service and then by frontend.
    pub fn entries<'a>(&'a self, state: &'a State) -> Vec<Entry<'a>> {
        let mut entries: Vec<_> =
            state.frontends().filter_map(|frontend| self.entry(state, &frontend)).collect();
        entries.sort_by_key(|entry| (&entry.service.name, entry.frontend));
        entries
    }

    /// A mistyped node name leaves every near tier empty, which is otherwise hard to see.
    pub fn unknown_node(&self, state: &State) -> Option<Problem> {
        let name = &self.topology.node;
        let unknown = state.node(name.as_str()).is_none();
        unknown.then(|| Problem {
            severity: Severity::Warning,
            file: None,
            object: Some(format!("Node {name}")),
            field: None,
            message: "not found, so this node is a pool of one and has no zone".into(),
        })
    }
}

impl Entry<'_> {
    /// Stands for the Service port in one address family, and stays the same across restarts.
    /// A collision is harmless, because a remembered backend is checked before it is used.
    pub fn service_port_id(&self) -> u64 {
        let mut hasher = fnv::FnvHasher::default();
        hasher.write(self.service.name.as_str().as_bytes());
        hasher.write(&self.port.number.to_be_bytes());
        hasher.write(&[self.frontend.protocol, self.frontend.is_ipv4().into()]);
        hasher.finish()
    }

    pub fn problems(&self) -> impl Iterator<Item = Problem> {
        self.outranked.iter().map(|service| Problem {
            severity: Severity::Error,
            file: service.file.clone(),
            object: Some(format!("Service {}", service.name)),
            field: Some("spec.clusterIP".into()),
            message: format!("{} belongs to Service {}", self.frontend, self.service.name),
        })
    }
}
