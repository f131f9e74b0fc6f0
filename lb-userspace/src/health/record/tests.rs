use lb_common::{Address, Protocol};

use super::{Layer::*, *};
use crate::{
    cluster::HealthCheck,
    health::dial::{PROBE_TIMEOUT, Request},
};

const CONNECTS: Finding = finding(Request::Handshake, Reply::Answers);
const REFUSES: Finding = finding(Request::Handshake, Reply::Refuses);
const SILENT: Finding = finding(Request::Handshake, Reply::Silent);
const SERVES: Finding = finding(Request::Http, Reply::Answers);
const HANGS: Finding = finding(Request::Http, Reply::Hangs);
const FAILS: Finding = finding(Request::Http, Reply::Fails);
const NEVER: (u32, Layer) = (0, Transport);

const fn finding(request: Request, reply: Reply) -> Finding {
    Finding { request, reply, status: None }
}

/// Drives a record with simulated clients and probes, one millisecond at a time.
struct Simulation {
    record: Health,
    now: Instant,
    probes: u32,
}

impl Simulation {
    fn new(is_local: bool, check: Check) -> Self {
        let address = Address::new([10, 0, 0, 1].into(), 80, Protocol::Tcp);
        let record = Health::new(Target { address, is_local, check, ..Target::default() });
        Self { record, now: Instant::now(), probes: 0 }
    }

    /// Runs with every probe ending in `finding`. While the backend is in use, a client fails every
    /// `failing` milliseconds and one succeeds every `succeeding`, each at its layer. Returns for
    /// how many milliseconds the backend was ejected.
    fn run(
        &mut self,
        duration_ms: u32,
        finding: Finding,
        failing: (u32, Layer),
        succeeding: (u32, Layer),
    ) -> u32 {
        let mut ejected_ms = 0;
        for tick in 1..=duration_ms {
            self.now += Duration::from_millis(1);
            if self.record.is_ejected() {
                ejected_ms += 1;
            } else if tick.is_multiple_of(succeeding.0) {
                self.record.client_succeeded(succeeding.1);
            } else if tick.is_multiple_of(failing.0) {
                self.record.client_failed(failing.1, self.now);
            }
            if let Some(probe) = self.record.advance(self.now) {
                self.probes += 1;
                let has_connected = finding.request != Request::Handshake;
                if has_connected {
                    self.record.client_succeeded(Transport);
                }
                let is_shallow = has_connected && probe.depth == Depth::Reach;
                self.record.probe_ended(
                    probe.number,
                    if is_shallow { CONNECTS } else { finding },
                    self.now,
                );
            }
        }
        ejected_ms
    }
}

#[test]
fn a_dead_backend_stays_ejected_until_the_first_probe_that_passes() {
    for (is_local, longest_wait) in [(true, 1000), (false, 5000)] {
        let mut simulation = Simulation::new(is_local, Check::Plain);
        simulation.run(60_000, CONNECTS, NEVER, (10, Transport));
        assert_eq!(
            simulation.probes,
            u32::from(!is_local),
            "only a remote backend needs a policy check"
        );
        assert!(simulation.run(50_000, REFUSES, (10, Transport), NEVER) > 50_000 - 150);
        assert!(simulation.run(10_000, CONNECTS, NEVER, (10, Transport)) <= longest_wait);
        assert_eq!(simulation.record.next_step(simulation.now), None);
    }
}

#[test]
fn a_failing_client_costs_a_healthy_backend_one_probe_a_second() {
    let mut simulation = Simulation::new(true, Check::Plain);
    assert_eq!(simulation.run(10_000, CONNECTS, (1, Transport), NEVER), 0);
    assert!(simulation.probes <= 10);
}

