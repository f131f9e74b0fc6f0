//! `nearside check`, which reports what a machine lacks and how to fix it.

use nearside_lab::{Node, Site, eventually, output};
use serde_json::Value;

use super::{has_row, json, privacy::as_nobody, run, table};

fn finding(report: &Value, name: &str) -> String {
    let check =
        report["checks"].as_array().unwrap().iter().find(|check| check["name"] == name).unwrap();
    format!("{} {}", check["result"].as_str().unwrap(), check["detail"].as_str().unwrap())
}

#[track_caller]
fn finds(node: &Node, flags: &str, name: &str, result: &str, detail: &str) {
    eventually(&format!("{name}: {result} {detail}"), || {
        let found = finding(&json(node, &format!("check {flags}")), name);
        (found.starts_with(result) && found.contains(detail)).then_some(()).ok_or(found)
    });
}

#[test]
fn check_passes_a_suitable_machine_and_names_the_fix_for_what_is_missing() {
    let site = Site::with_manifests();
    let node = site.bare_node("n1");
    let rows = table(&node, "check");
    has_row(&rows, "programs ok");
    has_row(&rows, "traffic-control ok attaches through");
    has_row(&rows, "conntrack ok");
    has_row(&rows, "nftables ok");
    assert!(!node.pin_dir().exists() && node.hooks_in_use().is_empty());

    assert_eq!(run(&node, "check --pin-dir /run").0, 1);
    finds(&node, "--pin-dir /run", "pin-dir", "fail", "mount -t bpf");
    finds(&node, "--cgroup /run", "cgroup", "fail", "not a cgroup v2 folder");
    node.sysctl("ipv4/ip_forward", "0");
    finds(&node, "", "forwarding", "warn", "net.ipv4.ip_forward=1");
}

mod on_the_host {
    use super::*;

    #[test]
    fn check_tells_an_ordinary_user_which_privileges_are_missing() {
        let site = Site::with_manifests();
        let outcome =
            as_nobody(&site, &site.bare_node("n1"), &["check", "-o", "json"]).output().unwrap();
        let report: Value = serde_json::from_slice(&outcome.stdout).unwrap();
        assert_eq!((outcome.status.code(), &report["ok"]), (Some(1), &false.into()));
        assert!(finding(&report, "privileges").contains("CAP_SYS_ADMIN"));
        assert!(finding(&report, "programs").starts_with("skipped"));
    }

    #[test]
    fn a_pod_bridge_that_netfilter_does_not_see_is_a_warning() {
        let site = Site::with_manifests();
        let node = site.bare_node("n1");
        node.ip("link add cni0 type bridge\nlink add pod0 master cni0 type veth peer name peer0");
        for (setting, result) in [("0", "warn"), ("1", "ok")] {
            node.sysctl("bridge/bridge-nf-call-iptables", setting);
            finds(&node, "", "bridge", result, "");
        }
    }

    #[test]
    fn a_forward_policy_of_drop_is_a_warning_until_its_fix_is_applied() {
        let site = Site::with_manifests();
        let node = site.bare_node("n1");
        let shell = |script: &str| output(node.command("sh").args(["-ec", script]));
        for policy in [
            "iptables-nft -P FORWARD DROP",
            "ip6tables-nft -P FORWARD DROP",
            "iptables-legacy -P FORWARD DROP",
            "nft 'table inet filter { chain forward { type filter hook forward priority 0; policy drop; }; }'",
        ] {
            finds(&node, "", "forward-policy", "ok", "");
            shell(policy);
            let warning = finding(&json(&node, "check"), "forward-policy");
            assert!(warning.starts_with("warn"), "{policy}: {warning}");
            shell(warning.split('`').nth(1).unwrap());
        }
        finds(&node, "", "forward-policy", "ok", "");
    }

    #[test]
    fn kube_proxy_and_then_its_leftover_rules_are_warnings() {
        let site = Site::with_api_server();
        let node = site.bare_node("n1");
        finds(&node, "", "kube-proxy", "ok", "not running");
        let kube_proxy = node.start_kube_proxy(&site);
        finds(&node, "", "kube-proxy", "warn", "10249");
        finds(&node, "", "kube-proxy-rules", "ok", "kept up");
        drop(kube_proxy);
        finds(&node, "", "kube-proxy-rules", "warn", "--cleanup");
        for iptables in ["iptables-nft", "iptables-legacy"] {
            output(node.command("nft").args(["flush", "ruleset"]));
            finds(&node, "", "kube-proxy-rules", "ok", "none");
            output(node.command(iptables).args(["-t", "nat", "-N", "KUBE-SERVICES"]));
            finds(&node, "", "kube-proxy-rules", "warn", "--cleanup");
        }
    }
}
