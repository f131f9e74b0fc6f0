//! Which Service gets a frontend that several claim, and which claims are never granted.

use std::net::IpAddr;

use ipnet::IpNet;
use lb_common::{Address, Scope};

use super::{Planner, access, endpoints};
use crate::cluster::{
    API_SERVICE, Claim, FrontendKind, Kind, Problem, Service, Severity, Slice, State, Tier,
};

pub fn winner<'a>(planner: &Planner, state: &'a State, frontend: &Address) -> Option<Claim<'a>> {
    let granted =
        eligible(planner, state, frontend).filter(|claim| refusal(planner, state, claim).is_none());
    granted.min_by_key(|claim| (claim.kind, claim.service.age_order()))
}

pub fn problems(planner: &Planner, state: &State, frontend: &Address) -> Vec<Problem> {
    if !frontend.has_scope(Scope::Inside) {
        return Vec::new();
    }
    let owner = winner(planner, state, frontend).map(|claim| claim.service);
    let problems = eligible(planner, state, frontend).filter_map(|claim| {
        let (severity, field, message) = match owner {
            Some(owner) if owner.name == claim.service.name || is_import_of(&claim, owner) => {
                let (field, message) = needs_the_cluster_name(planner, &claim)?;
                (Severity::Warning, field, message.into())
            }
            Some(owner) => {
                (Severity::Error, field(&claim), format!("{frontend} belongs to {}", owner.title()))
            }
            None => {
                let why = refusal(planner, state, &claim)?;
                (Severity::Error, field(&claim), format!("{frontend} {why}"))
            }
        };
        Some(Problem {
            severity,
            field: Some(field.into()),
            ..Problem::of_service(claim.service, message)
        })
    });
    let mut problems: Vec<_> = problems.collect();
    problems.sort_by(|a, b| a.object.cmp(&b.object));
    problems.dedup();
    problems
}

/// Without `--cluster-name`, every imported endpoint counts as another cluster's.
fn needs_the_cluster_name(
    planner: &Planner,
    claim: &Claim,
) -> Option<(&'static str, &'static str)> {
    if claim.kind != FrontendKind::Import || planner.topology.cluster.is_some() {
        return None;
    }
    if claim.service.internal_local {
        return Some(("spec.internalTrafficPolicy", "no endpoint is local without --cluster-name"));
    }
    let (_, locality) = claim.service.locality.as_ref()?;
    let message = "the tier cluster is empty without --cluster-name";
    locality.tiers().contains(&Tier::Cluster).then_some(("metadata.annotations", message))
}

fn field(claim: &Claim) -> &'static str {
    match claim.kind {
        FrontendKind::ClusterIp => "spec.clusterIP",
        FrontendKind::NodePort | FrontendKind::Headless => "spec.ports",
        FrontendKind::Import => "spec.ips",
        FrontendKind::LoadBalancer => "status.loadBalancer.ingress",
        FrontendKind::ExternalIp if claim.is_annotated() => {
            "metadata.annotations.nearside/addresses"
        }
        FrontendKind::ExternalIp => "spec.externalIPs",
    }
}

/// Some controllers give a ServiceImport the address of a Service that they derive from it.
fn is_import_of(claim: &Claim, service: &Service) -> bool {
    claim.kind == FrontendKind::Import
        && service.kind() == Kind::Service
        && claim.service.name.parts().0 == service.name.parts().0
}

/// The ServiceImport that a Service is derived from, when both claim the same frontend.
pub fn import_behind<'a>(state: &'a State, derived: &Claim) -> Option<&'a Service> {
    let imports = state.claims_on(&derived.frontend).filter(|c| is_import_of(c, derived.service));
    // An import may also have the exported Service's own address, and must not change that Service.
    let shares_a_slice = |import: &&Service| {
        state.slices_of(&import.name).any(|slice| slice.service == derived.service.name)
    };
    imports.map(|claim| claim.service).filter(shares_a_slice).min_by_key(|import| &import.name)
}

fn eligible<'a>(
    planner: &Planner,
    state: &'a State,
    frontend: &Address,
) -> impl Iterator<Item = Claim<'a>> {
    let ip = frontend.ip_addr();
    let has_node_ports = ip.is_unspecified() || allows(&planner.node_port_ranges, ip);
    // A headless frontend ends when its pod moves, since another pod may get the old address.
    let is_still_there = move |claim: &Claim| {
        let mut endpoints = endpoints::of_frontend(state, claim.service, &claim.frontend)
            .flat_map(|(_, endpoints)| endpoints);
        endpoints.all(|endpoint| state.address_of(endpoint) == Some(ip))
    };
    state.claims_on(frontend).filter(move |claim| {
        planner.left_out_by(state, claim.service).is_none()
            && (claim.kind != FrontendKind::NodePort || has_node_ports)
            && !(claim.kind.is_at_an_outside_address() && planner.is_another_pools(state, ip))
            && (claim.kind != FrontendKind::Headless || is_still_there(claim))
    })
}

/// Says why a claim is never granted, if so. Anyone who may write a Service can list any address
/// in it, and so could otherwise take over traffic to a ClusterIP or to the API server.
fn refusal(planner: &Planner, state: &State, claim: &Claim) -> Option<&'static str> {
    let (frontend, ip) = (claim.frontend, claim.frontend.ip_addr());
    let has_port = |slice: &Slice| {
        slice.ports.iter().any(|port| Address::new(ip, port.number, port.protocol) == frontend)
    };
    let is_api_server = || {
        state.slices_of(&API_SERVICE.into()).any(|slice| {
            slice.endpoints.iter().any(|endpoint| endpoint.ip == ip) && has_port(slice)
        })
    };
    match claim.kind {
        FrontendKind::ClusterIp | FrontendKind::NodePort => None,
        _ if state.cluster_ip_owners(ip).any(|owner| !is_import_of(claim, owner)) => {
            Some("is at a ClusterIP")
        }
        // Traffic that another Service sends to this backend would be translated a second time.
        FrontendKind::Headless if state.slices_at(ip).any(has_port) => {
            Some("is a Service's backend")
        }
        _ => is_api_server()
            .then_some("is the API server's")
            .or_else(|| access::refusal(planner, state, claim)),
    }
}

fn allows(ranges: &[IpNet], ip: IpAddr) -> bool {
    ranges.is_empty() || ranges.iter().any(|range| range.contains(&ip))
}
