//! Runs the commands of `docs/load-balancer.md`. The scenarios start the pods' programs themselves,
//! in place of a kubelet or systemd.

use std::{fs, os::unix::fs::symlink, process::Command, thread};

use nearside_lab::{
    Chart, Node, Pool, Process, Service, Site, at, container_command, eventually, eventually_eq,
    nearside, output,
};
use serde_json::{Value, json};

use super::shown;
use crate::{load_balancer::pool_node, shipped::manual::commands};

const GREETING: &str = r#"return 200 "ingress\n";"#;

/// A shell on the shop's network, in a folder that stands for the release's files.
fn shell(site: &Site) -> Command {
    let mut sh = site.switch.command("sh");
    sh.current_dir(site.file("")).env("HOME", site.file("home")).env("no_proxy", "*");
    sh.env("NO_PROXY", "*").env("KUBECONFIG", site.file("admin.kubeconfig"));
    sh.env("PATH", format!("{}:{}", site.file("bin").display(), std::env::var("PATH").unwrap()));
    sh.env("NEARSIDE_STATE_DIR", site.file("state")).args(["-eu", "-c"]);
    sh
}

#[track_caller]
fn follow(site: &Site, heading: &str) -> String {
    let script = commands("load-balancer.md", heading);
    output(shell(site).arg(script.replace("/etc/nearside", site.file("etc").to_str().unwrap())))
}

fn workload(site: &Site, path: &str) -> Result<Value, String> {
    site.api_server().get(&format!("/apis/apps/v1/namespaces/kube-system/{path}"))
}

/// Starts the controller as the installed release describes it, if the release has one.
fn start_controller(site: &Site) -> Option<Process> {
    let deployment = workload(site, "deployments/nearside-controller").ok()?;
    Some(site.switch.spawn("controller", &mut site.job_command(&deployment)))
}

/// Replaces the agents one by one, and reports in the DaemonSet's status that the rollout is done.
fn roll_out_agents(site: &Site, nodes: &mut [Node]) {
    let daemon_set = workload(site, "daemonsets/nearside").unwrap();
    for node in &mut *nodes {
        let mut agent = container_command(&daemon_set, node.with_agent_settings(nearside()));
        agent
            .env("NEARSIDE_KUBECONFIG", &node.source.1)
            .env("NEARSIDE_PEER_KEY_FILE", site.file("keys"));
        node.launch_agent(agent.env("NEARSIDE_RUNTIME_SOCKET", site.file("no-runtime.sock")));
        assert!(node.wait_until_serving());
    }
    let count = nodes.len();
    let report = json!({
        "apiVersion": "apps/v1", "kind": "DaemonSet",
        "metadata": { "namespace": "kube-system", "name": "nearside" },
        "status": {
            "observedGeneration": daemon_set["metadata"]["generation"], "numberMisscheduled": 0,
            "desiredNumberScheduled": count, "currentNumberScheduled": count,
            "updatedNumberScheduled": count, "numberReady": count, "numberAvailable": count,
        },
    });
    site.api_server().report("daemon-set-controller", &report);
}

