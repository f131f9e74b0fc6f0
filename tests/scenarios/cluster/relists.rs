//! The agent's memory while it lists a large cluster again and again.

use std::thread;

use nearside_lab::{ApiProxy, Verdict, at, fleet};

use super::watches::behind_a_proxy;
use crate::VIP;

const SERVICES: usize = 5000;
const RESOURCES: [&str; 2] = ["services", "endpointslices"];

#[test]
#[ignore = "long"]
fn memory_stays_flat_while_5000_services_are_relisted_ten_times() {
    let (mut stage, proxy) = behind_a_proxy();
    thread::scope(|scope| {
        for first in 0..4 {
            let site = &stage.site;
            scope.spawn(move || {
                for number in (first..SERVICES).step_by(4) {
                    site.apply(&fleet::service(number));
                    site.apply(fleet::slice(number, 3, 0));
                }
            });
        }
    });
    stage.node.start_agent(&ApiProxy::FLAGS);
    let started = stage.node.agent_memory("VmRSS");

    let resident = Vec::from_iter((0..10).map(|round| {
        proxy.forget_requests();
        let mut pending = RESOURCES.to_vec();
        proxy.set_rule(move |request| {
            match pending.extract_if(.., |resource| request.watches(resource)).count() {
                0 => Verdict::Pass,
                _ => Verdict::Refuse("410 Gone"),
            }
        });
        proxy.cut();
        for resource in RESOURCES {
            proxy.wait_for_requests(SERVICES / 500, |request| request.lists(resource));
            proxy.wait_for_requests(2, |request| request.watches(resource));
        }
        // Once a later change takes effect, the agent has finished processing the lists.
        let backend = [&stage.b, &stage.a][round % 2];
        stage.site.apply(stage.service.slice(&[backend]));
        stage.client.reaches(at(VIP), &[&backend.name]);
        stage.node.agent_memory("VmRSS")
    }));
    println!("resident MiB: {started:.1} at the start, then {resident:.1?}");
    let most = |rounds: &[f64]| rounds.iter().copied().fold(0.0, f64::max);
    assert!(most(&resident[5..]) < most(&resident[..2]) + 1.0, "{resident:?}");
}
