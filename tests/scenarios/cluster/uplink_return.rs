//! A pool keeps its pods that the cloud marks as not ready only because it has lost their nodes.

use std::time::{Duration, Instant, UNIX_EPOCH};

use k8s_openapi::jiff::Timestamp;
use nearside_lab::{
    ApiProxy, ApiRequest, Controllers, Host, Lane, Node, Platform, Pool, Service, Site, Uplink,
    Verdict, at, eventually, eventually_eq, eventually_with_backoff, node, pod_reference,
    repeat_during, under_load,
};
use serde_json::{Value, json};

use super::offline::save_and_stop;
use crate::{TARGET_PORT, VIP, packet::Edge, tools};

const SHOP: [(&str, &str); 1] = [("nearside/pool", "shop")];
/// A Node that has been Ready for this long has reported all of its pods.
const AN_HOUR: i64 = 3600;

fn seconds_ago(seconds: i64) -> Timestamp {
    Timestamp::from_second(UNIX_EPOCH.elapsed().unwrap().as_secs() as i64 - seconds).unwrap()
}

/// Writes the Node's `Ready` condition, as one that has had this status for `age` seconds.
fn report_node(site: &Site, name: &str, status: &str, age: i64) {
    let ready = json!({
        "type": "Ready", "status": status,
        "lastHeartbeatTime": seconds_ago(0), "lastTransitionTime": seconds_ago(age),
    });
    let mut node = node(name, &[]);
    node["metadata"] = json!({ "name": name });
    node["status"] = json!({ "conditions": [ready] });
    site.api_server().report("kubelet", &node);
}

fn unready() -> Value {
    json!({ "conditions": { "ready": false, "serving": false } })
}

/// The `keptBecause` of each endpoint of the Service `s` that the node's pods use.
fn in_use(node: &Node) -> Vec<Value> {
    let endpoints =
        tools::json(node, "explain 10.96.0.80")["services"][0]["routes"][0]["endpoints"].clone();
    let used = endpoints.as_array().unwrap().iter().filter(|endpoint| endpoint["used"] == true);
    used.map(|endpoint| endpoint["keptBecause"].clone()).collect()
}

/// Two nodes without peers, whose Nodes have long been Ready and whose two pods are in use.
fn settled_edge() -> Edge {
    settled_edge_on(Site::with_api_server())
}

fn settled_edge_on(site: Site) -> Edge {
    let edge = Edge::on(site, Node::pod);
    ["n1", "n2"].iter().for_each(|name| report_node(&edge.site, name, "True", AN_HOUR));
    edge.servers.iter().flatten().for_each(|server| server.answer_as("shop"));
    make_ready(&edge);
    edge
}

fn make_ready(edge: &Edge) {
    edge.site.apply(edge.service.slice(&[&edge.local, &edge.remote]));
    eventually_eq(|| in_use(&edge.n1), [Value::Null, Value::Null]);
}

fn make_unready(edge: &Edge) {
    edge.site
        .apply(edge.service.slice(&[]).and(&edge.local, unready()).and(&edge.remote, unready()));
}

fn lose_both_nodes(edge: &Edge) {
    ["n1", "n2"].iter().for_each(|name| report_node(&edge.site, name, "Unknown", 0));
    make_unready(edge);
}

fn report_both_nodes(edge: &Edge, age: i64) {
    ["n1", "n2"].iter().for_each(|name| report_node(&edge.site, name, "True", age));
}

/// Creates a Pod for the member's pod, and gives the container runtime its UID.
fn create_pod(pool: &mut Pool, member: usize) {
    let (api_server, member) = (pool.site.api_server(), &mut pool.members[member]);
    let name = &member.node.name;
    api_server.apply(&json!({
        "apiVersion": "v1", "kind": "Pod",
        "metadata": { "name": name, "namespace": "default", "labels": { "app": "s" } },
        "spec": { "nodeName": name, "containers": [{ "name": "s", "image": "s" }] },
    }));
    let pod = api_server.get(&format!("/api/v1/namespaces/default/pods/{name}")).unwrap();
    let (_, server, uid) = &mut member.places[0];
    *uid = pod["metadata"]["uid"].as_str().unwrap().into();
    server.answer_as("shop");
    member.tell_runtime();
}

