//! Disabling nearside on one node, and on a whole DaemonSet with `nearside retire`.

use std::{fs, process::Command};

use nearside_lab::{Lane, Node, Site, at, eventually, eventually_eq, nearside, under_load};
use serde_json::{Value, json};

use super::run;
use crate::{Stage, VIP};

const PROBES: [&str; 2] = ["--healthz-bind-address", "[::]:10256,127.0.0.1:10356"];

fn code(node: &Node, port: u16, path: &str) -> Option<u16> {
    node.get(([127, 0, 0, 1], port).into(), path).ok().map(|(status, ..)| status)
}

#[track_caller]
fn is_clean(node: &Node) {
    node.wait_for_log(&["disabled by"]);
    assert!(node.hooks_in_use().is_empty() && !node.pin_dir().exists());
    eventually_eq(
        || ["/readyz", "/livez", "/healthz"].map(|path| code(node, 10_356, path)),
        [200, 200, 503].map(Some),
    );
}

#[test]
fn the_disable_file_hands_the_node_to_kube_proxy_offline_and_for_good() {
    let mut stage = Stage::on(Site::with_api_server());
    let kube_proxy = stage.node.start_kube_proxy(&stage.site);
    stage.node.start_agent(&PROBES);
    stage.set_backends(&[&stage.a]);
    let file = stage.node.state_dir().join("disabled");
    let rules = || nearside_lab::output(stage.node.command("nft").args(["list", "ruleset"]));
    eventually("kube-proxy's rules", || {
        rules().contains("10.244.1.2:8080").then_some(()).ok_or(())
    });
    stage.site.api_server().stop();
    let open = stage.client.connect(at(VIP)).unwrap();
    fs::write(&file, "").unwrap();
    is_clean(&stage.node);
    assert_eq!([open.ask().unwrap(), stage.client.ask(at(VIP)).unwrap()], ["a"; 2]);
    assert!(run(&stage.node, "status").1.contains("disabled by"));

    drop(kube_proxy);
    stage.node.launch_agent(stage.node.agent_command().args(PROBES));
    is_clean(&stage.node);
    assert_eq!([10_256, 10_249].map(|port| code(&stage.node, port, "/")), [None; 2]);

    stage.site.api_server().resume(&stage.site.switch);
    under_load(&[Lane::steady(&stage.client, at(VIP), "a")], || {
        fs::remove_file(&file).unwrap();
        stage.node.wait_for_log(&[" serving "]);
    });
    eventually_eq(
        || [10_256, 10_356].map(|port| code(&stage.node, port, "/healthz")),
        [Some(200); 2],
    );

    stage
        .node
        .launch_agent(stage.node.nearside("run").args(PROBES).env("NEARSIDE_DISABLED", "true"));
    is_clean(&stage.node);
    assert_eq!(fs::read_dir(stage.node.state_dir()).unwrap().count(), 0);
}

#[test]
fn retire_disables_a_daemonset_and_names_the_nodes_that_it_waits_for() {
    const ROUTE: &str = "/apis/apps/v1/namespaces/default/daemonsets";
    let site = Site::with_api_server();
    let api = site.api_server();
    let post = |route: &str, object: Value| -> Value {
        serde_json::from_str(&api.request("POST", route, object.to_string()).unwrap()).unwrap()
    };
    let (labels, containers) =
        (json!({ "app": "nearside" }), json!([{ "name": "nearside", "image": "nearside" }]));
    let spec = json!({ "selector": { "matchLabels": labels }, "template": { "metadata": { "labels": labels }, "spec": { "containers": containers } } });
    let daemonset = post(ROUTE, json!({ "metadata": { "name": "nearside" }, "spec": spec }));
    post(
        "/api/v1/namespaces/default/serviceaccounts",
        json!({ "metadata": { "name": "default" } }),
    );
    let owner = json!({ "apiVersion": "apps/v1", "kind": "DaemonSet", "name": "nearside", "uid": daemonset["metadata"]["uid"], "controller": true });
    for (node, owners) in [("cut-off", json!([owner])), ("unrelated", json!([]))] {
        let pod = json!({ "metadata": { "name": node, "ownerReferences": owners }, "spec": { "nodeName": node, "containers": containers } });
        post("/api/v1/namespaces/default/pods", pod);
    }
    let retire = |name: &str| {
        let mut command = Command::new(nearside());
        command
            .args(["retire", "--timeout-seconds", "0", "--daemonset", name, "--kubeconfig"])
            .arg(api.admin_kubeconfig());
        let outcome = command.output().unwrap();
        (outcome.status.success(), String::from_utf8(outcome.stderr).unwrap())
    };
    assert!(retire("default/typo").1.contains("there is no DaemonSet default/typo"));
    let (is_done, message) = retire("default/nearside");
    assert!(!is_done && message.contains("waiting for: cut-off. "), "{message}");

    let mut patched: Value = serde_json::from_str(
        &api.request("GET", &format!("{ROUTE}/nearside"), String::new()).unwrap(),
    )
    .unwrap();
    assert_eq!(
        patched["spec"]["template"]["spec"]["containers"][0]["env"],
        json!([{ "name": "NEARSIDE_DISABLED", "value": "true" }])
    );
    for field in ["desiredNumberScheduled", "updatedNumberScheduled", "numberReady"] {
        patched["status"][field] = 1.into();
    }
    patched["status"]["observedGeneration"] = patched["metadata"]["generation"].clone();
    api.request("PUT", &format!("{ROUTE}/nearside/status"), patched.to_string()).unwrap();
    assert!(retire("default/nearside").0);
}