#[test]
fn a_client_that_is_blocked_cannot_eject_a_backend_that_a_slow_client_reaches() {
    for proven in [None, Some(Transport)] {
        let mut simulation = Simulation::new(false, Check::Plain);
        simulation.record.proven = proven;
        let mut run = || {
            // The trials of `Outages` are what ends the ejection of an unreachable backend.
            simulation.record.expire();
            simulation.run(60_000, SILENT, (10, Transport), (701, Transport))
        };
        let ejected_ms = [(); 4].map(|()| run());
        assert_eq!(ejected_ms[3], 0, "{proven:?}");
    }
}

#[test]
fn a_remote_ejection_soon_expires_if_no_probe_has_ever_passed_and_the_node_answers() {
    for finding in [REFUSES, SILENT] {
        let mut simulation = Simulation::new(false, Check::Plain);
        assert!(simulation.run(200, finding, (10, Transport), NEVER) > 0);
        simulation.record.node_seen_at = Some(simulation.now);
        assert!(simulation.run(10_000, finding, NEVER, NEVER) <= 3000);
        assert_eq!(simulation.record.next_step(simulation.now), None);
    }
}

#[test]
fn a_backend_of_an_unreachable_site_is_probed_less_and_less_and_never_expires() {
    let mut simulation = Simulation::new(false, Check::Plain);
    simulation.record.outage_size = 30;
    assert!(simulation.run(1_000_000, SILENT, (10, Transport), NEVER) > 1_000_000 - 150);
    assert!(simulation.probes < 60, "{}", simulation.probes);
}

#[test]
fn a_fault_of_this_node_ejects_nothing() {
    let unknown = finding(Request::Handshake, Reply::Unknown);
    assert_eq!(Simulation::new(true, Check::Plain).run(10_000, unknown, (10, Transport), NEVER), 0);
}

#[test]
fn clients_overrule_a_probe_only_at_their_own_layer() {
    for (finding, success, stays) in
        [(HANGS, Transport, false), (HANGS, Application, true), (FAILS, Application, false)]
    {
        let mut simulation = Simulation::new(true, Check::Http);
        simulation.record.routine_interval = Some(Duration::from_secs(2));
        simulation.run(3000, SERVES, NEVER, NEVER);
        for _ in 0..20 {
            simulation.now += Duration::from_secs(1);
            if let Some(probe) = simulation.record.advance(simulation.now) {
                simulation.record.client_succeeded(success);
                simulation.record.probe_ended(probe.number, finding, simulation.now);
            }
            assert!(!stays || simulation.record.ejection().is_none());
        }
        assert_eq!(simulation.record.ejection().is_some(), !stays, "{finding:?} and {success:?}");
    }
}

#[test]
fn one_bad_status_ejects_nothing_and_two_do() {
    let mut simulation = Simulation::new(true, Check::Http);
    simulation.record.target.declared = Some(HealthCheck::read("http:/").unwrap().into());
    simulation.record.routine_interval = Some(Duration::from_secs(2));
    assert_eq!(
        simulation.run(500, FAILS, NEVER, NEVER) + simulation.run(10_000, SERVES, NEVER, NEVER),
        0
    );
    assert!(simulation.run(900_000, FAILS, NEVER, NEVER) > 900_000 - 3100);
}

#[test]
fn a_server_that_has_never_answered_an_inferred_probe_is_not_ejected_for_good() {
    let mut simulation = Simulation::new(true, Check::GuessedHttp);
    simulation.record.routine_interval = Some(Duration::from_secs(2));
    assert_eq!(simulation.run(10_000, HANGS, NEVER, NEVER), 0);
    assert!(simulation.run(2000, HANGS, (10, Application), NEVER) > 0);
    assert!(simulation.run(600_000, HANGS, NEVER, NEVER) <= 30_000);
}

#[test]
fn a_neighbours_failure_ejects_a_silent_backend_unless_a_policy_explains_its_silence() {
    for (finding, is_node_seen, is_ejected) in
        [(SILENT, false, true), (SILENT, true, false), (REFUSES, false, false)]
    {
        let mut simulation = Simulation::new(false, Check::Plain);
        simulation.record.node_seen_at =
            is_node_seen.then(|| simulation.now + Duration::from_secs(1));
        simulation.record.sweep(Cause::SameService);
        assert_eq!(simulation.run(1000, finding, NEVER, NEVER) > 0, is_ejected);
    }
}

