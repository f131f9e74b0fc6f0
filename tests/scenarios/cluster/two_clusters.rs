//! `examples/two-clusters`: a ServiceImport whose CRD is installed while the agent runs.

use nearside_lab::{
    ApiProxy, ApiRequest, Service, Site, at, eventually, eventually_eq, example, node,
};
use serde_json::{Value, json};

use crate::{TARGET_PORT, tools};

pub const CLUSTER_SET_IP: &str = "10.112.0.1:80";

pub fn definition(version: &str) -> Value {
    let schema = json!({ "type": "object", "x-kubernetes-preserve-unknown-fields": true });
    json!({
        "apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition",
        "metadata": { "name": "serviceimports.multicluster.x-k8s.io" },
        "spec": {
            "group": "multicluster.x-k8s.io", "scope": "Namespaced",
            "names": { "plural": "serviceimports", "kind": "ServiceImport" },
            "versions": [{ "name": version, "served": true, "storage": true, "schema": { "openAPIV3Schema": schema } }],
        },
    })
}

pub fn define(site: &Site, version: &str) {
    site.apply(definition(version));
    let route = format!("/apis/multicluster.x-k8s.io/{version}/serviceimports");
    eventually(&route, || site.api_server().get(&route));
}

#[test]
fn a_service_import_prefers_its_own_cluster_fails_over_and_returns() {
    let site = Site::with_api_server();
    let proxy = ApiProxy::start(&site);
    let flags = [&ApiProxy::FLAGS[..], &["--cluster-name", "east"]].concat();
    ["n1", "n2"].into_iter().for_each(|name| site.apply(node(name, &[("nearside/pool", "shop")])));
    let [mut n1, n2, western_n1] = ["n1", "n2", "western-n1"].map(|name| site.bare_node(name));
    n1.start_agent(&flags);
    let (home, away, client) = (n2.pod("east"), western_n1.pod("west"), n1.pod("client"));
    let (at_home, _away) = (home.serve(TARGET_PORT), away.serve(TARGET_PORT));
    let unhooked = site.unhooked(&client);
    let reach =
        |name| [&client, &unhooked].map(|client| client.reaches(at(CLUSTER_SET_IP), &[name]));
    proxy.wait_for_requests(7, ApiRequest::is_watch);
    assert_eq!(proxy.count(|request| request.resource() == "serviceimports"), 2, "one a version");

    let [mut import, east, west] = example("two-clusters/import.yaml").try_into().unwrap();
    define(&site, "v1alpha1");
    [&import, &east, &west].into_iter().for_each(|object| site.apply(object.clone()));
    reach("east");
    let mut unready = east.clone();
    unready["endpoints"][0]["conditions"] = json!({ "ready": false, "serving": false });
    site.apply(unready);
    reach("west");
    site.apply(east.clone());
    reach("east");
    drop(at_home);
    reach("west");
    let _at_home = home.serve(TARGET_PORT);
    reach("east");

    import["metadata"]["annotations"]["nearside/locality"] = "node".into();
    site.apply(import.clone());
    client.is_refused(at(CLUSTER_SET_IP));
    let explained = tools::json(&n1, "explain orders.clusterset");
    let namesake = &explained["services"][0]["routes"][0]["endpoints"][1];
    assert_eq!(
        (&namesake["cluster"], &namesake["reason"]),
        (&json!("west"), &json!("outsideTiers"))
    );
    import["metadata"]["annotations"]["nearside/locality"] = "node,pool,any".into();
    let mut local = import.clone();
    site.apply(import.clone());
    reach("east");
    local["spec"]["internalTrafficPolicy"] = "Local".into();
    site.apply(local);
    client.is_refused(at(CLUSTER_SET_IP));
    site.apply(import);
    reach("east");

    assert!(n1.take_agent().terminate().success());
    n1.wipe_datapath();
    site.api_server().stop();
    n1.start_agent(&flags);
    reach("east");
    site.api_server().resume(&site.switch);
    site.delete(definition("v1alpha1"));
    eventually_eq(|| n1.kernel_view().contains_key(&format!("{CLUSTER_SET_IP}/6")), false);
}

#[test]
fn a_derived_service_and_its_service_import_share_an_address_without_conflict() {
    let site = Site::with_api_server();
    define(&site, "v1beta1");
    site.apply(node("n1", &[]));
    let [mut n1, n2, n3] = ["n1", "n2", "n3"].map(|name| site.bare_node(name));
    n1.start_agent(&["--cluster-name", "east"]);
    let pods = [n2.pod("east"), n3.pod("west")];
    let _servers = pods.each_ref().map(|pod| pod.serve(TARGET_PORT));
    let [mut import, east, west] = example("two-clusters/import.yaml").try_into().unwrap();
    let derived = Service::new("derived", "10.96.0.80");
    let derived = derived.with("ports", json!([{ "name": "http", "port": 80 }]));
    site.apply(&derived);
    for mut slice in [east, west] {
        slice["metadata"]["labels"]["kubernetes.io/service-name"] = "derived".into();
        site.apply(slice);
    }
    n1.reaches(at(crate::VIP), &["east", "west"]);
    (import["apiVersion"], import["spec"]["ips"]) =
        ("multicluster.x-k8s.io/v1beta1".into(), json!(["10.96.0.80"]));
    site.apply(import);
    n1.reaches(at(crate::VIP), &["east"]);
    site.delete(&derived);
    eventually_eq(
        || tools::json(&n1, "explain 10.96.0.80")["services"][0]["name"].clone(),
        "orders.clusterset",
    );
    n1.reaches(at(crate::VIP), &["east"]);
    assert_eq!(tools::json(&n1, "status")["agent"]["problems"], json!([]));
}
