//! How the agent raises conntrack's limits, which are machine-wide and so need a VM of their own.

use nearside_lab::{Node, Site, at, must_be_in_a_vm_with, nearside, output};

use crate::{Stage, VIP, tools};

const MAX: &str = "nf_conntrack_max";
const BUCKETS: &str = "nf_conntrack_buckets";
const ESTABLISHED: &str = "nf_conntrack_tcp_timeout_established";
/// `MAX` and `BUCKETS` can be written only in the initial network namespace.
const FIRST_NAMESPACE: &str = "--net=/proc/1/ns/net";
const DAY: u32 = 24 * 3600;
/// These are the kernel's limits on a small board, with a timeout that an operator has shortened.
const LOW: [u32; 3] = [4096, 1024, 3600];

fn in_the_first_namespace(script: &str) -> String {
    must_be_in_a_vm_with("nearside.conntrack");
    let script = format!("cd /proc/sys/net/netfilter && {script}");
    output(std::process::Command::new("nsenter").args([FIRST_NAMESPACE, "sh", "-ec", &script]))
}

fn set_limits([max, buckets, established]: [u32; 3]) {
    in_the_first_namespace(&format!(
        "echo {buckets} >{BUCKETS}; echo {max} >{MAX}; echo {established} >{ESTABLISHED}"
    ));
}

fn limits() -> Vec<u32> {
    let printed = in_the_first_namespace(&format!("cat {MAX} {BUCKETS} {ESTABLISHED}"));
    printed.lines().map(|line| line.parse().unwrap()).collect()
}

/// Starts an agent in the initial network namespace, as on a real node, and returns the limits
/// then.
fn limits_under_an_agent(before: [u32; 3], flags: &[&str]) -> Vec<u32> {
    set_limits(before);
    let site = Site::with_manifests();
    let mut node = site.bare_node("n1");
    let mut agent = node.with_agent_settings("nsenter");
    agent.arg(FIRST_NAMESPACE).arg(nearside()).args(["run", "--manifests"]).arg(site.manifests());
    node.launch_agent(agent.args(flags));
    assert!(node.wait_until_serving(), "the agent has exited");
    assert_eq!(warnings_of_the_size(&node), [""; 0]);
    limits()
}

fn warnings_of_the_size(node: &Node) -> Vec<String> {
    let log = node.agent().log();
    let warnings = log.lines().filter(|line| line.contains("WARN") && line.contains(MAX));
    warnings.map(String::from).collect()
}

#[test]
fn low_conntrack_limits_are_raised_to_kube_proxys() {
    assert_eq!(limits_under_an_agent(LOW, &[]), [131_072, 32_768, DAY]);
}

#[test]
fn low_conntrack_limits_are_raised_to_max_flows() {
    assert_eq!(limits_under_an_agent(LOW, &["--max-flows=262144"]), [262_144, 65_536, DAY]);
}

#[test]
fn high_conntrack_limits_are_never_lowered() {
    let high = [524_288, 131_072, 5 * DAY];
    assert_eq!(limits_under_an_agent(high, &["--max-flows=8192"]), high);
}

#[test]
fn an_agent_that_cannot_raise_a_low_conntrack_limit_warns_and_serves() {
    set_limits(LOW);
    let mut stage = Stage::new();
    stage.node.sysctl(&format!("netfilter/{ESTABLISHED}"), "3600");
    stage.node.start_agent(&[]);
    stage.set_backends(&[&stage.a]);
    stage.site.unhooked(&stage.client).reaches(at(VIP), &["a"]);

    assert_eq!(limits(), LOW);
    assert!(!warnings_of_the_size(&stage.node).is_empty(), "the log names {MAX}");
    let warnings = tools::json(&stage.node, "status")["agent"]["warnings"].to_string();
    assert!(warnings.contains(MAX), "{warnings}");
    // The timeout is per network namespace, so the agent can still raise it.
    let timeout =
        output(stage.node.command("cat").arg(format!("/proc/sys/net/netfilter/{ESTABLISHED}")));
    assert_eq!(timeout.trim(), DAY.to_string());
}