#[test]
fn an_answer_that_comes_after_the_probes_timeout_keeps_a_slow_server_in_use() {
    let mut simulation = Simulation::new(true, Check::Http);
    simulation.record.routine_interval = Some(Duration::from_secs(2));
    assert_eq!(simulation.run(500, HANGS, NEVER, NEVER), 0);
    assert!(simulation.record.client_succeeded(Application));
    let probe = simulation.record.advance(simulation.now + PROBE_INTERVAL).unwrap();
    assert_eq!((probe.timeout, simulation.record.is_ejected()), (2 * PROBE_TIMEOUT, false));
}

#[test]
fn a_suspect_whose_replies_go_unseen_is_ejected_only_after_a_patient_probe() {
    let mut simulation = Simulation::new(true, Check::Http);
    simulation.record.routine_interval = Some(Duration::from_secs(2));
    assert_eq!(simulation.run(500, HANGS, NEVER, NEVER), 0);
    simulation.record.set_unwatched(true);
    let later = simulation.now + 2 * PROBE_INTERVAL;
    let probe = simulation.record.advance(later).unwrap();
    assert_eq!((probe.timeout, simulation.record.ejection()), (2 * PROBE_TIMEOUT, None));
    simulation.record.set_unwatched(true);
    simulation.record.probe_ended(probe.number, HANGS, later + probe.timeout);
    simulation.record.advance(later + probe.timeout);
    assert!(simulation.record.ejection().is_some());
}

#[test]
fn the_ejection_of_a_kept_backend_never_expires() {
    for finding in [REFUSES, SILENT] {
        let mut simulation = Simulation::new(false, Check::Plain);
        simulation.record.is_kept = true;
        assert!(simulation.run(200, finding, (10, Transport), NEVER) > 0);
        simulation.record.node_seen_at = Some(simulation.now);
        simulation.record.expire();
        assert_eq!(simulation.run(100_000, finding, NEVER, NEVER), 100_000);
        assert!(simulation.run(5000, CONNECTS, NEVER, NEVER) < 5000);
    }
}

#[test]
fn a_kept_backend_whose_node_dies_later_is_ejected_with_no_client_involved() {
    let mut simulation = Simulation::new(false, Check::Plain);
    (simulation.record.is_kept, simulation.record.is_in_doubt) = (true, true);
    assert_eq!(simulation.run(30_000, CONNECTS, NEVER, NEVER), 0);
    assert!(simulation.run(11_000, SILENT, NEVER, NEVER) > 0);
}

#[test]
fn a_remote_tcp_port_speaks_for_the_udp_port_beside_it_only_once_it_has_answered() {
    for (is_local, has_answered) in [(false, false), (false, true), (true, false)] {
        let address = Address::new([10, 0, 0, 1].into(), 514, Protocol::Udp);
        let target = Target { address, is_local, tcp_port: Some(80), ..Target::default() };
        let mut record = Health { has_tcp_port_answered: has_answered, ..Health::new(target) };
        record.sweep(Cause::SameService);
        let probe = record.advance(Instant::now()).unwrap();
        assert_eq!(probe.target.tcp_port.is_some(), is_local || has_answered);
    }
}

#[test]
fn an_expired_ejection_is_a_probation_until_a_client_succeeds() {
    let mut simulation = Simulation::new(false, Check::Plain);
    simulation.run(200, REFUSES, (10, Transport), NEVER);
    simulation.run(10_000, REFUSES, NEVER, NEVER);
    assert!(!simulation.record.is_ejected() && simulation.record.is_on_probation());
    simulation.record.client_succeeded(Transport);
    assert!(!simulation.record.is_on_probation());
}