#[test]
fn a_shop_keeps_its_pods_and_its_address_while_the_real_controllers_have_them_unready() {
    let mut pool = Pool::start(&[1, 1], &SHOP);
    let account = json!({ "name": "default", "namespace": "default" });
    pool.site.apply(json!({ "apiVersion": "v1", "kind": "ServiceAccount", "metadata": account }));
    (0..2).for_each(|member| create_pod(&mut pool, member));
    let (site, nodes) = (&pool.site, [0, 1].map(|member| &pool.members[member].node));
    let controllers = Controllers::start(site);
    let report_pod = |member: usize, is_ready| {
        let ip = pool.members[member].places[0].0.ipv4.into();
        controllers.run_pod_of(&nodes[member].name, ip, is_ready);
    };
    let (other_shop, outside) = (site.bare_node("other-shop"), site.bare_node("outside"));
    site.apply(node("other-shop", &[("nearside/pool", "other")]));
    let _other_server = other_shop.serve(TARGET_PORT);
    let (address, datagrams) = (at("10.0.0.240:80"), at("10.96.0.81:80"));
    let main = Service::new("s", "10.96.0.80").tcp(80, TARGET_PORT).udp(80, TARGET_PORT);
    let main =
        main.with("externalIPs", json!([address.ip()])).with("externalTrafficPolicy", "Local");
    for service in [main, Service::new("udp-only", "10.96.0.81").udp(80, TARGET_PORT)] {
        let service = service.with("selector", json!({ "app": "s" }));
        site.apply(&service.clone().annotated("nearside/locality", "pool,any"));
        site.apply(service.slice(&[&other_shop]));
    }
    for (member, node) in nodes.into_iter().enumerate() {
        report_node(site, &node.name, "True", AN_HOUR);
        report_pod(member, true);
    }
    for node in nodes {
        node.wait_for_backends(&format!("{VIP}/6"), 2);
        node.wait_for_backends(&format!("{datagrams}/17"), 2);
    }
    outside.reaches(address, &["shop"]);

    let holders =
        || pool.members.iter().map(|member| member.status()["addresses"].take()).collect();
    let before = eventually("one holder", || {
        let holders: Vec<Value> = holders();
        if holders[0] == holders[1] { Ok(holders) } else { Err(holders) }
    });
    let all_say = |because: Value| {
        nodes.iter().for_each(|node| eventually_eq(|| in_use(node), vec![because.clone(); 2]));
        assert_eq!(holders(), before);
    };
    let client = nodes[0].pod("client");
    let lanes = [(&client, at(VIP)), (nodes[1], at(VIP)), (&outside, address)];
    let socket = client.udp(datagrams);
    let ask_by_udp = || assert_eq!(socket.ask_at(datagrams).unwrap().0, "shop");
    let uplink = Uplink::meter(site, &[]);
    let outage = || {
        nodes.iter().for_each(|node| uplink.cut(node));
        let lifecycle = Controllers::start_node_lifecycle(site);
        eventually_with_backoff("the endpoints marked", || {
            let slices = site.api_server().get("/apis/discovery.k8s.io/v1/endpointslices").unwrap();
            let marked = slices.to_string().matches(r#""ready":false"#).count();
            (marked == 4).then_some(()).ok_or(marked)
        });
        drop(lifecycle);
        uplink.restore();
        all_say("nodeLost".into());
        tools::has_row(
            &tools::table(nodes[0], "explain s"),
            "yes not ready only since the control",
        );
        nodes.iter().for_each(|node| report_node(site, &node.name, "True", 0));
        all_say("nodeReturned".into());
        (0..2).for_each(|member| report_pod(member, true));
        all_say(Value::Null);
    };
    under_load(&lanes.map(|(client, frontend)| Lane::steady(client, frontend, "shop")), || {
        repeat_during(Duration::from_millis(10), [ask_by_udp], |_| outage());
    });

    report_pod(0, false);
    nodes.iter().for_each(|node| eventually_eq(|| in_use(node), [Value::Null]));
}

#[test]
fn no_request_fails_whichever_watch_recovers_first_or_if_the_agent_restarts() {
    let mut edge = settled_edge();
    let proxy = ApiProxy::start(&edge.site);
    edge.n1.start_agent(&ApiProxy::FLAGS);
    edge.n1.wait_for_log(&["from a full list"]);
    let hold_watches_of = |resource: &'static str| {
        proxy.set_rule(move |r| if r.watches(resource) { Verdict::Hold } else { Verdict::Pass });
        proxy.forget_requests();
        proxy.cut();
        proxy.wait_for_requests(1, |request| request.watches(resource));
    };
    let pod = edge.n1.pod("pod");
    under_load(&[Lane::steady(&pod, at(VIP), "shop")], || {
        hold_watches_of("nodes");
        lose_both_nodes(&edge);
        eventually_eq(|| in_use(&edge.n1), ["nodeLost"; 2]);
        proxy.pass_all();
        report_both_nodes(&edge, 0);
        eventually_eq(|| in_use(&edge.n1), ["nodeReturned"; 2]);

        for has_saved in [false, true] {
            if has_saved {
                save_and_stop(&mut edge);
            }
            edge.n1.start_agent(&[]);
            edge.n1.wait_for_log(&["from a full list"]);
            assert_eq!(in_use(&edge.n1), ["nodeReturned"; 2]);
        }
        make_ready(&edge);
        report_both_nodes(&edge, AN_HOUR);

        // This agent never sees the Nodes as Unknown.
        save_and_stop(&mut edge);
        lose_both_nodes(&edge);
        report_both_nodes(&edge, 0);
        edge.n1.start_agent(&ApiProxy::FLAGS);
        eventually_eq(|| in_use(&edge.n1), ["nodeReturned"; 2]);
    });

    // The Nodes have now been Ready for long enough that their kubelets would have reported any pod
    // that is ready.
    report_both_nodes(&edge, 300);
    pod.is_refused(at(VIP));
    make_ready(&edge);
    hold_watches_of("nodes");
    make_unready(&edge);
    pod.is_refused(at(VIP));
}

