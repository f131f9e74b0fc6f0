//! Which clients a frontend applies to, and which of those it admits.
//!
//! Whoever may write a Service can list any address in it. So an address takes traffic from pods
//! and the host only if the operator has allowed it, and never takes a port from the host.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::IpNet;
use lb_common::{Address, Protocol, Scope};

use super::Planner;
use crate::cluster::{Claim, FrontendKind, State};

/// Whose traffic a frontend takes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Reach {
    All,
    /// Only packets that the network has led to this node. Pods and the host reach whatever really
    /// has the address.
    OnlyOutside,
    /// The address is this node's own, so a socket of the host that listens on the port comes
    /// first.
    UnlessHostListens,
}

pub fn reach(planner: &Planner, state: &State, claim: &Claim, frontend: &Address) -> Reach {
    let ip = frontend.ip_addr();
    // Only the main entry needs a limit, because outside clients pass it before they get to their
    // own entry.
    if !frontend.has_scope(Scope::Inside) || !has_a_chosen_address(claim) {
        Reach::All
    } else if is_own(state, claim) {
        if frontend.has_protocol(Protocol::Sctp) { Reach::All } else { Reach::UnlessHostListens }
    } else if state.is_at_a_node(claim) {
        Reach::OnlyOutside
    } else if is_allowed(planner, claim) || state.pool_ips(claim.service).contains(&ip) {
        Reach::All
    } else if claim.kind == FrontendKind::ExternalIp || lists_nodes(state, claim) {
        Reach::OnlyOutside
    } else {
        Reach::All
    }
}

/// Says why no client at all is served at the claim's address, if so.
pub fn refusal(planner: &Planner, state: &State, claim: &Claim) -> Option<&'static str> {
    let ip = claim.frontend.ip_addr();
    let is_the_pools = || state.pool_addresses().usable().contains(&ip);
    // A ClusterSetIP outranks a LoadBalancer address, so it could take any Service's port there.
    let is_given = |other: Claim| state.pool_ips(other.service).contains(&ip);
    if claim.kind == FrontendKind::Import
        && (is_the_pools() || state.claims_on(&claim.frontend).any(is_given))
    {
        return Some("is at one of the pool's addresses");
    }
    if !has_a_chosen_address(claim) || is_allowed(planner, claim) {
        return None;
    }
    let is_an_external_ip = || claim.service.external.iter().any(|e| e.external_ips.has(ip));
    if claim.kind == FrontendKind::ExternalIp && is_the_pools() {
        Some("is at one of the pool's addresses; ask for it with loadBalancerClass: nearside/pool")
    } else if claim.kind == FrontendKind::ExternalIp && !planner.external_ip_ranges.is_empty() {
        Some("is outside --external-ip-ranges")
    } else if claim.is_annotated() && !is_an_external_ip() {
        Some("is ignored, as neither --external-ip-ranges nor --announce-ranges covers it")
    } else if claim.port.protocol == Protocol::Sctp && is_own(state, claim) {
        // Neither BPF nor nftables can look up an SCTP listener.
        Some(
            "may be a port of this node's own; to serve it, list the address in --external-ip-ranges",
        )
    } else {
        None
    }
}

/// The ranges that the frontend's clients must be in. An empty list admits every client.
pub fn source_ranges(claim: &Claim, frontend: &Address) -> Vec<IpNet> {
    let is_guarded = claim.kind == FrontendKind::LoadBalancer || claim.is_annotated();
    let listed = match &claim.service.external {
        Some(external) if is_guarded && frontend.has_scope(Scope::Inside) => {
            &*external.source_ranges
        }
        _ => &[],
    };
    let in_family = listed.iter().filter(|range| range.addr().is_ipv4() == frontend.is_ipv4());
    let mut ranges = Vec::from_iter(in_family.copied());
    // If only the other family is listed, a range that holds no client keeps this one closed.
    if ranges.is_empty() && !listed.is_empty() {
        let nobody: IpAddr = if frontend.is_ipv4() {
            Ipv4Addr::UNSPECIFIED.into()
        } else {
            Ipv6Addr::UNSPECIFIED.into()
        };
        ranges.push(nobody.into());
    }
    ranges
}

/// Whether the object's writer chose the address, and not the API server or this node.
fn has_a_chosen_address(claim: &Claim) -> bool {
    use FrontendKind::{ExternalIp, Import, LoadBalancer};
    matches!(claim.kind, ExternalIp | LoadBalancer | Import)
}

/// Whether the operator has allowed the address, by a flag or by writing it in a manifest.
fn is_allowed(planner: &Planner, claim: &Claim) -> bool {
    let covers = |ranges: &[IpNet]| ranges.iter().any(|r| r.contains(&claim.frontend.ip_addr()));
    match &planner.external_ip_ranges[..] {
        [] => claim.service.file.is_some() || covers(&planner.announce_ranges),
        ranges => covers(ranges),
    }
}

fn own_node_addresses(state: &State) -> &[IpAddr] {
    state.node(state.own_node().as_str()).map_or(&[], |node| &node.addresses)
}

fn is_own(state: &State, claim: &Claim) -> bool {
    let (ip, listed) = (claim.frontend.ip_addr(), own_node_addresses(state));
    // kube-vip puts a LoadBalancer's address on a device. That address is the Service's alone, even
    // at port 22, and the Node does not list it.
    let may_be_a_balancers = claim.kind == FrontendKind::LoadBalancer && !listed.is_empty();
    listed.contains(&ip) || state.addresses().contains(&ip) && !may_be_a_balancers
}

/// Whether the LoadBalancer's status lists this Node, as k3s's ServiceLB writes it. Its other
/// addresses are then other Nodes', most of which the agent does not watch.
fn lists_nodes(state: &State, claim: &Claim) -> bool {
    let is_listed = |&ip| claim.service.external.iter().any(|e| e.load_balancer_ips.has(ip));
    own_node_addresses(state).iter().any(is_listed)
}
