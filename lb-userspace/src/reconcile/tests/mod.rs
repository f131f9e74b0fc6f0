//! Tests of the reconciler against a kernel in memory, which checks itself after every write.

mod kernel;

use std::{
    collections::BTreeMap,
    io,
    net::{IpAddr, Ipv6Addr},
    time::Instant,
};

use ipnet::IpNet;
use kernel::{BACKEND_PORT_OFFSET, Shared};
use lb_common::{Address, Protocol, Scope};

use super::{
    GRACE_PERIOD, Reconciler,
    desired::{Backends, Desired},
};
use crate::plan::reduced;

type Plan = BTreeMap<Address, Desired>;

fn frontend(port: u16, protocol: Protocol) -> Address {
    Address::new(IpAddr::from([10, 96, 0, 1]), port, protocol)
}

/// Returns one backend for each host. The backends' port shows which frontends they belong to.
fn backends(frontend: &Address, hosts: impl IntoIterator<Item = u8>) -> Vec<Address> {
    let port = frontend.port + BACKEND_PORT_OFFSET;
    let backend =
        |host| Address { port, ..frontend.with_scope(Scope::Inside).at([10, 244, 0, host].into()) };
    hosts.into_iter().map(backend).collect()
}

fn desired_with(
    frontend: &Address,
    affinity_seconds: u32,
    active: impl IntoIterator<Item = u8>,
    draining: impl IntoIterator<Item = u8>,
) -> Desired {
    let backends = Backends {
        service_port: u64::from(frontend.port) << 8 | u64::from(frontend.protocol),
        needs_members: Backends::are_remembered(frontend, affinity_seconds),
        active: backends(frontend, active),
        draining: backends(frontend, draining),
        ..Backends::default()
    };
    Desired { backends: backends.into(), affinity_seconds, ..Desired::default() }
}

fn desired(frontend: &Address, hosts: impl IntoIterator<Item = u8>) -> Desired {
    desired_with(frontend, 0, hosts, [])
}

fn random_with_any_features(address: &Address, random: &mut fastrand::Rng) -> Desired {
    let range = |length| IpNet::new(Ipv6Addr::UNSPECIFIED.into(), length).unwrap().into();
    let affinity_seconds = u32::from(random.u8(..4) == 0);
    let (active, rest): (Vec<_>, Vec<_>) = (1..10).partition(|_| random.u8(..5) < 3);
    // The kernel shows the draining backends only among the members.
    let is_shown = Backends::are_remembered(address, affinity_seconds);
    let draining = Vec::from_iter(rest.into_iter().filter(|_| is_shown && random.bool()));
    Desired {
        ranges: (0..random.u8(..3)).map(range).collect(),
        ..desired_with(address, affinity_seconds, active, draining)
    }
}

fn with_shares(desired: Desired, shares: Vec<u32>, is_hashed: bool) -> Desired {
    let is_hashed = is_hashed && desired.backends.active.len() > 1;
    let backends = Backends { shares: reduced(shares), is_hashed, ..(*desired.backends).clone() };
    Desired { backends: backends.into(), ..desired }
}

fn random_with_shares(address: &Address, random: &mut fastrand::Rng) -> Desired {
    let mut desired = random_with_any_features(address, random);
    let backends = std::rc::Rc::make_mut(&mut desired.backends);
    backends.paused = backends.draining.iter().copied().filter(|_| random.bool()).collect();
    let shares = backends.active.iter().map(|_| 1 + u32::from(random.u8(..4) == 0)).collect();
    with_shares(desired, shares, false)
}

/// Writes one frontend, and deletes nothing that is still in its grace period.
fn apply(
    reconciler: &mut Reconciler<Shared>,
    address: Address,
    desired: Desired,
) -> io::Result<()> {
    let outcome = reconciler.sync(&[(address, Some(desired))], true, Instant::now() - GRACE_PERIOD);
    outcome.frontends.into_iter().try_for_each(|(_, outcome)| outcome)
}

