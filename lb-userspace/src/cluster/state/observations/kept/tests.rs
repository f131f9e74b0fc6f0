//! Tests of the orders in which the events of an outage can arrive.

use std::time::Duration;

use KeptBecause::{NodeLost, NodeReturned, NodeUnchecked};
use jiff::Timestamp;

use super::*;
use crate::cluster::{Observation, PeerReport, PodId, Readiness};

/// Node `n1` is in this node's pool, and has two pods in one slice.
struct Shop {
    state: State,
    topology: Topology,
    now: Instant,
}

fn node(name: &str, pool: &str, word: &str) -> Node {
    let since = word.strip_prefix("ready").or(word.strip_prefix("settled"));
    let readiness = Readiness {
        is_false: word == "false",
        since: since.map(|second| Timestamp::from_second(second.parse().unwrap()).unwrap()),
        is_settled: word.starts_with("settled"),
    };
    let node = serde_json::json!({
        "name": name, "labels": { "pool": pool }, "addresses": [], "is_leaving": false,
        "is_unreachable": word == "unknown", "readiness": readiness,
    });
    serde_json::from_value(node).unwrap()
}

/// Each pod is ready (`+`), unready (`-`), evicted (`x`) or replaced by an unready one (`n`).
fn slice(pods: &str) -> Slice {
    let endpoints = (1..).zip(pods.chars()).map(|(number, pod)| Endpoint {
        ready: pod == '+',
        terminating: pod == 'x',
        pod: Some(PodId::of(&format!("{number} {}", pod == 'n'))),
        node: Some("n1".into()),
        ..Endpoint::ready_at([10, 244, 1, number].into())
    });
    let endpoints = Vec::from_iter(endpoints);
    let slice =
        serde_json::json!({ "name": "a/s", "service": "a/s", "ports": [], "endpoints": endpoints });
    serde_json::from_value(slice).unwrap()
}

impl Shop {
    fn after(story: &str) -> Self {
        let topology =
            Topology { node: "here".into(), cluster: None, pool_labels: vec!["pool".into()] };
        let mut shop =
            Self { state: State::new("here".into(), None), topology, now: Instant::now() };
        shop.put(Object::Node(node("here", "shop", "settled0").into()));
        "settled0 ++".split(' ').chain(story.split(' ')).for_each(|word| shop.take(word));
        shop
    }

    fn follow(&mut self, event: OutageEvent) {
        self.state.follow_outages(event, &self.topology, self.now, &mut BTreeSet::new());
    }

    fn note(&mut self, observation: Observation) {
        self.state.note(observation, &mut BTreeSet::new());
    }

    fn put(&mut self, object: Object) {
        let changes = [Change::Put(object)];
        self.follow(OutageEvent::Changes(&changes));
        self.state.apply_all(changes, &mut BTreeSet::new());
    }

    /// A word is a state of the Node or of the slice that a watch delivers, or another event.
    fn take(&mut self, word: &str) {
        self.now += Duration::from_millis(1);
        match word.split_once(':').unwrap_or((word, "")) {
            ("read", state) => {
                let node = node("n1", "shop", state);
                self.follow(OutageEvent::NodeRead(&node.name, Some(&node), self.now));
            }
            ("current", _) => self.follow(OutageEvent::Current(self.now)),
            ("online", seconds) => (0..=seconds.parse::<u32>().unwrap() / 10).for_each(|_| {
                let contact = Contact { at: self.now, from_api_server: true, is_proven: true };
                self.follow(OutageEvent::Contact(contact));
                self.now += Duration::from_secs(10);
            }),
            ("offline", seconds) => self.now += Duration::from_secs(seconds.parse().unwrap()),
            ("restart", _) => {
                let saved = serde_json::to_string(self.state.outages()).unwrap();
                self.state.resume_outages(serde_json::from_str(&saved).unwrap());
            }
            ("rebooted", yes) => self.note(Observation::ObjectsPredateReboot(yes == "yes")),
            ("peer", state) => {
                let report = (state == "dead").then_some(PeerReport::Dead);
                self.note(Observation::Peers(vec![("n1".into(), report)]));
            }
            ("elsewhere", state) => self.put(Object::Node(node("n1", "plant", state).into())),
            _ if word.len() == 2 => self.put(Object::Slice(slice(word).into())),
            _ => self.put(Object::Node(node("n1", "shop", word).into())),
        }
    }

