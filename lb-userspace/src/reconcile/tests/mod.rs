//! Tests of the reconciler against a kernel in memory, which checks itself after every write.

mod kernel;

use std::{
    collections::BTreeMap,
    net::{IpAddr, Ipv6Addr},
    time::Instant,
};

use ipnet::IpNet;
use kernel::{BACKEND_PORT_OFFSET, Shared};
use lb_common::{Address, Protocol, Scope};

use super::{GRACE_PERIOD, Reconciler, desired::Desired};

type Plan = BTreeMap<Address, Desired>;

fn frontend(port: u16, protocol: Protocol) -> Address {
    Address::new(IpAddr::from([10, 96, 0, 1]), port, protocol)
}

/// Returns a frontend with one backend for each host. The backends' port shows which frontend they
/// belong to.
fn desired(frontend: &Address, hosts: impl IntoIterator<Item = u8>) -> Desired {
    let backend = |host| Address {
        protocol: frontend.protocol,
        ..Address::new(
            IpAddr::from([10, 244, 0, host]),
            frontend.port + BACKEND_PORT_OFFSET,
            Protocol::Tcp,
        )
    };
    Desired {
        service_port: 1,
        affinity_seconds: 0,
        backends: hosts.into_iter().map(backend).collect(),
        ..Desired::default()
    }
}

/// Returns a frontend that fits in a shortcut, unless it has no backend.
fn random_plain(address: &Address, random: &mut fastrand::Rng) -> Desired {
    desired(address, (1..4).filter(|_| random.u8(..4) > 0))
}

fn random_with_any_features(address: &Address, random: &mut fastrand::Rng) -> Desired {
    let range = |length| IpNet::new(Ipv6Addr::UNSPECIFIED.into(), length).unwrap().into();
    Desired {
        affinity_seconds: random.u32(..2),
        ranges: (0..random.u8(..3)).map(range).collect(),
        draining: desired(address, (6..8).filter(|_| random.bool())).backends,
        ..desired(address, (1..6).filter(|_| random.bool()))
    }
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

/// Makes random changes while one write in twelve fails and the agent sometimes crashes. The kernel
/// checks after every write that no frontend leads to a wrong backend. Once the failures stop, it
/// must hold exactly what a fresh agent would write. Returns the kernel, for checks of the run's
/// coverage.
fn run_with_failures(
    seed: u64,
    frontends: &[Address],
    steps: usize,
    random_desired: fn(&Address, &mut fastrand::Rng) -> Desired,
) -> Shared {
    // The test harness shows this output only if the test fails.
    println!("seed {seed}");
    // Each agent draws its first backend id from the global generator.
    fastrand::seed(seed);
    let mut random = fastrand::Rng::with_seed(seed);
    let (maps, mut plan) = (Shared::default(), Plan::new());
    maps.kernel().failures = Some(random.fork());
    let mut reconciler = maps.start_agent_with_table();
    // Nothing is due by this time, so the run does not depend on how fast the machine is.
    let start = Instant::now();
    for _ in 0..steps {
        let address = frontends[random.usize(..frontends.len())];
        match random.u8(..5) {
            0 => plan.remove(&address),
            _ => plan.insert(address, random_desired(&address, &mut random)),
        };
        let (mut dirty, mut now) = (vec![address], start);
        match random.u8(..8) {
            0 => (reconciler, dirty) = (maps.start_agent_with_table(), frontends.to_vec()),
            1 | 2 => now = Instant::now() + GRACE_PERIOD,
            _ => {}
        }
        sync(&maps, &mut reconciler, &plan, &dirty, now);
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
    maps
}

#[test]
fn failed_writes_and_crashes_never_show_a_wrong_backend_and_leave_no_garbage() {
    let mut frontends =
        [1, 2].map(|p| [frontend(p, Protocol::Tcp), frontend(p, Protocol::Udp)]).concat();
    frontends.push(frontend(3, Protocol::Tcp).with_scope(Scope::Outside));
    let runs =
        (0..100).map(|seed| run_with_failures(seed, &frontends, 60, random_with_any_features));
    let runs_that_spilled = runs.filter(|maps| maps.kernel().has_spilled).count();
    assert!(runs_that_spilled > 20, "only {runs_that_spilled} runs have used member_spill");
}

#[test]
fn failed_writes_and_crashes_never_leave_a_stale_shortcut_while_the_table_grows() {
    let frontends = Vec::from_iter((1..=32).map(|port| frontend(port, Protocol::Tcp)));
    let runs = (0..6).map(|seed| run_with_failures(seed, &frontends, 100, random_plain));
    let runs_that_grew = runs.filter(|maps| maps.kernel().shortcut_rows() >= 4).count();
    assert!(runs_that_grew > 3, "only {runs_that_grew} runs have doubled the rows twice");
}

#[test]
fn an_unchanged_frontend_is_not_written_and_a_replaced_set_is_deleted_only_after_the_grace_period()
{
    let (maps, web) = (Shared::default(), frontend(80, Protocol::Tcp));
    maps.start_agent().apply(&web, Some(&desired(&web, [1, 2]))).unwrap();
    let writes = maps.kernel().writes;
    let mut reconciler = maps.start_agent();
    reconciler.apply(&web, Some(&desired(&web, [1, 2]))).unwrap();
    assert_eq!(maps.kernel().writes, writes);

    let before = Instant::now();
    reconciler.apply(&web, Some(&desired(&web, [3]))).unwrap();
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
        reconciler.apply(&web, Some(&desired(&web, hosts))).unwrap();
        assert_eq!(maps.kernel().view()[&web], desired(&web, hosts));
    }
    let error = reconciler.apply(&web, Some(&desired(&web, 7..12))).unwrap_err();
    assert!(error.to_string().contains("--max-backends"));
    assert_eq!(maps.kernel().view()[&web].backends, desired(&web, 7..11).backends);
    let writes = maps.kernel().writes;
    assert!(reconciler.apply(&web, Some(&desired(&web, 7..12))).is_err());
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
        let draining = desired(&address, draining.iter().copied()).backends;
        let next = Desired { draining, ..desired(&address, hosts.iter().copied()) };
        reconciler.apply(&address, Some(&next)).unwrap();
        assert_eq!(!reconciler.take_stale().is_empty(), expected, "{address} {next:?}");
    }
}
