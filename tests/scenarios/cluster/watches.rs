//! Watches that are cut, refused or left hanging.

use std::fs;

use nearside_lab::{ApiProxy, ApiRequest, ApiServer, Site, Verdict, at};
use serde_json::{Value, json};

use crate::{Stage, VIP};

/// The agent has one watch each for Services, ServiceCIDRs, slices, its Node and the weighted
/// Nodes, and one per pool label.
const WATCHES: usize = 9;

/// Returns a stage whose agent watches through an API proxy, with pod A as the backend.
pub fn behind_a_proxy() -> (Stage, ApiProxy) {
    let mut stage = Stage::on(Site::with_api_server());
    let proxy = ApiProxy::start(&stage.site);
    stage.node.start_agent(&ApiProxy::FLAGS);
    stage.set_backends(&[&stage.a]);
    proxy.wait_for_requests(WATCHES, ApiRequest::is_watch);
    proxy.forget_requests();
    (stage, proxy)
}

#[test]
fn a_slice_deleted_while_the_watch_is_cut_is_gone_after_a_resume_and_after_a_410() {
    let (stage, proxy) = behind_a_proxy();
    let second = || stage.service.slice(&[&stage.b]).named("second");
    let delete_unseen = || {
        stage.site.apply(second());
        stage.client.reaches(at(VIP), &["a", "b"]);
        proxy.set_rule(|_| Verdict::Hold);
        proxy.cut();
        stage.site.delete(second());
        stage.client.reaches(at(VIP), &["a", "b"]);
    };

    delete_unseen();
    proxy.pass_all();
    stage.client.reaches(at(VIP), &["a"]);
    assert_eq!(proxy.count(|request| !request.is_watch()), 0, "nothing is listed again");

    delete_unseen();
    // A restarted API server has no earlier events, so it answers the resumed watch with 410.
    stage.site.api_server().stop();
    stage.site.api_server().resume(&stage.site.switch);
    proxy.pass_all();
    stage.client.reaches(at(VIP), &["a"]);
    stage.node.wait_for_log(&["listing EndpointSlices again", "too old resource version", "410"]);
}

#[test]
fn a_throttled_agent_and_one_whose_token_has_expired_carry_on() {
    let (mut stage, proxy) = behind_a_proxy();
    proxy.set_rule(|_| Verdict::Refuse("429 Too Many Requests\r\nretry-after: 1"));
    proxy.cut();
    stage.node.wait_for_log(&["WARN", "cannot watch EndpointSlices", "429"]);
    proxy.pass_all();
    stage.set_backends(&[&stage.b]);
    assert_eq!(proxy.count(|request| !request.is_watch()), 0, "nothing is listed again");

    let (token, kubeconfig) =
        (stage.site.file("token"), stage.site.api_server().agent_kubeconfig());
    let mut config: Value = serde_json::from_slice(&fs::read(&kubeconfig).unwrap()).unwrap();
    config["users"][0]["user"] = json!({ "tokenFile": token });
    fs::write(kubeconfig, config.to_string()).unwrap();
    fs::write(&token, "old").unwrap();
    // The old token works for as long as the API proxy swaps it for the valid one.
    let has_old = |request: &ApiRequest| request.header("authorization") == Some("Bearer old");
    proxy.set_rule(move |request| {
        if has_old(request) {
            request.set_header("authorization", &format!("Bearer {}", ApiServer::AGENT_TOKEN));
        }
        Verdict::Pass
    });
    stage.node.start_agent(&ApiProxy::FLAGS);
    proxy.wait_for_requests(WATCHES, |request| request.is_watch() && has_old(request));

    proxy.forget_requests();
    fs::write(&token, ApiServer::AGENT_TOKEN).unwrap();
    // The first 401 renews the token for every watch, and the watch of ServiceCIDRs never warns, so
    // that watch must not be the first to get it.
    proxy.set_rule(|r| if r.watches("servicecidrs") { Verdict::Hold } else { Verdict::Pass });
    proxy.cut();
    stage.node.wait_for_log(&["WARN", "Unauthorized", "401"]);
    proxy.pass_all();
    stage.set_backends(&[&stage.a]);
    proxy.wait_for_requests(WATCHES, |request| !has_old(request));
    assert!(proxy.count(has_old) <= WATCHES, "no watch tries the old token twice");
}

