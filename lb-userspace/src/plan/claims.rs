//! Which Service gets a frontend that several claim, and which claims are never granted.

use std::net::IpAddr;

use ipnet::IpNet;
use lb_common::Address;

use super::Planner;
use crate::cluster::{API_SERVICE, Claim, FrontendKind, Problem, Severity, State};

pub fn winner<'a>(planner: &Planner, state: &'a State, frontend: &Address) -> Option<Claim<'a>> {
    let granted =
        ours(planner, state, frontend).filter(|claim| bar(planner, state, claim).is_none());
    granted.min_by_key(|claim| {
        (claim.kind, claim.service.created.unwrap_or(i64::MAX), &claim.service.name)
    })
}

pub fn problems(planner: &Planner, state: &State, frontend: &Address) -> Vec<Problem> {
    if frontend.scope != Address::INSIDE {
        return Vec::new();
    }
    let owner = winner(planner, state, frontend).map(|claim| &claim.service.name);
    let losers = ours(planner, state, frontend).filter(|claim| Some(&claim.service.name) != owner);
    let problems = losers.filter_map(|claim| {
        let why = owner.map(|owner| format!("belongs to Service {owner}"));
        let why = why.or(bar(planner, state, &claim).map(String::from))?;
        let field = match claim.kind {
            FrontendKind::ClusterIp => "spec.clusterIP",
            FrontendKind::NodePort => "spec.ports",
            FrontendKind::LoadBalancer => "status.loadBalancer.ingress",
            FrontendKind::ExternalIp => "spec.externalIPs",
        };
        Some(Problem {
            severity: Severity::Error,
            file: claim.service.file.clone(),
            object: Some(format!("Service {}", claim.service.name)),
            field: Some(field.into()),
            message: format!("{frontend} {why}"),
        })
    });
    let mut problems: Vec<_> = problems.collect();
    problems.sort_by(|a, b| a.object.cmp(&b.object));
    problems
}

fn ours<'a>(
    planner: &Planner,
    state: &'a State,
    frontend: &Address,
) -> impl Iterator<Item = Claim<'a>> {
    let ip = frontend.ip_addr();
    let has_node_ports = ip.is_unspecified() || allows(&planner.node_port_ranges, ip);
    state.claims_on(frontend).filter(move |claim| {
        planner.left_out_by(state, claim.service).is_none()
            && (claim.kind != FrontendKind::NodePort || has_node_ports)
    })
}

/// Anyone who may write a Service can list any address, so some are kept out of reach.
fn bar(planner: &Planner, state: &State, claim: &Claim) -> Option<&'static str> {
    let (frontend, ip) = (claim.frontend, claim.frontend.ip_addr());
    let is_api_server = || {
        state.slices_of(&API_SERVICE.into()).any(|slice| {
            slice.endpoints.iter().any(|endpoint| endpoint.ip == ip)
                && slice
                    .ports
                    .iter()
                    .any(|port| Address::new(ip, port.number, port.protocol) == frontend)
        })
    };
    match claim.kind {
        FrontendKind::ClusterIp | FrontendKind::NodePort => None,
        FrontendKind::ExternalIp if !allows(&planner.external_ip_ranges, ip) => {
            Some("is outside --external-ip-ranges")
        }
        _ if state.is_cluster_ip(ip) => Some("is at a ClusterIP"),
        _ => is_api_server().then_some("is the API server's"),
    }
}

fn allows(ranges: &[IpNet], ip: IpAddr) -> bool {
    ranges.is_empty() || ranges.iter().any(|range| range.contains(&ip))
}
