use super::*;
use crate::peers::MAX_SUMMARY_BYTES;

fn second(number: i64) -> Timestamp {
    Timestamp::from_second(number).unwrap()
}

/// A pool of healthy nodes from `n1` on, as `n1` sees it after `change` has edited each summary.
fn pool(size: usize, change: impl Fn(usize, &mut Summary)) -> Facts {
    let nodes = (1..=size).map(|number| {
        let mut node = Member::new(&format!("n{number}"), PeerState::Alive);
        let mut summary = Summary { healthy: true, ..Summary::default() };
        change(number, &mut summary);
        node.set_summary(summary);
        node
    });
    Facts { node: "n1".into(), nodes: nodes.collect(), ..Facts::default() }
}

fn headlines(facts: Facts) -> Vec<String> {
    Overview::of(facts).findings.into_iter().map(|finding| finding.text).collect()
}

fn ejection(backend: usize, node: &str, cause: &str) -> Ejection {
    let (backend, node) = (format!("b{backend}"), Some(node.into()));
    Ejection { backend, node, cause: cause.into(), ..Ejection::default() }
}

#[test]
fn a_healthy_pool_and_a_peer_of_release_0_1_0_give_no_finding() {
    let mut facts = pool(2, |_, _| {});
    facts.nodes.push(Member { health: Health::Running, ..Member::new("old", PeerState::Alive) });
    assert_eq!(headlines(facts), [""; 0]);
}

#[test]
fn a_dead_node_comes_before_its_effects_and_hides_its_ejected_pods() {
    let mut facts = pool(2, |_, summary| {
        summary.ejections = vec![ejection(1, "n3", "no answer")];
        (summary.outages, summary.lost_peers) = (vec!["a/till".into()], vec!["n3".into()]);
    });
    facts.nodes.push(Member::new("n3", PeerState::Dead));
    assert_eq!(
        headlines(facts),
        ["Node n3 has been down", "Service a/till has lost its last backend"]
    );
}

#[test]
fn a_node_that_has_lost_all_of_its_peers_suspects_itself() {
    let mut facts = pool(1, |_, _| {});
    facts.nodes.extend(["n2", "n3"].map(|name| Member::new(name, PeerState::Dead)));
    assert_eq!(headlines(facts), ["Node n1 has been cut off from all 2 of its peers"]);
}

#[test]
fn a_lost_uplink_is_one_line_above_any_number_of_ejections() {
    let offline_up_to = |last| {
        headlines(pool(6, |number, summary| {
            let offline = Offline { since: Some(second(1)), error: None };
            summary.offline = (number <= last).then_some(offline);
            summary.ejections = (0..50).map(|n| ejection(n, "cloud", "no answer")).collect();
        }))
    };
    let lines = offline_up_to(6);
    assert_eq!(
        [&lines[0], &lines[4]],
        ["The whole pool has been offline", "47 more backends are out"]
    );
    assert_eq!(lines.len(), 5);
    assert_eq!(offline_up_to(1)[0], "Node n1 has been offline");
    assert_eq!(offline_up_to(2)[0], "Nodes n1 and n2 have been offline");
    assert_eq!(offline_up_to(5)[0], "Nodes n1, n2, n3 and 2 more have been offline");
}

#[test]
fn an_ejection_has_the_cause_that_its_own_node_gives() {
    let overview = Overview::of(pool(3, |number, summary| {
        let cause = if number == 2 { "it hangs" } else { "it cannot be reached" };
        summary.ejections = vec![ejection(1, "n2", cause)];
    }));
    let [finding] = &overview.findings[..] else { panic!("{:?}", overview.findings) };
    assert_eq!(finding.detail, "It hangs. Seen by n1, n2 and n3.");
}

#[test]
fn a_link_that_is_broken_between_two_other_nodes_is_found() {
    let facts =
        pool(3, |number, summary| summary.lost_peers.extend((number == 2).then(|| "n3".into())));
    assert_eq!(headlines(facts), ["Node n3 is not heard by n2"]);
}

#[test]
fn the_nodes_reports_of_one_incident_are_merged_and_those_of_two_are_not() {
    let overview = Overview::of(pool(3, |number, summary| {
        let (since, until) = [(100, 200), (102, 203), (10, 20)][number - 1];
        summary.incidents =
            vec![Event { since: second(since), until: Some(second(until)), ..Event::default() }];
    }));
    let merged =
        overview.incidents.iter().map(|e| (e.item.since.as_second(), e.reported_by.join(",")));
    assert_eq!(Vec::from_iter(merged), [(100, "n1,n2".into()), (10, "n3".into())]);
}

#[test]
fn a_summary_of_any_size_fits_in_an_answer_and_keeps_its_counts() {
    let long = vec!["\u{1}".repeat(500); 1000];
    let summary =
        Summary { ejected: 1000, warnings: long.clone(), outages: long, ..Summary::default() };
    let bytes = summary.encode();
    assert!(bytes.len() <= MAX_SUMMARY_BYTES);
    let summary = Summary::decode(&bytes, second(0)).unwrap();
    assert!(summary.ejected == 1000 && !summary.outages.is_empty());
}

#[test]
fn another_releases_summary_is_read_by_this_nodes_clock() {
    let text = br#"{"time": "1970-01-01T00:01:40Z", "later": [1],
        "offline": {"since": "1970-01-01T00:00:40Z"},
        "incidents": [{"kind": "later", "since": "1970-01-01T00:01:30Z"}]}"#;
    let times = |now| {
        let summary = Summary::decode(text, second(now)).unwrap();
        [summary.offline.unwrap().since.unwrap(), summary.incidents[0].since].map(|t| t.as_second())
    };
    assert_eq!([times(101), times(1_000_100)], [[40, 90], [1_000_040, 1_000_090]]);
    assert_eq!(Summary::decode(b"", second(0)), None);
}
