//! Real server and client pods, and a client outside the cluster, that make load.

use std::{
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
    time::Duration,
};

use nearside_lab::{BUSYBOX_IMAGE, Cluster, at, eventually_with_backoff, output, repeat_during};
use serde_json::{Value, json};

pub const CLUSTER_IP: &str = "10.96.0.80:80";
const NODE_PORT: &str = "10.0.0.11:30080";
/// The agent's socket hooks cover the whole VM. To act as an outside client, the switch connects to
/// this address, which is no frontend, and DNATs it to the NodePort as a load balancer would.
const BALANCER: &str = "10.0.0.1:80";
const REQUEST_INTERVAL: Duration = Duration::from_millis(300);
/// How each kind of answer begins in a client's log.
const LANES: [&str; 3] = ["ClusterIP web-", "NodePort web-", "open connection"];

/// Creates Service `web` with a Deployment of two pods, and Service `echo` with one permanent pod.
pub fn deploy(cluster: &Cluster) {
    let site = &cluster.site;
    let ports = json!([{ "port": 80, "targetPort": 8080, "nodePort": 30080 }]);
    site.apply(service(
        "web",
        json!({ "type": "NodePort", "clusterIP": "10.96.0.80", "ports": ports }),
    ));
    site.apply(service("echo", json!({ "clusterIP": "10.96.0.7", "ports": [{ "port": 7 }] })));
    site.apply(pod("echo", "exec nc -ll -p 7 -e busybox cat"));
    let mut web =
        pod("web", "mkdir /www; hostname >/www/index.html; exec httpd -f -p 8080 -h /www");
    // httpd ignores SIGTERM, so it serves for this long after it has left the Service.
    web["spec"]["terminationGracePeriodSeconds"] = 30.into();
    web["spec"]["containers"][0]["readinessProbe"] =
        json!({ "tcpSocket": { "port": 8080 }, "periodSeconds": 5, "timeoutSeconds": 20 });
    site.apply(json!({
        "apiVersion": "apps/v1", "kind": "Deployment",
        "metadata": { "namespace": "default", "name": "web" },
        "spec": {
            "replicas": 2,
            "selector": { "matchLabels": { "app": "web" } },
            "template": { "metadata": { "labels": { "app": "web" } }, "spec": web["spec"] },
        },
    }));
    let forward = format!(
        "table ip balancer {{ chain out {{ type nat hook output priority -100; \
         ip daddr {} tcp dport 80 dnat to {NODE_PORT}; }}; }}",
        at(BALANCER).ip()
    );
    output(site.switch.command("nft").arg(forward));
}

/// Runs `work` while a new pod sends requests by ClusterIP and by NodePort and keeps a connection
/// open, and an outside client sends requests too. No request of the pod may fail. Returns the
/// outside client's failures.
pub fn under_load(cluster: &Cluster, client: &str, work: impl FnOnce()) -> Vec<String> {
    for (what, address) in [("web", CLUSTER_IP), ("echo", "10.96.0.7:7")] {
        eventually_with_backoff(what, || {
            cluster.node.connect_within(at(address), Duration::from_secs(2))
        });
    }
    let script = format!(
        r#"(while echo open connection; do sleep 1; done | nc 10.96.0.7 7; echo lost the connection) &
        ask() {{ echo "$1 $(wget -q -O - "http://$2/" 2>&1)"; }}
        while :; do ask ClusterIP {CLUSTER_IP}; ask NodePort {NODE_PORT}; usleep {}; done"#,
        REQUEST_INTERVAL.as_micros()
    );
    let client_pod = pod(client, &script);
    cluster.site.apply(client_pod.clone());
    let log = || {
        let route = format!("/api/v1/namespaces/default/pods/{client}/log");
        eventually_with_backoff("the client's log", || {
            cluster.site.api_server().request("GET", &route, String::new())
        })
    };
    let (answered, mut lost_outside) = (AtomicUsize::new(0), Vec::new());
    let counts = || {
        let log = log();
        let count = |lane| log.lines().filter(|line| line.starts_with(lane)).count();
        [count(LANES[0]), count(LANES[1]), count(LANES[2]), answered.load(Relaxed)]
    };
    let all_go_on = || {
        let before = counts();
        eventually_with_backoff("traffic in every lane", || {
            let now = counts();
            before.iter().zip(now).all(|(before, now)| now > before + 2).then_some(()).ok_or(now)
        });
    };
    let ask_from_outside = || match cluster.site.switch.ask(at(BALANCER)) {
        Ok(name) if name.starts_with("web-") => drop(answered.fetch_add(1, Relaxed)),
        other => lost_outside.push(format!("{other:?}")),
    };
    repeat_during(REQUEST_INTERVAL, [ask_from_outside], |_| {
        all_go_on();
        work();
        all_go_on();
    });

    let log = log();
    let lost = log.lines().filter(|line| !LANES.iter().any(|lane| line.starts_with(lane)));
    assert_eq!(Vec::from_iter(lost), [""; 0]);
    println!(
        "answers by ClusterIP, by NodePort, on the open connection and outside: {:?}",
        counts()
    );
    cluster.site.delete(client_pod);
    lost_outside
}

fn service(name: &str, mut spec: Value) -> Value {
    spec["selector"] = json!({ "app": name });
    json!({
        "apiVersion": "v1", "kind": "Service",
        "metadata": { "namespace": "default", "name": name }, "spec": spec,
    })
}

fn pod(name: &str, script: &str) -> Value {
    let command = ["busybox", "sh", "-c", script];
    json!({
        "apiVersion": "v1", "kind": "Pod",
        "metadata": { "namespace": "default", "name": name, "labels": { "app": name } },
        "spec": {
            "automountServiceAccountToken": false,
            "terminationGracePeriodSeconds": 1,
            "containers": [{ "name": "main", "image": BUSYBOX_IMAGE, "command": command }],
        },
    })
}
