//! Installs, updates and removes nearside under a real kubelet, all in one boot of the VM.

use std::{fs, path::Path, thread, time::Duration};

use nearside_lab::{Cluster, Pool, at, eventually_with_backoff};
use serde_json::Value;

use super::{
    kube_proxy,
    manual::{self, INSTALL, MOVING},
    wait_until_clean,
    workload::{self, CLUSTER_IP, under_load},
};

const NOTHING: [&str; 0] = [];
const PEER_SECRET: &str = "/api/v1/namespaces/kube-system/secrets/nearside-peers";

/// This is one long test because booting the cluster takes minutes.
#[test]
#[ignore = "run by `cargo xtask test --kubelet`"]
fn the_manuals_cluster_commands_work_as_written() {
    let cluster = &Cluster::start();
    workload::deploy(cluster);
    follow(cluster, INSTALL, "The image");
    install_where_no_service_works(cluster);
    update(cluster);
    disable_the_node(cluster);
    uninstall(cluster);
    assert!(!is_served(cluster));

    kube_proxy::install(cluster);
    move_from_kube_proxy(cluster);
    go_back(cluster);
    use_the_plain_manifest(cluster);
}

fn install_where_no_service_works(cluster: &Cluster) {
    assert!(!is_served(cluster));
    thread::scope(|scope| {
        scope.spawn(|| follow(cluster, INSTALL, "With Helm"));
        // The VM has no systemd, which would normally mount the BPF file system.
        eventually_with_backoff("the agent ask for a BPF file system", || {
            let status = agent(cluster)["status"].to_string();
            status.contains("is not on a BPF file system").then_some(()).ok_or(status)
        });
        follow(cluster, INSTALL, "The BPF file system");
    });
    kube_proxy::ports_go_to(cluster, "nearside");
    let log = cluster.kubectl("--namespace kube-system logs daemonset/nearside");
    assert!(log.contains("pod addresses come from the runtime"), "{log}");
    assert!(!log.contains("forbidden"), "{log}");
    fits_its_request(&agent(cluster));
    gets_its_peer_key(cluster);
    the_controller_runs(cluster);
}

fn the_controller_runs(cluster: &Cluster) {
    let log = eventually_with_backoff("the controller list the Services", || {
        let log = cluster.kubectl("--namespace kube-system logs deployment/nearside-controller");
        if log.contains("watching ") { Ok(log) } else { Err(log) }
    });
    assert!(!log.contains("forbidden"), "{log}");
    let selector = "app.kubernetes.io/name%3Dnearside-controller";
    fits_its_request(&pods(cluster, "kube-system", selector)[0]);
}

/// Waits until the Job has made the key, and the agent listens for peers.
fn gets_its_peer_key(cluster: &Cluster) {
    eventually_with_backoff("the peers' Secret", || cluster.get(PEER_SECRET));
    // The kubelet adds the file at its next sync of the pod. A changed annotation causes one now.
    let pod = agent(cluster)["metadata"]["name"].take();
    let pod = pod.as_str().unwrap();
    cluster.kubectl(&format!("--namespace kube-system annotate --overwrite pod/{pod} sync=now"));
    let port = format!(":{:04X} ", Pool::PORT);
    eventually_with_backoff("the agent listen for peers", || {
        let read = || fs::read_to_string("/proc/thread-self/net/udp6").unwrap();
        let sockets = cluster.node.within(read);
        sockets.contains(&port).then_some(()).ok_or(sockets)
    });
}

fn update(cluster: &Cluster) {
    let key = cluster.get(PEER_SECRET).unwrap()["data"].take();
    let lost = under_load(cluster, "updating", || {
        let before = agent(cluster);
        follow(cluster, INSTALL, "Changing a flag or the version");
        let after = agent(cluster);
        assert_ne!(after["metadata"]["uid"], before["metadata"]["uid"]);
        assert_eq!(after["spec"]["containers"][0]["args"][1], "--default-locality=node,pool,any");

        println!("== The backends are replaced");
        let old = pods(cluster, "default", "app%3Dweb");
        cluster.kubectl("rollout restart deployment/web");
        eventually_with_backoff("the old backends go", || {
            let now = pods(cluster, "default", "app%3Dweb");
            let is_old =
                |pod: &Value| old.iter().any(|o| o["metadata"]["uid"] == pod["metadata"]["uid"]);
            (!now.iter().any(is_old)).then_some(()).ok_or(now.len())
        });
    });
    assert_eq!(lost, NOTHING);
    assert_eq!(cluster.get(PEER_SECRET).unwrap()["data"], key);
}

fn disable_the_node(cluster: &Cluster) {
    follow(cluster, INSTALL, "Disabling one node");
    wait_until_clean();
    assert!(!is_served(cluster));
    follow(cluster, INSTALL, "Enabling it again");
    eventually_with_backoff("the Service again", || is_served(cluster).then_some(()).ok_or(()));
}

