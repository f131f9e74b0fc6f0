//! Tests of how observations overrule the addresses that the cluster lists.

use lb_common::Protocol;

use super::*;
use crate::cluster::{Change, Object, Slice};

fn ip(host: u8) -> IpAddr {
    IpAddr::from([10, 244, 0, host])
}

fn endpoint(ip: IpAddr, pod: Option<PodId>, node: &str) -> Endpoint {
    Endpoint {
        is_foreign: false,
        ip,
        pod,
        node: Some(node.into()),
        ready: true,
        draining: false,
        terminating: false,
        zone: None,
        hints: None,
    }
}

#[test]
fn a_pod_is_where_the_runtime_says_and_never_at_another_pods_address() {
    let mut state = State::new("here".into(), Some("home".into()));
    let pods =
        [("moved", &[ip(2)][..]), ("stopped", &[])].map(|(uid, ips)| (PodId::of(uid), ips.into()));
    state.note(Observation::Pods(Some(pods.into())), &mut BTreeSet::new());
    for (pod, node, listed, found) in [
        (Some(PodId::of("moved")), "here", 1, [Some(2), Some(2)]),
        (Some(PodId::of("stopped")), "here", 1, [None, None]),
        (Some(PodId::of("new")), "here", 1, [Some(1), None]),
        (Some(PodId::of("ousted")), "here", 2, [None, None]),
        (Some(PodId::UNKNOWN), "here", 2, [Some(2), None]),
        (Some(PodId::of("moved")), "n1", 1, [Some(1), None]),
        (None, "here", 2, [Some(2), Some(2)]),
    ] {
        let endpoint = endpoint(ip(listed), pod, node);
        let before_and_after_a_reboot = [false, true].map(|predates_reboot| {
            state.note(Observation::ObjectsPredateReboot(predates_reboot), &mut BTreeSet::new());
            state.address_of(&endpoint)
        });
        assert_eq!(before_and_after_a_reboot, found.map(|host| host.map(ip)), "{endpoint:?}");
    }
}

#[test]
fn overrides_replace_the_runtime_until_the_cluster_lists_another_address() {
    let (mut state, dirty) = (State::new("here".into(), Some("home".into())), &mut BTreeSet::new());
    let at = |host| endpoint(ip(host), Some(PodId::of("a")), "here");
    let slice = Slice {
        weight: Default::default(),
        imported: None,
        is_headless: false,
        is_fqdn: false,
        name: "ns/a".into(),
        service: "ns/a".into(),
        ports: [].into(),
        endpoints: [at(1)].into(),
    };
    state.apply(Change::Put(Object::Slice(slice.into())), dirty);
    state.note(Observation::Pods(Some([(PodId::of("a"), [ip(2)].into())].into())), dirty);
    state.note(Observation::PodIpOverrides(state.pod_ip_overrides().0), dirty);
    state.note(Observation::Pods(None), dirty);
    assert_eq!([1, 3].map(|host| state.address_of(&at(host))), [Some(ip(2)), Some(ip(3))]);

    let backend = |host| Address::new(ip(host), 80, Protocol::Tcp);
    for (ejected, left) in [(4, &[5][..]), (5, &[4, 5])] {
        state.note(Observation::Ejected(backend(ejected), true), dirty);
        let mut set = [1, 4, 5].map(backend).into();
        state.retain_valid(&mut set, &PodIpOverrides::new());
        assert_eq!(set, Vec::from_iter(left.iter().copied().map(backend)));
    }
}

