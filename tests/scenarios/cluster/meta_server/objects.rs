//! Objects that CloudCore corrupts, filters or cannot watch.

use std::collections::BTreeSet;

use nearside_lab::{Service, at, eventually, eventually_eq, example, node};
use serde_json::json;

use super::Shop;
use crate::{
    TARGET_PORT, VIP,
    cluster::two_clusters::{CLUSTER_SET_IP, define, definition},
};

#[test]
fn a_service_with_a_port_named_https_is_served_after_a_restart() {
    let mut shop = Shop::new();
    shop.add_https();
    for _ in 0..2 {
        shop.n1.start_agent(&[]);
        shop.n1.wait_for_log(&["from a full list"]);
        let view = shop.n1.kernel_view();
        for frontend in ["10.96.0.80:80/6", "10.96.0.80:443/6"] {
            assert_eq!(view[frontend], ["10.0.0.12:8080/6"]);
        }
    }
    shop.n1.reaches(at("10.96.0.80:443"), &["n2"]);
}

#[test]
#[ignore = "long"]
fn a_bad_annotation_gets_an_event_and_is_not_reported_again_for_a_replay() {
    let mut shop = Shop::new();
    shop.site.apply(&shop.service.clone().annotated("nearside/locality", "pol"));
    // The first agent has no snapshot, and so lists twice.
    for (name, ip, lists) in [("first", "10.96.0.81", 2), ("second", "10.96.0.82", 1)] {
        shop.n1.start_agent(&[]);
        shop.n1.wait_for_log(&["from a full list"]);
        shop.site.apply(&Service::new(name, ip).tcp(80, TARGET_PORT));
        eventually_eq(|| shop.has_frontend(&format!("{ip}:80")), true);
        let log = shop.n1.agent().log();
        assert!((1..=lists).contains(&log.matches("unknown tier").count()), "{log}");
    }
    eventually("the Event", || {
        let events = shop.site.api_server().get("/api/v1/namespaces/default/events")?.to_string();
        events.contains("BadAnnotation").then_some(()).ok_or(events)
    });
}

fn shop_with_an_import() -> Shop {
    let mut shop = Shop::new();
    define(&shop.site, "v1alpha1");
    let [import, mut slice, _] = example("two-clusters/import.yaml").try_into().unwrap();
    slice["endpoints"][0]["addresses"] = json!([shop.n2.ipv4]);
    [import, slice].into_iter().for_each(|object| shop.site.apply(object));
    shop.n1.start_agent(&[]);
    shop.n1.reaches(at(CLUSTER_SET_IP), &["n2"]);
    shop
}

#[test]
fn a_v1alpha1_import_is_served_and_no_resource_that_can_be_removed_is_watched() {
    let shop = shop_with_an_import();
    shop.n1.is_refused(at("10.96.9.9:80"));
    let watched = || {
        let watches = shop.n1.edge_core().watches();
        let resources = watches.iter().filter_map(|path| path.rsplit('/').next());
        Vec::from_iter(BTreeSet::from_iter(resources)).join(" ")
    };
    // The agent serves from its first lists, and opens its watches afterwards.
    eventually_eq(watched, "endpointslices nodes services");
}

#[test]
#[ignore = "long"]
fn cloudcore_survives_a_restart_after_the_crd_of_service_imports_is_deleted() {
    let shop = shop_with_an_import();
    shop.site.cloud_core().stop_during(&shop.site, || shop.site.delete(definition("v1alpha1")));
    shop.n1.wait_for_log(&["cannot watch ServiceImports: the cloud lacks them"]);
    assert!(shop.has_frontend(CLUSTER_SET_IP), "a first refusal may be a passing error");
    eventually_eq(|| shop.has_frontend(CLUSTER_SET_IP), false);
    shop.site.apply(&Service::new("later", "10.96.0.81").tcp(80, TARGET_PORT));
    eventually_eq(|| shop.has_frontend("10.96.0.81:80"), true);
}

#[test]
#[ignore = "long"]
fn a_node_that_joins_the_nodegroup_is_used_although_cloudcore_had_filtered_it_out() {
    let mut shop = Shop::new();
    let join = |shop: &Shop, name, group| {
        shop.site.apply(node(name, &[("apps.kubeedge.io/belonging-to", group)]));
    };
    join(&shop, "n1", "shop");
    join(&shop, "n2", "plant");
    let service = Service::new("s", "10.96.0.80").tcp(80, TARGET_PORT);
    shop.site.apply(&service.annotated("apps.kubeedge.io/service-topology", "range-nodegroup"));
    shop.n1.start_agent(&[]);

    // CloudCore starts to filter once any client has watched a custom resource.
    let mut gateways = definition("v1");
    gateways["metadata"]["name"] = "gateways.networking.istio.io".into();
    gateways["spec"]["group"] = "networking.istio.io".into();
    gateways["spec"]["names"] = json!({ "plural": "gateways", "kind": "Gateway" });
    shop.site.apply(gateways);
    let route = "/apis/networking.istio.io/v1/gateways";
    eventually(route, || shop.site.api_server().get(route));
    let fetch = |shop: &Shop, route: &str| {
        let mut curl = shop.n1.command("curl");
        curl.args(["--silent", "--noproxy", "*", &format!("http://127.0.0.1:10550{route}")]);
        nearside_lab::output(&mut curl)
    };
    fetch(&shop, &format!("{route}?watch=true&timeoutSeconds=1"));
    let slices = "/apis/discovery.k8s.io/v1/endpointslices";
    eventually_eq(|| fetch(&shop, slices).contains("10.0.0.12"), false);

    shop.n1.start_agent(&[]);
    shop.n1.wait_for_log(&["from a full list"]);
    shop.n1.is_refused(at(VIP));
    join(&shop, "n2", "shop");
    shop.n1.reaches(at(VIP), &["n2"]);
}