/// Writes the plan of the `dirty` frontends as the applier does. Returns whether all writes
/// succeeded.
fn sync(
    maps: &Shared,
    reconciler: &mut Reconciler<Shared>,
    plan: &Plan,
    dirty: &[Address],
    now: Instant,
) -> bool {
    let changes = Vec::from_iter(dirty.iter().map(|f| (*f, plan.get(f).cloned())));
    let outcome = reconciler.sync(&changes, true, now);
    let has_written_table = outcome.table.is_some_and(|table| table.is_ok());
    maps.kernel().expects_all_ids = has_written_table;
    has_written_table
        && outcome.collection.is_ok()
        && outcome.frontends.iter().all(|(_, outcome)| outcome.is_ok())
}

/// Writes the whole plan, and lets enough time pass for the replaced sets and then their ids to go.
fn converge(maps: &Shared, reconciler: &mut Reconciler<Shared>, plan: &Plan, all: &[Address]) {
    for dirty in [all, &[], &[]] {
        assert!(sync(maps, reconciler, plan, dirty, Instant::now() + GRACE_PERIOD));
    }
}

/// Makes random changes while the agent sometimes crashes, and with `has_failures` one write in
/// twelve fails. The kernel checks after every write that no frontend leads to a wrong backend.
/// Once the failures stop, the kernel must hold exactly what a fresh agent would write.
fn run_random_changes(
    seed: u64,
    frontends: &[Address],
    has_failures: bool,
    random_desired: fn(&Address, &mut fastrand::Rng) -> Desired,
) {
    // The test harness shows this output only if the test fails.
    println!("seed {seed}");
    // Each agent draws its first backend id from the global generator.
    fastrand::seed(seed);
    let mut random = fastrand::Rng::with_seed(seed);
    let (maps, mut plan) = (Shared::default(), Plan::new());
    maps.kernel().failures = has_failures.then(|| random.fork());
    let mut reconciler = maps.start_agent_with_table();
    // Nothing is due by this time, so the run does not depend on how fast the machine is.
    let start = Instant::now();
    for _ in 0..60 {
        let address = frontends[random.usize(..frontends.len())];
        // Most changes affect all frontends of a Service port, as a change of a slice does.
        let affects_all = random.u8(..4) > 0;
        let is_affected = |other: &&Address| {
            **other == address
                || affects_all && (other.port, other.protocol) == (address.port, address.protocol)
        };
        let (mut dirty, mut now) =
            (Vec::from_iter(frontends.iter().filter(is_affected).copied()), start);
        let new = (random.u8(..8) > 0).then(|| random_desired(&address, &mut random));
        for &frontend in &dirty {
            match &new {
                Some(new) => plan.insert(frontend, new.clone()),
                None => plan.remove(&frontend),
            };
        }
        match random.u8(..8) {
            0 => (reconciler, dirty) = (maps.start_agent_with_table(), frontends.to_vec()),
            1 | 2 => now = Instant::now() + GRACE_PERIOD,
            _ => {}
        }
        sync(&maps, &mut reconciler, &plan, &dirty, now);
        assert!(has_failures || maps.kernel().view() == plan, "seed {seed}");
    }

    maps.kernel().failures = None;
    for plan in [plan, Plan::new()] {
        converge(&maps, &mut reconciler, &plan, frontends);
        let fresh = Shared::default();
        converge(&fresh, &mut fresh.start_agent_with_table(), &plan, frontends);
        assert_eq!(maps.kernel().view(), plan, "seed {seed}");
        assert_eq!(maps.kernel().sizes(), fresh.kernel().sizes(), "seed {seed}");
        assert_eq!(
            maps.kernel().untagged_backends(),
            fresh.kernel().untagged_backends(),
            "seed {seed}"
        );
    }
}

/// Two Service ports, each with three frontends that can share a set.
fn sharing_frontends() -> Vec<Address> {
    let ports = [frontend(1, Protocol::Tcp), frontend(1, Protocol::Udp)].into_iter();
    let external = |port: Address| port.at([192, 0, 2, 1].into());
    ports
        .flat_map(|port| [port, external(port), external(port).with_scope(Scope::Outside)])
        .collect()
}

#[test]
fn no_pick_fails_at_any_instant_of_a_change() {
    for seed in 0..30 {
        run_random_changes(seed, &sharing_frontends(), false, random_with_any_features);
    }
}