fn uninstall(cluster: &Cluster) {
    follow(cluster, INSTALL, "A Helm release");
    wait_until_clean();
    leaves_no_object(cluster);
}

fn move_from_kube_proxy(cluster: &Cluster) {
    let lost = under_load(cluster, "moving", || {
        follow(cluster, INSTALL, "With Helm");
        kube_proxy::ports_go_to(cluster, "kube-proxy");
        follow(cluster, MOVING, "Stopping kube-proxy");
        kube_proxy::ports_go_to(cluster, "nearside");
        assert!(kube_proxy::rules(cluster).contains("kube-proxy"));
        follow(cluster, MOVING, "Removing its rules");
        let rules = kube_proxy::rules(cluster);
        assert!(!rules.contains("kube-proxy"), "{rules}");
    });
    assert_eq!(lost, NOTHING);
}

fn go_back(cluster: &Cluster) {
    let lost = under_load(cluster, "going-back", || {
        follow(cluster, MOVING, "Going back");
        kube_proxy::writes_its_rules(cluster);
        uninstall(cluster);
        kube_proxy::ports_go_to(cluster, "kube-proxy");
    });
    assert!(lost.len() <= 1, "only the connection that was on the packet path may break: {lost:?}");
}

fn use_the_plain_manifest(cluster: &Cluster) {
    follow(cluster, INSTALL, "Without Helm");
    assert!(Path::new("/sys/fs/bpf/nearside/links/connect4").exists());
    gets_its_peer_key(cluster);
    let key = cluster.get(PEER_SECRET).unwrap()["data"].take();
    follow(cluster, INSTALL, "Without Helm");
    assert_eq!(cluster.get(PEER_SECRET).unwrap()["data"], key);
    follow(cluster, INSTALL, "The plain manifest");
    wait_until_clean();
    leaves_no_object(cluster);
    assert!(is_served(cluster));
}

/// Checks the pod's memory against its request. The pod's cgroup is charged for the BPF maps too.
fn fits_its_request(pod: &Value) {
    let uid = pod["metadata"]["uid"].as_str().unwrap();
    let cgroup = Path::new("/sys/fs/cgroup/kubepods/burstable").join(format!("pod{uid}"));
    let read = |file| fs::read_to_string(cgroup.join(file)).unwrap();
    let mebibytes = |bytes: &str| bytes.trim().parse::<f64>().unwrap() / f64::from(1 << 20);
    let [now, peak] = ["memory.current", "memory.peak"].map(|file| mebibytes(&read(file)));
    let parts = read("memory.stat");
    let [anonymous, files, kernel] = ["anon ", "file ", "kernel "]
        .map(|name| mebibytes(parts.lines().find_map(|line| line.strip_prefix(name)).unwrap()));
    println!(
        "pod {} holds {now:.1} MiB ({anonymous:.1} anonymous, {files:.1} of files, \
         {kernel:.1} in the kernel), and has peaked at {peak:.1}",
        pod["metadata"]["name"]
    );
    let request = pod["spec"]["containers"][0]["resources"]["requests"]["memory"].as_str().unwrap();
    assert!(now < request.trim_end_matches("Mi").parse().unwrap(), "it requests only {request}");
}

#[track_caller]
fn leaves_no_object(cluster: &Cluster) {
    let kinds = "pods,jobs,daemonsets,deployments,replicasets,serviceaccounts,roles,rolebindings,\
        clusterroles,clusterrolebindings";
    let ours = "--selector=app.kubernetes.io/name in \
        (nearside,nearside-controller,nearside-retire,nearside-peer-key)";
    assert!(cluster.get(PEER_SECRET).is_err());
    eventually_with_backoff("the objects go", || {
        let mut kubectl = cluster.command("kubectl");
        let left = nearside_lab::output(kubectl.args(["get", kinds, "-A", "-o", "name", ours]));
        left.is_empty().then_some(()).ok_or(left)
    });
}

#[track_caller]
fn follow(cluster: &Cluster, page: &str, heading: &str) {
    manual::follow(&mut cluster.command("sh"), page, heading);
}

fn is_served(cluster: &Cluster) -> bool {
    let connection = cluster.node.connect_within(at(CLUSTER_IP), Duration::from_secs(5));
    connection.and_then(|connection| connection.ask()).is_ok_and(|name| name.starts_with("web-"))
}

/// Returns the agent's Pod, or null if there is none.
fn agent(cluster: &Cluster) -> Value {
    pods(cluster, "kube-system", "app.kubernetes.io/name%3Dnearside").pop().unwrap_or_default()
}

fn pods(cluster: &Cluster, namespace: &str, selector: &str) -> Vec<Value> {
    let route = format!("/api/v1/namespaces/{namespace}/pods?labelSelector={selector}");
    serde_json::from_value(
        eventually_with_backoff("a list of pods", || cluster.get(&route))["items"].take(),
    )
    .unwrap()
}