#[test]
fn a_hanging_inferred_routine_probe_only_degrades_until_a_client_stalls() {
    for client_stalls in [false, true] {
        let mut simulation = Simulation::new(true, Check::Http);
        simulation.record.routine_interval = Some(Duration::from_secs(2));
        simulation.run(3000, SERVES, NEVER, NEVER);
        assert_eq!(simulation.run(60_000, HANGS, NEVER, NEVER), 0);
        assert!(simulation.record.is_degraded());
        match client_stalls {
            true => simulation.record.client_failed(Application, simulation.now),
            false => _ = simulation.record.client_succeeded(Application),
        }
        assert_eq!(simulation.run(1600, HANGS, NEVER, NEVER), 0, "the server may only be slow");
        assert_eq!(simulation.run(60_000, HANGS, NEVER, NEVER) > 59_000, client_stalls);
        assert!(!simulation.record.is_degraded());
    }
}

#[test]
fn a_server_that_ignores_the_probes_request_is_out_and_back_as_fast_as_any_other() {
    for (down, failing) in [(REFUSES, Transport), (SILENT, Transport), (SILENT, Application)] {
        let ignores = finding(Request::Dns, Reply::Hangs);
        let mut simulation = Simulation::new(true, Check::Dns);
        simulation.run(10_000, ignores, (10, Application), (101, Application));
        assert!(simulation.record.vetoes.of_requests > 1);
        assert!(simulation.run(5000, down, (10, failing), NEVER) > 3900, "{down:?}");
        assert!(simulation.run(10_000, ignores, NEVER, (10, Application)) <= 1000, "{down:?}");
    }
}

#[test]
fn an_overloaded_http_server_stays_when_it_drops_handshakes_but_not_when_it_refuses() {
    for (finding, stays) in [(SILENT, true), (REFUSES, false)] {
        let mut simulation = Simulation::new(true, Check::Http);
        simulation.run(10_000, HANGS, (10, Application), (101, Application));
        assert_eq!(simulation.run(5000, finding, (10, Transport), NEVER) == 0, stays);
    }
}

#[test]
fn a_request_that_the_server_may_ignore_does_not_delay_the_probe_after_a_refusal() {
    let mut simulation = Simulation::new(true, Check::Dns);
    simulation.record.routine_interval = Some(Duration::from_secs(2));
    let (record, now) = (&mut simulation.record, simulation.now);
    let routine = record.advance(now).unwrap();
    record.client_failed(Transport, now);
    let handshake = record.advance(now).unwrap();
    assert_eq!([routine.depth, handshake.depth], [Depth::Full, Depth::Reach]);
    record.probe_ended(routine.number, Request::Dns.ended(Reply::Answers), now);
    record.probe_ended(handshake.number, REFUSES, now);
    record.advance(now);
    assert!(record.is_ejected());
}

#[test]
fn a_success_from_before_a_hang_does_not_delay_the_ejection() {
    let mut simulation = Simulation::new(true, Check::Http);
    simulation.record.recheck();
    let (record, now) = (&mut simulation.record, simulation.now);
    let overruled = record.advance(now).unwrap();
    record.client_succeeded(Application);
    record.client_failed(Application, now);
    let fresh = record.advance(now).expect("the suspect gets a probe of its own");
    for probe in [overruled, fresh] {
        record.probe_ended(probe.number, HANGS, now + PROBE_TIMEOUT);
    }
    record.advance(now + Duration::from_secs(2));
    assert!(record.is_ejected());
}

#[test]
fn clients_that_stall_and_succeed_by_turns_do_not_restart_a_suspects_probe() {
    let mut simulation = Simulation::new(true, Check::Http);
    simulation.record.recheck();
    let (record, now) = (&mut simulation.record, simulation.now);
    record.advance(now).unwrap();
    let probes = (0..10).filter_map(|_| {
        record.client_succeeded(Application);
        record.client_failed(Application, now);
        record.advance(now)
    });
    assert_eq!(probes.count(), 1);
}
