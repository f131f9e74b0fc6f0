//! How the agent copes with API proxies that return empty lists or speak only JSON.

use nearside_lab::{ApiProxy, Service, Site, Verdict, at, eventually, fleet, output};
use serde_json::{Value, json};

use super::watches::behind_a_proxy;
use crate::{TARGET_PORT, VIP};

#[test]
fn lists_that_come_back_empty_leave_the_maps_alone_and_are_tried_again() {
    let (mut stage, proxy) = behind_a_proxy();
    // If the agent forgot Node n2, this Service would have no backend.
    let peer = stage.site.bare_node("n2");
    let _server = peer.serve(TARGET_PORT);
    stage.site.apply(nearside_lab::node("n2", &[("nearside/pool", "shop")]));
    stage.site.apply(&stage.service.clone().annotated("nearside/locality", "pool"));
    stage.site.apply(stage.service.slice(&[&peer]));
    stage.client.reaches(at(VIP), &["n2"]);
    // A Service's frontends are updated one after another, so UDP may still lag behind TCP.
    let before = eventually("n2 over UDP too", || {
        let view = stage.node.kernel_view();
        let wanted = vec![format!("{}:{TARGET_PORT}/17", peer.ipv4)];
        if view.get(&format!("{VIP}/17")) == Some(&wanted) { Ok(view) } else { Err(view) }
    });

    proxy.set_rule(|request| match request.is_watch() {
        true => Verdict::Refuse("410 Gone"),
        false => {
            request.set_parameter("labelSelector", "no-object-has-this");
            Verdict::Pass
        }
    });
    proxy.cut();
    for kind in ["Services", "EndpointSlices", "Nodes"] {
        stage.node.wait_for_log(&["WARN", kind, "the list is empty"]);
    }
    stage.client.reaches(at(VIP), &["n2"]);
    assert_eq!(stage.node.kernel_view(), before);

    // A restarted agent does not trust the empty lists either.
    stage.node.launch_agent(stage.node.agent_command().args(ApiProxy::FLAGS));
    stage.node.wait_for_log(&["WARN", "Services", "the list is empty"]);
    proxy.forget_requests();
    proxy.wait_for_requests(1, |request| request.lists("endpointslices"));
    stage.client.reaches(at(VIP), &["n2"]);

    proxy.pass_all();
    stage.set_backends(&[&stage.b]);
}

#[test]
fn a_proxy_that_speaks_only_json_gives_the_same_plan_and_the_same_changes() {
    let (mut stage, proxy) = behind_a_proxy();
    // These objects make the list large enough for the API server to compress it.
    let api_server = stage.site.api_server();
    (0..20).for_each(|number| api_server.apply(&fleet::slice(number, 100, 0)));
    (0..20).for_each(|number| stage.site.apply(&fleet::service(number)));
    let balanced = Service::new("balanced", "10.96.0.81").tcp(80, TARGET_PORT).node_port(30080);
    stage.site.apply(&balanced.balanced(json!([{ "ip": "192.0.2.1" }])));
    let plan = |site: &Site, flags: &[&str]| -> Value {
        let mut plan = stage.node.nearside("plan");
        plan.args(flags).args(["-o", "json", "--kubeconfig"]);
        serde_json::from_str(&output(plan.arg(site.api_server().agent_kubeconfig()))).unwrap()
    };
    let direct = plan(&stage.site, &[]);
    let frontends = direct["frontends"].as_array().unwrap().iter();
    assert_eq!(frontends.filter(|frontend| frontend["backends"][99].is_object()).count(), 20);

    proxy.set_rule(|request| {
        request.set_header("accept", "application/json");
        request.set_parameter("limit", "15");
        Verdict::Pass
    });
    assert_eq!(plan(&stage.site, &ApiProxy::FLAGS), direct);
    stage.node.start_agent(&ApiProxy::FLAGS);
    stage.set_backends(&[&stage.b]);
}
