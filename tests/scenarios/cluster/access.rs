//! How the agent authenticates to the API server, and what it does when the server is unreachable.

use std::fs;

use nearside_lab::{ApiServer, Service, Site, at, output};
use serde_json::{Value, json};

use crate::{Stage, VIP};

#[test]
fn in_cluster_credentials_work_with_the_api_servers_own_address() {
    let mut stage = Stage::on(Site::with_api_server());
    // The lab has a private /run, so this writes nothing to the real machine.
    let secrets = std::path::Path::new("/run/secrets/kubernetes.io/serviceaccount");
    fs::create_dir_all(secrets).unwrap();
    fs::copy(stage.site.api_server().certificate(), secrets.join("ca.crt")).unwrap();
    fs::write(secrets.join("token"), ApiServer::AGENT_TOKEN).unwrap();
    fs::write(secrets.join("namespace"), "kube-system").unwrap();

    let mut command = stage.node.nearside("run");
    command.env("KUBERNETES_SERVICE_HOST", "10.96.0.1").env("KUBERNETES_SERVICE_PORT", "443");
    stage.node.launch_agent(command.args(["--api-server", ApiServer::URL]));
    stage.set_backends(&[&stage.a]);
    assert_eq!(stage.node.kernel_view()["10.96.0.1:443/6"], ["10.0.0.1:6443/6"]);
}

#[test]
fn no_service_can_cut_the_agent_off_from_the_api_server() {
    let mut stage = Stage::on(Site::with_api_server());
    let trap = Value::from(&Service::new("trap", "10.0.0.1").tcp(6443, 1));
    fs::write(stage.site.manifests().join("trap.json"), trap.to_string()).unwrap();
    let mut trapping = stage.node.nearside("run");
    stage.node.launch_agent(trapping.arg("--manifests").arg(stage.site.manifests()));
    stage.node.is_refused(at("10.0.0.1:6443"));

    stage.node.start_agent(&[]);
    stage.set_backends(&[&stage.a]);
}

#[test]
fn services_keep_working_without_the_api_server_and_catch_up_after() {
    let mut stage = Stage::on(Site::with_api_server());
    stage.set_backends(&[&stage.a]);
    stage.site.apply(stage.service.slice(&[&stage.b]).named("second"));
    stage.client.reaches(at(VIP), &["a", "b"]);

    // An agent that cannot list leaves the maps alone.
    stage.site.api_server().stop();
    stage.node.launch_agent(&mut stage.node.agent_command());
    stage.node.wait_for_log(&["WARN", "cannot watch Services"]);
    stage.client.reaches(at(VIP), &["a", "b"]);
    stage.site.api_server().resume(&stage.site.switch);
    stage.node.wait_for_log(&["serving"]);

    // The stopped agent misses a deletion. The restarted API server cannot replay the event, so the
    // agent must list again.
    stage.node.agent().pause();
    stage.site.api_server().stop();
    stage.site.api_server().resume(&stage.site.switch);
    stage.site.delete(stage.service.slice(&[]).named("second"));
    stage.site.api_server().stop();
    stage.site.api_server().resume(&stage.site.switch);
    stage.node.agent().signal(rustix::process::Signal::CONT);
    stage.client.reaches(at(VIP), &["a"]);
}

#[test]
fn plan_reads_a_live_cluster_without_privileges() {
    let site = Site::with_api_server();
    let nodes = ["n1", "n2"].map(|name| site.bare_node(name));
    let service = Service::new("s", "10.96.0.80").tcp(80, 8080);
    site.apply(&service.clone().annotated("nearside/locality", "node,pool"));
    site.apply(service.slice(&[&nodes[1]]));
    for name in ["n1", "n2"] {
        site.apply(nearside_lab::node(name, &[("nearside/pool", "shop")]));
    }
    let plan = || {
        let mut plan = nodes[0].command("setpriv");
        plan.args(site.nearside_as_nobody());
        plan.args(["plan", "--node-name=n1", "-o", "json", "--kubeconfig"]);
        plan.arg(site.api_server().agent_kubeconfig());
        plan
    };

    let printed: Value = serde_json::from_str(&output(&mut plan())).unwrap();
    assert_eq!(printed["pool"], "shop");
    assert_eq!(printed["frontends"][0]["service"]["name"], "kubernetes");
    let frontend = &printed["frontends"][1];
    assert_eq!([&frontend["rule"], &frontend["tier"]], ["nearside/locality", "pool"]);
    assert_eq!(
        frontend["backends"],
        json!([{ "address": "10.0.0.12", "port": 8080, "node": "n2", "tier": "pool", "share": 1.0 }])
    );

    let fails_with = |text: &str| {
        let outcome = plan().output().unwrap();
        let stderr = String::from_utf8(outcome.stderr).unwrap();
        assert!(outcome.status.code() == Some(1) && stderr.contains(text), "{stderr}");
    };
    site.apply(&service.annotated("nearside/locality", "nod"));
    fails_with("Service default/s: metadata.annotations.nearside/locality: unknown tier");
    site.api_server().stop();
    fails_with("Connection refused");
}