#[test]
fn a_peers_report_applies_only_to_the_endpoints_on_its_own_node() {
    let mut state = State::new("here".into(), None);
    let pods =
        [("moved", &[ip(2)][..]), ("stopped", &[])].map(|(uid, ips)| (PodId::of(uid), ips.into()));
    let ejected = [((ip(2), 80).into(), Protocol::Tcp)].into();
    let report = PodReport { pods: pods.into(), excludes_unlisted_pods: false, ejected };
    let reports = [
        ("n1", PeerReport::Received(report.clone().into())),
        (
            "rebooted",
            PeerReport::Received(PodReport { excludes_unlisted_pods: true, ..report }.into()),
        ),
        ("dead", PeerReport::Dead),
        ("awaited", PeerReport::Awaited { may_have_rebooted: true }),
    ];
    state.note(
        Observation::Peers(reports.map(|(node, report)| (node.into(), Some(report))).into()),
        &mut BTreeSet::new(),
    );
    for (uid, node, listed, found) in [
        ("moved", "n1", 1, Some(2)),
        ("stopped", "n1", 1, None),
        ("new", "n1", 1, Some(1)),
        ("ousted", "n1", 2, None),
        ("new", "rebooted", 1, None),
        ("moved", "dead", 1, None),
        ("moved", "awaited", 1, None),
        ("moved", "n2", 1, Some(1)),
        ("ousted", "n2", 2, Some(2)),
        ("moved", "here", 1, Some(1)),
    ] {
        let endpoint = endpoint(ip(listed), Some(PodId::of(uid)), node);
        assert_eq!(state.address_of(&endpoint), found.map(ip), "{uid} on {node}");
    }
    let probed = Address::new(ip(2), 80, Protocol::Tcp);
    let is_out = |node| state.is_ejected_by_its_node(&endpoint(ip(2), None, node), &probed);
    assert_eq!(["n1", "dead", "n2", "here"].map(is_out), [true, true, false, false]);
}

#[test]
fn an_inherited_set_keeps_an_overridden_address_while_its_pod_is_there() {
    let swapped = |a, b| -> PodIpOverrides {
        let of = |uid, host| listed(PodId::of(uid), &endpoint(ip(host), None, "here"));
        [(of("a", 1), octets(ip(a))), (of("b", 2), octets(ip(b)))].into()
    };
    let backend = |host| Address::new(ip(host), 80, Protocol::Tcp);
    for (now, left) in [(swapped(2, 7), &[2, 7][..]), (swapped(2, 8), &[2]), (swapped(7, 2), &[])] {
        let (mut state, mut set) = (State::new("here".into(), None), [2, 7].map(backend).into());
        state.note(Observation::PodIpOverrides(now), &mut BTreeSet::new());
        state.retain_valid(&mut set, &swapped(2, 7));
        assert_eq!(set, Vec::from_iter(left.iter().copied().map(backend)));
    }
}

#[test]
fn a_report_leaves_out_addresses_that_its_receivers_would_refuse() {
    let mut state = State::new("here".into(), None);
    let ips = ["127.0.0.1", "fe80::1", "::ffff:10.244.0.1"].map(|ip| ip.parse().unwrap());
    state
        .note(Observation::Pods(Some([(PodId::of("a"), ips.into())].into())), &mut BTreeSet::new());
    assert_eq!(*state.report().pods[&PodId::of("a")], [ip(1)]);
}

#[test]
fn a_peers_pod_is_used_at_its_first_routable_address_or_not_at_all() {
    let parse = |ip: &str| ip.parse::<IpAddr>().unwrap();
    for (listed, claimed, used) in [
        ("10.244.0.1", "169.254.1.1 255.255.255.255 127.0.0.1 0.0.0.0 224.0.0.1", None),
        ("fd00::1", "fe80::1 ::1 :: ff02::1 ::ffff:127.0.0.1 ::ffff:10.244.0.5", None),
        ("fd00::1", "fe80::1 fd00::5", Some("fd00::5")),
        ("10.244.0.1", "169.254.1.1 fd00::5 10.244.0.5", Some("10.244.0.5")),
    ] {
        let mut state = State::new("here".into(), None);
        let pods = [(PodId::of("a"), claimed.split(' ').map(parse).collect())].into();
        let report = PeerReport::Received(PodReport { pods, ..PodReport::default() }.into());
        state.note(Observation::Peers(vec![("n1".into(), Some(report))]), &mut BTreeSet::new());
        let endpoint = endpoint(parse(listed), Some(PodId::of("a")), "n1");
        assert_eq!(state.address_of(&endpoint), used.map(parse), "{claimed}");
    }
}
