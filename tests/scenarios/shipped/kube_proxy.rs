//! kube-proxy as a DaemonSet, under the names that kubeadm gives it.

use nearside_lab::{Cluster, eventually_with_backoff, output};
use serde_json::json;

const IMAGE: &str = "lab.test/kube-proxy:1";

pub fn install(cluster: &Cluster) {
    cluster.containerd.import(IMAGE, &["kube-proxy", "nft"]);
    let (labels, files) = (json!({ "k8s-app": "kube-proxy" }), cluster.site.file(""));
    let command = [
        "kube-proxy",
        "--proxy-mode=nftables",
        &format!("--kubeconfig={}", cluster.site.api_server().admin_kubeconfig().display()),
        &format!("--hostname-override={}", cluster.node.name),
        "--cluster-cidr=10.244.0.0/16",
        "--conntrack-max-per-core=0",
    ];
    cluster.site.apply(json!({
        "apiVersion": "apps/v1", "kind": "DaemonSet",
        "metadata": { "namespace": "kube-system", "name": "kube-proxy" },
        "spec": {
            "selector": { "matchLabels": labels },
            "template": {
                "metadata": { "labels": labels },
                "spec": {
                    "hostNetwork": true,
                    "nodeSelector": { "kubernetes.io/os": "linux" },
                    "containers": [{
                        "name": "kube-proxy", "image": IMAGE, "command": command,
                        "securityContext": { "privileged": true },
                        "volumeMounts": [{ "name": "lab", "mountPath": files, "readOnly": true }],
                    }],
                    "volumes": [{ "name": "lab", "hostPath": { "path": files } }],
                },
            },
        },
    }));
    writes_its_rules(cluster);
}

pub fn rules(cluster: &Cluster) -> String {
    output(cluster.command("nft").args(["list", "ruleset"]))
}

#[track_caller]
pub fn writes_its_rules(cluster: &Cluster) {
    eventually_with_backoff("kube-proxy's rules", || {
        let rules = rules(cluster);
        ["default/web", "default/echo"]
            .iter()
            .all(|name| rules.contains(name))
            .then_some(())
            .ok_or(rules)
    });
}

/// Waits until `program` listens for health checks and metrics on kube-proxy's ports.
#[track_caller]
pub fn ports_go_to(cluster: &Cluster, program: &str) {
    for port in [10249, 10256] {
        eventually_with_backoff(&format!("{program} on port {port}"), || {
            let holder =
                output(cluster.command("ss").args(["-Hltnp", &format!("sport = :{port}")]));
            holder.contains(&format!("\"{program}\"")).then_some(()).ok_or(holder)
        });
    }
}