#[test]
fn a_shop_in_a_cluster_gets_an_ingress_and_leaves_metallb_and_servicelb() {
    let site = Site::with_api_server();
    let mut nodes = ["shop-1", "shop-2"].map(|name| site.bare_node(name));
    for node in &nodes {
        let mut object = pool_node(&node.name, "", node.ipv4, "");
        object["metadata"]["labels"] = json!({});
        site.apply(object);
    }
    fs::write(site.file("keys"), Pool::KEY).unwrap();
    let package = format!("helm package {} && mv nearside-*.tgz nearside-chart.tgz", Chart::FOLDER);
    output(shell(&site).arg(package));
    let pods = nodes.each_ref().map(|node| node.pod(&format!("ingress-{}", node.name)));
    let _nginx = pods.each_ref().map(|pod| pod.nginx(80, GREETING));
    let slice_of = |service: &Service| {
        let mut slice = Value::from(service.slice(&pods.each_ref()));
        slice["ports"][0]["name"] = "http".into();
        slice
    };

    follow(&site, "Install nearside");
    let controller = start_controller(&site).unwrap();
    roll_out_agents(&site, &mut nodes);
    follow(&site, "Declare the shop's addresses");
    assert!(follow(&site, "Put an ingress behind the address").contains(" 10.0.0.240 "));
    site.apply(slice_of(&Service::new("ingress", "10.96.0.80").tcp(80, 80)));
    assert_eq!(follow(&site, "Try it"), "ingress\n");

    // A machine that answers for the address stands for MetalLB's speaker.
    let speaker = site.bare_node("speaker");
    speaker.ip("address add 10.0.0.243/24 dev eth0");
    site.apply(json!({ "apiVersion": "v1", "kind": "Namespace", "metadata": { "name": "metallb-system" } }));
    for (kind, name) in [("Deployment", "controller"), ("DaemonSet", "speaker")] {
        let (labels, containers) =
            (json!({ "app": name }), json!([{ "name": name, "image": name }]));
        site.apply(json!({
            "apiVersion": "apps/v1", "kind": kind,
            "metadata": { "namespace": "metallb-system", "name": name },
            "spec": {
                "selector": { "matchLabels": labels },
                "template": { "metadata": { "labels": labels }, "spec": { "containers": containers } },
            },
        }));
    }
    for (name, cluster_ip, ingress) in [
        ("metallbs", "10.96.0.81", json!([{ "ip": "10.0.0.243" }])),
        ("servicelbs", "10.96.0.82", json!([{ "ip": nodes[0].ipv4 }, { "ip": nodes[1].ipv4 }])),
    ] {
        let service = Service::new(name, cluster_ip).tcp(80, 80).balanced(ingress);
        site.apply(&service);
        site.apply(service.slice(&pods.each_ref()));
    }
    let finalize = r#"kubectl patch service/servicelbs --patch \
        '{"metadata":{"finalizers":["service.kubernetes.io/load-balancer-cleanup"]}}'"#;
    output(shell(&site).arg(finalize));
    eventually("the speaker be noticed", || {
        let logs = nodes.each_ref().map(|node| node.agent().log()).concat();
        logs.contains("answers for 10.0.0.243").then_some(()).ok_or(logs)
    });
    follow(&site, "From MetalLB");
    speaker.ip("address delete 10.0.0.243/24 dev eth0");
    site.switch.reaches(at("10.0.0.243:80"), &["ingress"]);

    follow(&site, "From ServiceLB");

    // A Deployment is replaced at once, while the DaemonSet's rollout can take hours.
    let generation =
        || workload(&site, "daemonsets/nearside").unwrap()["metadata"]["generation"].take();
    let before = generation();
    thread::scope(|scope| {
        let steps = scope.spawn(|| follow(&site, "Become the default"));
        eventually("the first upgrade", || {
            let has_controller = workload(&site, "deployments/nearside-controller").is_ok();
            (generation() != before && !has_controller).then_some(()).ok_or(has_controller)
        });
        drop(controller);
        eventually("Helm finish it", || {
            let status = output(shell(&site).arg("helm status nearside --namespace kube-system"));
            status.contains("STATUS: deployed").then_some(()).ok_or(status)
        });
        site.switch.reaches(at("10.0.0.243:80"), &["ingress"]);
        assert!(start_controller(&site).is_none() && !steps.is_finished());
        roll_out_agents(&site, &mut nodes);
        site.switch.reaches(at("10.0.0.243:80"), &["ingress"]);
    });
    let _controller = start_controller(&site).unwrap();
    eventually_eq(|| shown(&site, "servicelbs"), ["10.0.0.241"]);
    for (name, ip) in
        [("ingress", "10.0.0.240"), ("servicelbs", "10.0.0.241"), ("metallbs", "10.0.0.243")]
    {
        site.switch.reaches(at(&format!("{ip}:80")), &["ingress"]);
        assert_eq!(shown(&site, name), [ip]);
    }
    output(shell(&site).arg("kubectl delete service/servicelbs --timeout 10s"));
}

#[test]
fn a_shop_without_a_cluster_gets_an_ingress() {
    let site = Site::with_manifests();
    let mut nodes = ["shop-1", "shop-2"].map(|name| site.bare_node(name));
    let _nginx = nodes.each_ref().map(|node| node.nginx(8080, GREETING));
    fs::create_dir(site.file("bin")).unwrap();
    symlink(nearside(), site.file("bin/nearside")).unwrap();
    assert!(follow(&site, "Describe the shop").contains("10.0.0.240:80/TCP"));
    let environment = fs::read_to_string(site.file("etc/environment")).unwrap();
    for node in &mut nodes {
        let mut agent = node.nearside("run");
        agent.envs(environment.lines().filter_map(|line| line.split_once('=')));
        node.launch_agent(agent.env("NEARSIDE_MANIFESTS", site.file("etc/manifests")));
    }
    assert_eq!(follow(&site, "Try it"), "ingress\n");
}