#[test]
fn only_pods_that_were_ready_and_still_work_are_kept() {
    let mut edge = settled_edge();
    let (site, service) = (&edge.site, &edge.service);
    let [failing, starting, replaced, evicted] =
        ["failing", "starting", "replaced", "evicted"].map(|name| edge.n2.pod(name));
    let other_shop = site.bare_node("other-shop");
    site.apply(node("other-shop", &[("nearside/pool", "other")]));
    let others: [&Host; 5] = [&failing, &starting, &replaced, &evicted, &other_shop];
    let _servers = others.map(|host| host.serve(TARGET_PORT));
    let mut slice = Value::from(
        service
            .slice(&[&edge.remote, &evicted, &other_shop])
            .and(&replaced, pod_reference("old"))
            .and(&starting, unready()),
    );
    slice["endpoints"]
        .as_array_mut()
        .unwrap()
        .push(json!({ "addresses": [failing.ipv4], "nodeName": "n2" }));
    site.apply(slice.clone());
    edge.n1.wait_for_backends(&format!("{VIP}/6"), 5);
    slice["endpoints"][5]["conditions"] = unready()["conditions"].take();
    site.apply(slice.clone());
    edge.n1.wait_for_backends(&format!("{VIP}/6"), 4);

    ["n2", "other-shop"].iter().for_each(|name| report_node(site, name, "Unknown", 0));
    let endpoints = slice["endpoints"].as_array_mut().unwrap();
    endpoints
        .iter_mut()
        .for_each(|endpoint| endpoint["conditions"] = unready()["conditions"].take());
    endpoints[1]["conditions"]["terminating"] = true.into();
    endpoints[3]["targetRef"] = pod_reference("new")["targetRef"].take();
    site.apply(slice);
    eventually_eq(|| in_use(&edge.n1), ["nodeLost"]);
    edge.n1.reaches(at(VIP), &["shop"]);

    // An evicted pod is the last resort, like any that is terminating.
    edge.servers[1] = None;
    edge.n1.reaches(at(VIP), &["evicted"]);
}

#[test]
fn the_pods_of_a_node_that_really_is_down_are_left_before_any_client_tries_them() {
    let edge = settled_edge();
    edge.n2.ip("link set eth0 down");
    lose_both_nodes(&edge);
    eventually_eq(|| in_use(&edge.n1), ["nodeLost"]);
    edge.n1.reaches(at(VIP), &["shop"]);
}

