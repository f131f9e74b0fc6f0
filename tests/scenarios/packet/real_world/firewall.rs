//! The node's own firewall applies to each Service connection, as it would under kube-proxy.

use std::{
    io::ErrorKind,
    thread,
    time::{Duration, Instant},
};

use nearside_lab::{Host, eventually_eq};

use super::{Cache, Edge, Flow, Target, is_served};
use crate::TARGET_PORT;

cold_and_warm!(
    a_new_firewall_rule_on_the_port_range_stops_running_flows,
    a_new_firewall_rule_on_the_client_stops_running_flows,
    a_new_firewall_rule_on_the_original_port_stops_running_flows,
);

#[derive(Clone, Copy, Debug, PartialEq)]
enum Rule {
    /// Drops the whole NodePort range in prerouting.
    PortRange,
    /// Drops the outside client in prerouting.
    Client,
    /// Drops in the forward chain by the port before DNAT, as iptables' `--ctorigdstport` does.
    OriginalPort,
}

impl Rule {
    fn add(self, edge: &Edge) {
        let (hook, matches) = match self {
            Self::PortRange => ("prerouting", vec!["th dport 30000-32767".into()]),
            Self::Client => {
                let Host { ipv4, ipv6, .. } = &*edge.outside;
                ("prerouting", vec![format!("ip saddr {ipv4}"), format!("ip6 saddr {ipv6}")])
            }
            Self::OriginalPort => ("forward", vec!["ct original proto-dst 30000-32767".into()]),
        };
        let mut commands = format!(
            "add table inet firewall
            add counter inet firewall dropped
            add chain inet firewall rules {{ type filter hook {hook} priority mangle; }}"
        );
        for (matched, protocol) in matches.iter().flat_map(|m| [(m, "tcp"), (m, "udp")]) {
            commands += &format!(
                "\nadd rule inet firewall rules meta l4proto {protocol} {matched} counter name dropped drop"
            );
        }
        edge.n1.nft(&commands);
    }
}

fn dropped(edge: &Edge) -> u64 {
    edge.n1.nft_counter("inet firewall dropped")
}

#[test]
fn a_firewall_rule_keeps_new_clients_out_wherever_the_backend_is() {
    let edge = Edge::new();
    let _on_the_nodes = [edge.n1.serve(TARGET_PORT), edge.n2.serve(TARGET_PORT)];
    let targets = edge.publish_each(&[&edge.local, &edge.remote, &edge.n1, &edge.n2]);
    for rule in [Rule::PortRange, Rule::Client, Rule::OriginalPort] {
        rule.add(&edge);
        for &target @ Target { frontend, backend } in &targets {
            // Packets for a backend on the node itself never reach the forward chain.
            if rule == Rule::OriginalPort && backend.name == edge.n1.name {
                is_served(&edge.outside, frontend, &[backend]);
                continue;
            }
            let before = dropped(&edge);
            let datagrams = Flow::udp(&edge.outside, target);
            datagrams.send();
            let outcome = edge.outside.connect_within(frontend, Duration::from_millis(50));
            assert_eq!(
                (outcome.map(drop).map_err(|error| error.kind()), datagrams.take_answers()),
                (Err(ErrorKind::TimedOut), String::new()),
                "{rule:?}, with {} at {frontend}",
                backend.name
            );
            // The counter shows that the rule, and nothing else, dropped the packets.
            eventually_eq(|| dropped(&edge) >= before + 2, true);
        }
        edge.n1.nft("delete table inet firewall");
        Flow::check_all(&Flow::to_each(&edge.outside, &targets));
    }
}

/// Keeps the flows busy for `time`, and returns those that got an answer.
fn answered_during(time: Duration, flows: &[Flow]) -> Vec<String> {
    let start = Instant::now();
    let mut is_answered = vec![false; flows.len()];
    while start.elapsed() < time {
        flows.iter().for_each(Flow::send);
        thread::sleep(Duration::from_millis(5));
        for (flow, is_answered) in flows.iter().zip(&mut is_answered) {
            *is_answered |= !flow.take_answers().is_empty();
        }
    }
    let answered = flows.iter().zip(is_answered).filter(|&(_, is_answered)| is_answered);
    answered.map(|(flow, _)| flow.to_string()).collect()
}

fn stops_running_flows(rule: Rule, cache: Cache) {
    let edge = Edge::new();
    let flows = Flow::to_each(&edge.outside, &edge.publish_each(&[&edge.local, &edge.remote]));
    cache.prepare(&edge.n1, || Flow::check_all(&flows));
    rule.add(&edge);
    // A cached flow may continue for two seconds after the rule is added. Other flows must stop at
    // once.
    if cache == Cache::Warm {
        answered_during(Duration::from_secs(2), &flows);
    }
    // This is longer than a cache entry lives, so it would catch a flow that gets through only at
    // times.
    assert_eq!(answered_during(Duration::from_millis(1200), &flows), [""; 0]);
    assert!(dropped(&edge) >= flows.len() as u64);
}

fn a_new_firewall_rule_on_the_port_range_stops_running_flows(cache: Cache) {
    stops_running_flows(Rule::PortRange, cache);
}

fn a_new_firewall_rule_on_the_client_stops_running_flows(cache: Cache) {
    stops_running_flows(Rule::Client, cache);
}

fn a_new_firewall_rule_on_the_original_port_stops_running_flows(cache: Cache) {
    stops_running_flows(Rule::OriginalPort, cache);
}