    fn first_pod(&self) -> Option<Kept> {
        let slice = &self.state.slices[&Name::from("a/s")];
        self.state.kept(slice, &slice.endpoints[0])
    }
}

#[track_caller]
fn check(stories: &[(&str, Option<KeptBecause>)]) {
    for &(story, because) in stories {
        assert_eq!(Shop::after(story).first_pod().map(|kept| kept.because), because, "{story}");
    }
}

#[test]
fn the_control_planes_mark_is_recognised_whichever_watch_recovers_first() {
    check(&[
        ("unknown --", Some(NodeLost)),
        ("unknown -- ready1", Some(NodeReturned)),
        ("unknown ready1 --", Some(NodeReturned)),
        ("ready1 --", Some(NodeReturned)),
        ("--", Some(NodeUnchecked)),
        ("-- unknown current", Some(NodeLost)),
        ("-- read:unknown", Some(NodeLost)),
        ("-- read:ready1 unknown ready1", Some(NodeReturned)),
        ("-- unknown read:settled0", Some(NodeLost)),
        ("unknown -- settled0", Some(NodeReturned)),
        ("unknown -- ready1 ++ -- read:unknown", Some(NodeLost)),
        ("unknown -- ready1 ++ offline:60 unknown ready2 --", Some(NodeReturned)),
        ("unknown -- restart ready1 restart current", Some(NodeReturned)),
    ]);
}

#[test]
fn the_kubelets_own_mark_keeps_nothing() {
    check(&[
        ("-- read:settled0", None),
        ("-- current", None),
        ("-- restart current", None),
        ("-+ read:settled0 unknown --", None),
        ("false --", None),
        ("false ready1 -- read:ready1", None),
        ("unknown -- false", None),
        ("unknown -- ready1 ++ -- read:ready1", None),
        ("-- ++ unknown ready1 -- read:ready1", None),
        ("unknown ready1 current -- read:ready1", None),
        ("settled1 -- read:settled1", None),
    ]);
}

#[test]
fn a_pod_that_is_new_or_elsewhere_or_may_have_moved_is_not_kept() {
    check(&[
        ("unknown nn", None),
        ("unknown -- nn", None),
        ("elsewhere:settled0 elsewhere:unknown --", None),
        ("rebooted:yes unknown -- rebooted:no", None),
        ("unknown -- rebooted:yes restart rebooted:no", None),
        ("unknown -- peer:dead peer:expired", None),
    ]);
}

#[test]
fn the_time_is_bounded_and_runs_only_while_the_cluster_is_reachable() {
    check(&[
        ("unknown -- online:290", Some(NodeLost)),
        ("unknown -- online:300", None),
        ("unknown -- online:300 ready1", None),
        ("unknown -- online:290 ready1 online:80", Some(NodeReturned)),
        ("unknown -- ready1 online:90", None),
        ("unknown -- ready1 settled1", None),
        ("unknown -- ready1 online:80 offline:3600 online:80", Some(NodeReturned)),
    ]);
}

#[test]
fn a_pod_that_is_evicted_or_passed_over_by_its_kubelet_only_drains() {
    for (story, is_draining) in
        [("unknown --", false), ("unknown -- xx", true), ("unknown -- ready1 -+", true)]
    {
        assert_eq!(Shop::after(story).first_pod().unwrap().is_draining, is_draining, "{story}");
    }
}