#[test]
fn a_lost_node_that_is_no_peer_keeps_only_the_pods_whose_death_a_probe_would_show() {
    let mut edge = settled_edge();
    let udp = |name, ip, port| Service::new(name, ip).udp(port, TARGET_PORT);
    let unwatched = Service::new("unwatched", "10.96.0.83").tcp(80, TARGET_PORT);
    let services = [
        (udp("udp-only", "10.96.0.81", 80), "10.96.0.81:80/17", 1),
        (udp("dns", "10.96.0.82", 53), "10.96.0.82:53/17", 2),
        (unwatched.annotated("nearside/backend-health", "false"), "10.96.0.83:80/6", 1),
    ];
    for (service, frontend, _) in &services {
        edge.site.apply(&service.clone().annotated("nearside/locality", "any"));
        edge.site.apply(service.slice(&[&edge.local, &edge.remote]));
        edge.n1.wait_for_backends(frontend, 2);
    }
    ["n1", "n2"].iter().for_each(|name| report_node(&edge.site, name, "Unknown", 0));
    for (service, ..) in &services {
        edge.site
            .apply(service.slice(&[]).and(&edge.local, unready()).and(&edge.remote, unready()));
    }
    make_unready(&edge);
    eventually_eq(|| in_use(&edge.n1), ["nodeLost"; 2]);
    services.iter().for_each(|(_, frontend, count)| edge.n1.wait_for_backends(frontend, *count));

    save_and_stop(&mut edge);
    edge.n1.start_agent(&["--backend-health", "false"]);
    eventually_eq(|| in_use(&edge.n1), ["nodeLost"]);
}

#[test]
fn a_node_that_could_not_be_read_is_asked_for_again() {
    let mut edge = settled_edge();
    let proxy = ApiProxy::start(&edge.site);
    edge.n1.start_agent(&ApiProxy::FLAGS);
    edge.n1.wait_for_log(&["from a full list"]);
    let reads_n2 =
        |r: &ApiRequest| r.lists("nodes") && r.parameter("fieldSelector").ends_with("=n2");
    proxy.set_rule(move |r| {
        if reads_n2(r) { Verdict::Refuse("500 Internal Server Error") } else { Verdict::Pass }
    });
    proxy.forget_requests();
    edge.site.apply(edge.service.slice(&[&edge.local]).and(&edge.remote, unready()));
    proxy.wait_for_requests(3, reads_n2);
    proxy.pass_all();
    eventually_eq(|| in_use(&edge.n1), [Value::Null]);
}

fn pods_are_kept_when_the_uplink_returns_behind(platform: Platform) {
    let edge = settled_edge_on(Site::behind(platform));
    let pod = edge.n1.pod("pod");
    under_load(&[Lane::steady(&pod, at(VIP), "shop")], || {
        // The agent never sees the Nodes as Unknown, unless the API proxy replays their history.
        edge.n1.platform().go_offline();
        lose_both_nodes(&edge);
        report_both_nodes(&edge, 0);
        edge.n1.platform().go_online();
        eventually_eq(|| in_use(&edge.n1), ["nodeReturned"; 2]);
    });
    make_ready(&edge);
    report_both_nodes(&edge, AN_HOUR);
    make_unready(&edge);
    pod.is_refused(at(VIP));
}

#[test]
#[ignore = "long"]
fn behind_yurthub_1_5_pods_are_kept_when_the_uplink_returns() {
    pods_are_kept_when_the_uplink_returns_behind(Platform::YurtHub);
}

#[test]
#[ignore = "long"]
fn behind_yurthub_1_6_pods_are_kept_when_the_uplink_returns() {
    pods_are_kept_when_the_uplink_returns_behind(Platform::YurtHubMultiplexer);
}

#[test]
#[ignore = "long"]
fn behind_metaserver_pods_are_kept_when_the_uplink_returns() {
    pods_are_kept_when_the_uplink_returns_behind(Platform::MetaServer);
}

#[test]
#[ignore = "long"]
fn pods_that_their_returned_kubelet_never_reports_are_left_after_a_bounded_time() {
    let edge = settled_edge();
    lose_both_nodes(&edge);
    eventually_eq(|| in_use(&edge.n1), ["nodeLost"; 2]);
    let returned_at = Instant::now();
    report_both_nodes(&edge, 0);
    eventually_with_backoff("the pods left", || {
        let kept = in_use(&edge.n1);
        if kept.is_empty() { Ok(()) } else { Err(kept) }
    });
    assert!((90..150).contains(&returned_at.elapsed().as_secs()), "{:?}", returned_at.elapsed());
}