#[test]
fn a_watch_or_a_list_that_goes_silent_without_closing_is_given_up() {
    let (stage, proxy) = behind_a_proxy();
    // The next watch of slices stalls. The watch of Services gets a 410, and the list that follows
    // stalls.
    let (mut slice_watches, mut service_requests) = (0, 0);
    proxy.set_rule(move |request| {
        if request.watches("endpointslices") {
            slice_watches += 1;
            return if slice_watches == 1 { Verdict::Stall } else { Verdict::Pass };
        }
        if !request.watches("services") && !request.lists("services") {
            return Verdict::Pass;
        }
        service_requests += 1;
        match service_requests {
            1 => Verdict::Refuse("410 Gone"),
            2 => Verdict::Stall,
            _ => Verdict::Pass,
        }
    });
    proxy.cut();
    proxy.wait_for_requests(1, |request| request.watches("endpointslices"));
    proxy.wait_for_requests(1, |request| request.lists("services"));
    stage.site.apply(stage.service.slice(&[&stage.b]));
    stage.site.apply(&stage.service.clone().with("externalIPs", ["192.0.2.80"]));

    let age = || {
        stage.node.get(at("127.0.0.1:10256"), "/healthz").unwrap().2["dataAgeSeconds"]
            .as_u64()
            .unwrap()
    };
    let mut highest = nearside_lab::eventually("the data grow old", || {
        Some(age()).filter(|&age| age >= 15).ok_or(())
    });
    nearside_lab::eventually("its age fall", || {
        let now = age();
        highest = highest.max(now);
        (now < highest).then_some(()).ok_or(now)
    });
    stage.client.reaches(at(VIP), &["b"]);
    stage.node.wait_for_backends("192.0.2.80:80/6", 1);
    stage.node.wait_for_log(&["WARN", "cannot watch EndpointSlices", "silent"]);
    stage.node.wait_for_log(&["WARN", "cannot watch Services", "silent"]);
}

#[test]
fn the_agent_reconnects_unaided_when_the_kubernetes_slice_is_empty_and_the_server_restarts() {
    let mut stage = Stage::on(Site::with_api_server());
    let api_server = stage.site.api_server();
    // The agent is given the Service's address, which its own hooks would refuse. The node reaches
    // the server there by other means, as it does while kube-proxy's rules are still in place.
    nearside_lab::output(stage.node.command("nft").arg(
        "add table ip other
        add chain ip other output { type nat hook output priority -100; }
        add rule ip other output ip daddr 10.96.0.1 tcp dport 443 dnat to 10.0.0.1:6443",
    ));
    stage.node.start_agent(&["--api-server", "https://10.96.0.1"]);
    stage.node.wait_for_backends("10.96.0.1:443/6", 1);
    let slice = json!({
        "apiVersion": "discovery.k8s.io/v1", "kind": "EndpointSlice", "addressType": "IPv4",
        "metadata": { "namespace": "default", "name": "kubernetes" }, "endpoints": [],
    });
    // The API server refills its own slice every ten seconds, so this may take several tries.
    nearside_lab::eventually("the slice empty", || {
        api_server.apply(&slice);
        let backends = stage.node.kernel_view()["10.96.0.1:443/6"].len();
        if backends == 0 { Ok(()) } else { Err(backends) }
    });
    api_server.stop();

    api_server.resume(&stage.site.switch);
    stage.node.wait_for_backends("10.96.0.1:443/6", 1);
    stage.set_backends(&[&stage.a]);
}
