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
        zone: None,
        hints: None,
    }
}

#[test]
fn a_pod_is_where_the_runtime_says_and_never_at_another_pods_address() {
    let mut state = State::new("here".into(), Some("home".into()));
    let pods =
        [("moved", &[ip(2)][..]), ("stopped", &[])].map(|(uid, ips)| (PodId::of(uid), ips.into()));
    state.note(Finding::Pods(Some(pods.into())), &mut BTreeSet::new());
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
        let before_and_after_a_reboot = [false, true].map(|has_rebooted| {
            state.note(Finding::Rebooted(has_rebooted), &mut BTreeSet::new());
            state.address_of(&endpoint)
        });
        assert_eq!(before_and_after_a_reboot, found.map(|host| host.map(ip)), "{endpoint:?}");
    }
}

#[test]
fn corrections_stand_in_for_the_runtime_until_the_cluster_lists_another_address() {
    let (mut state, touched) =
        (State::new("here".into(), Some("home".into())), &mut BTreeSet::new());
    let at = |host| endpoint(ip(host), Some(PodId::of("a")), "here");
    let slice = Slice {
        imported: None,
        is_headless: false,
        name: "ns/a".into(),
        service: "ns/a".into(),
        ports: [].into(),
        endpoints: [at(1)].into(),
    };
    state.apply(Change::Put(Object::Slice(slice.into())), touched);
    state.note(Finding::Pods(Some([(PodId::of("a"), [ip(2)].into())].into())), touched);
    state.note(Finding::Corrections(state.corrections()), touched);
    state.note(Finding::Pods(None), touched);
    assert_eq!([1, 3].map(|host| state.address_of(&at(host))), [Some(ip(2)), Some(ip(3))]);

    let backend = |host| Address::new(ip(host), 80, Protocol::Tcp);
    for (ejected, left) in [(4, &[5][..]), (5, &[4, 5])] {
        state.note(Finding::Ejected(backend(ejected), true), touched);
        let mut set = [1, 4, 5].map(backend).into();
        state.sift(&mut set);
        assert_eq!(set, Vec::from_iter(left.iter().copied().map(backend)));
    }
}
