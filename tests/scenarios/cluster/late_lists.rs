//! An agent that starts while part of the cluster state is slow to arrive.

use std::time::Duration;

use nearside_lab::{ApiProxy, Host, Verdict, at, node, repeat_during};

use super::watches::behind_a_proxy;
use crate::{TARGET_PORT, VIP};

/// Runs `work` while `client` keeps connecting to `VIP`, where only the `allowed` backends may
/// answer.
fn under_load(client: &Host, allowed: &[&str], work: impl FnOnce()) {
    let ask = || {
        let answer = client.ask(at(VIP)).expect("no request fails");
        assert!(allowed.contains(&answer.as_str()), "{answer} answered");
    };
    repeat_during(Duration::ZERO, [ask], |_| work());
}

#[test]
fn no_request_fails_while_a_restarted_agent_waits_for_a_second_slice() {
    let (mut stage, proxy) = behind_a_proxy();
    // The first slice alone would refuse every request.
    stage.site.apply(stage.service.slice(&[&stage.b]).named("second"));
    stage.site.apply(stage.service.slice(&[]));
    stage.client.reaches(at(VIP), &["b"]);

    // With this limit the first page holds `kubernetes` and the Service's first slices, and the
    // second page, which is held back, has `second`.
    proxy.set_rule(|request| {
        request.set_parameter("limit", "3");
        match request.lists("endpointslices") && request.target.contains("continue=") {
            true => Verdict::Hold,
            false => Verdict::Pass,
        }
    });
    under_load(&stage.client, &["a", "b"], || {
        drop(stage.node.take_agent());
        proxy.forget_requests();
        stage.node.launch_agent(stage.node.agent_command().args(ApiProxy::FLAGS));
        proxy.wait_for_requests(1, |request| request.target.contains("continue="));
        proxy.wait_for_requests(6, |request| request.is_watch());
        stage.client.reaches(at(VIP), &["b"]);

        proxy.pass_all();
        stage.site.apply(stage.service.slice(&[&stage.a]));
        stage.client.reaches(at(VIP), &["a", "b"]);
    });
}

#[test]
fn no_request_leaves_a_strict_pool_while_node_labels_arrive_after_the_slices() {
    let (mut stage, proxy) = behind_a_proxy();
    let [near, far] = ["near", "far"].map(|name| stage.site.bare_node(name));
    let _servers = [&near, &far].map(|node| node.serve(TARGET_PORT));
    stage.site.apply(node("near", &[("nearside/pool", "shop")]));
    stage.site.apply(node("far", &[("nearside/pool", "plant")]));
    stage.site.apply(&stage.service.clone().annotated("nearside/locality", "pool"));
    stage.site.apply(stage.service.slice(&[&near, &far]));
    stage.client.reaches(at(VIP), &["near"]);

    let hold = |part: &'static str| {
        proxy.set_rule(move |request| {
            match request.lists("nodes") && request.target.contains(part) {
                true => Verdict::Hold,
                false => Verdict::Pass,
            }
        });
    };
    under_load(&stage.client, &["near", "a"], || {
        drop(stage.node.take_agent());
        proxy.forget_requests();
        hold("fieldSelector");
        stage.node.launch_agent(stage.node.agent_command().args(ApiProxy::FLAGS));
        proxy.wait_for_requests(1, |request| request.watches("endpointslices"));
        proxy.wait_for_requests(1, |request| request.watches("services"));
        stage.client.reaches(at(VIP), &["near"]);

        // This Node's labels arrive first, and those of the rest of its pool later.
        hold("labelSelector");
        proxy.wait_for_requests(1, |request| request.watches("nodes"));
        stage.client.reaches(at(VIP), &["near"]);

        proxy.pass_all();
        stage.site.apply(stage.service.slice(&[&stage.a, &near, &far]));
        stage.client.reaches(at(VIP), &["a", "near"]);
    });
}