#[test]
fn shares_survive_changes_in_place_failed_writes_and_crashes() {
    for seed in 0..24 {
        run_random_changes(seed, &sharing_frontends(), seed % 2 == 0, random_with_shares);
    }
}

#[test]
fn a_crash_between_a_slot_and_its_hash_table_is_mended_by_the_next_agent() {
    let (maps, web) = (Shared::default(), frontend(80, Protocol::Tcp));
    let hashed = |hosts| with_shares(desired(&web, hosts), Vec::new(), true);
    apply(&mut maps.start_agent(), web, hashed(1..=6)).unwrap();
    let (key, _) = maps.kernel().backends.pop_first().unwrap();
    let slot = lb_common::CheckedBackend::new(key.set, &backends(&web, [7])[0]);
    maps.kernel().backends.insert(key, slot);
    apply(&mut maps.start_agent(), web, hashed(2..=7)).unwrap();
    assert_eq!(maps.kernel().view()[&web], hashed(2..=7));
}

#[test]
fn ports_share_a_table_and_a_new_weight_rewrites_no_slot_of_a_large_set() {
    let (maps, ports) = (Shared::default(), [80, 81].map(|port| frontend(port, Protocol::Tcp)));
    let writes_for = |first_share| {
        let (mut reconciler, before) = (maps.start_agent(), maps.kernel().writes);
        for port in ports {
            let shares = [vec![first_share], vec![100; 199]].concat();
            let wanted = with_shares(desired(&port, 1..=200), shares, false);
            apply(&mut reconciler, port, wanted.clone()).unwrap();
            assert_eq!(maps.kernel().view()[&port], wanted);
        }
        maps.kernel().writes - before
    };
    writes_for(5);
    assert_eq!(writes_for(5), 0);
    assert_eq!(writes_for(6), 4 + 2, "four chunks and two frontends");
}

#[test]
fn a_frontend_whose_table_does_not_fit_still_gets_its_new_backends() {
    let (maps, web) = (Shared::default(), frontend(80, Protocol::Tcp));
    maps.kernel().chunk_capacity = Some(2);
    let mut reconciler = maps.start_agent();
    for share in 2..6 {
        apply(&mut reconciler, web, with_shares(desired(&web, [1, 2]), vec![1, share], false))
            .unwrap();
    }
    let error = apply(&mut reconciler, web, with_shares(desired(&web, [3, 4]), Vec::new(), true));
    assert!(error.unwrap_err().to_string().contains("--max-backends"));
    assert_eq!(maps.kernel().view()[&web], desired(&web, [3, 4]));
}

#[test]
fn a_truncated_set_keeps_the_backends_with_the_largest_shares() {
    let web = frontend(80, Protocol::Tcp);
    let all = with_shares(desired(&web, 1..=4), vec![1, 40, 5, 20], false);
    let kept = with_shares(desired(&web, [2, 4]), vec![2, 1], false);
    assert_eq!(all.backends.truncated(2), *kept.backends);
}

#[test]
fn frontends_share_a_set_and_a_change_writes_only_what_has_changed() {
    let (maps, dns) = (Shared::default(), frontend(53, Protocol::Udp));
    let frontends = Vec::from_iter((1..=3).map(|host| dns.at([192, 0, 2, host].into())));
    let mut reconciler = maps.start_agent();
    let mut writes_for = |hosts: &dyn Fn(&u8) -> bool, is_restarted: bool| {
        if is_restarted {
            reconciler = maps.start_agent();
        }
        let plan =
            Plan::from_iter(frontends.iter().map(|f| (*f, desired(f, (1..=40).filter(hosts)))));
        let before = maps.kernel().writes;
        assert!(sync(&maps, &mut reconciler, &plan, &frontends, Instant::now()));
        maps.kernel().expects_all_ids = false;
        assert_eq!(maps.kernel().view(), plan);
        assert_eq!(maps.kernel().backends.len(), (1..=40).filter(hosts).count());
        maps.kernel().writes - before
    };
    writes_for(&|_| true, false);
    // Each change writes one or two slots, the member, and the three counts.
    assert_eq!(writes_for(&|&host| host != 7, false), 6);
    assert_eq!(writes_for(&|_| true, true), 5);
}

#[test]
fn failed_writes_and_crashes_never_show_a_wrong_backend_and_leave_no_garbage() {
    let frontends = sharing_frontends();
    for seed in 0..100 {
        run_random_changes(seed, &frontends, true, random_with_any_features);
    }
}

#[test]
fn an_unchanged_frontend_is_not_written_and_a_replaced_set_is_deleted_only_after_the_grace_period()
{
    let (maps, web) = (Shared::default(), frontend(80, Protocol::Tcp));
    apply(&mut maps.start_agent(), web, desired(&web, [1, 2])).unwrap();
    let writes = maps.kernel().writes;
    let mut reconciler = maps.start_agent();
    apply(&mut reconciler, web, desired(&web, [1, 2])).unwrap();
    assert_eq!(maps.kernel().writes, writes);

    let before = Instant::now();
    apply(&mut reconciler, web, desired(&web, [3])).unwrap();
    reconciler.collect(before).unwrap();
    assert_eq!(maps.kernel().backends.len(), 3);
    reconciler.collect(reconciler.next_collection().unwrap()).unwrap();
    assert_eq!(maps.kernel().backends.len(), 1);
}

#[test]
fn a_full_map_serves_what_fits_and_keeps_no_stale_backend() {
    let (maps, web) = (Shared::default(), frontend(80, Protocol::Tcp));
    maps.kernel().backend_capacity = Some(4);
    let mut reconciler = maps.start_agent();
    for hosts in [[1, 2, 3], [4, 5, 6]] {
        apply(&mut reconciler, web, desired(&web, hosts)).unwrap();
        assert_eq!(maps.kernel().view()[&web], desired(&web, hosts));
    }
    let error = apply(&mut reconciler, web, desired(&web, 7..12)).unwrap_err();
    assert!(error.to_string().contains("--max-backends"));
    assert_eq!(maps.kernel().view()[&web].backends, desired(&web, 7..11).backends);
    let writes = maps.kernel().writes;
    assert!(apply(&mut reconciler, web, desired(&web, 7..12)).is_err());
    assert_eq!(maps.kernel().writes, writes, "a retry that gains nothing writes nothing");
}

#[test]
fn a_sweep_of_flows_is_requested_only_when_a_flow_could_be_stale() {
    let mut reconciler = Shared::default().start_agent();
    assert!(
        reconciler.take_stale().covers_everything,
        "anything may have happened before the start"
    );
    let (tcp, udp) = (frontend(53, Protocol::Tcp), frontend(53, Protocol::Udp));
    let steps: [(_, &[u8], &[u8], _); 10] = [
        (tcp, &[1], &[], true),
        (tcp, &[1, 2], &[], false),
        (tcp, &[2], &[], true),
        (udp, &[], &[], true),
        (udp, &[1], &[], true),
        (udp, &[1, 2], &[], false),
        (udp, &[2, 3], &[], true),
        (udp, &[3], &[2], false),
        (udp, &[3], &[], true),
        (udp, &[], &[], true),
    ];
    for (address, hosts, draining, expected) in steps {
        let next = desired_with(&address, 0, hosts.iter().copied(), draining.iter().copied());
        apply(&mut reconciler, address, next.clone()).unwrap();
        assert_eq!(!reconciler.take_stale().is_empty(), expected, "{address} {next:?}");
    }
}

#[test]
fn a_recent_syn_is_swept_even_if_its_frontends_count_has_been_taken_since() {
    let (maps, web) = (Shared::default(), frontend(80, Protocol::Tcp));
    let mut reconciler = maps.start_agent_with_table();
    let mut is_swept = |hosts: &[u8], outside_pool| {
        let next = Desired { outside_pool, ..desired(&web, hosts.iter().copied()) };
        apply(&mut reconciler, web, next).unwrap();
        !reconciler.take_stale().is_empty()
    };
    is_swept(&[1], 0);
    maps.kernel().connections.insert(web, 1);
    assert!(!is_swept(&[1, 2, 3], 5000) && maps.kernel().connections.is_empty());
    assert!(is_swept(&[2, 3], 5000));
    assert!(!is_swept(&[3], 5000));
}
