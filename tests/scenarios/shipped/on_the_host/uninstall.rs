//! `helm uninstall` in a cluster with nodes that nearside cannot serve.

use nearside_lab::{
    ApiServer, Controllers, Site, at, eventually, eventually_eq, node, pretend_to_lack_bpf,
};
use serde_json::{Value, json};

use super::{DAEMON_SET, agent_command, install};

const JOB: &str = "/apis/batch/v1/namespaces/kube-system/jobs/nearside-retire";
const REQUIRED: &str = "requiredDuringSchedulingIgnoredDuringExecution";

#[test]
fn neither_another_architecture_nor_a_kernel_without_bpf_blocks_an_uninstall() {
    let site = Site::with_api_server();
    let controllers = Controllers::start(&site);
    // Each node matches one of the user's own terms, except for the last.
    for (name, arch, board) in [("n1", "arm", "b"), ("riscv", "riscv64", "b"), ("pc", "amd64", "c")]
    {
        let labels =
            [("kubernetes.io/os", "linux"), ("kubernetes.io/arch", arch), ("board", board)];
        site.apply(node(name, &labels));
    }
    let term = |board| json!({ "matchExpressions": [{ "key": "board", "operator": "In", "values": [board] }] });
    let affinity =
        json!({ "nodeAffinity": { REQUIRED: { "nodeSelectorTerms": [term("a"), term("b")] } } });
    let daemon_set = install(&site, &json!({ "apiServer": ApiServer::URL, "affinity": affinity }));
    // A kubelet cannot start a pod whose volume is missing.
    assert!(!daemon_set["spec"]["template"]["spec"]["volumes"].to_string().contains("/sys/fs/bpf"));

    pretend_to_lack_bpf();
    let mut node = site.bare_node("n1");
    node.launch_agent(&mut agent_command(&site, &node, &daemon_set));
    assert!(!node.wait_until_serving());
    let report = crate::tools::json(&node, "check");
    let row = |name| report["checks"].as_array().unwrap().iter().find(|row| row["name"] == name);
    assert!(row("bpf").unwrap()["detail"].as_str().unwrap().contains("CONFIG_BPF_SYSCALL"));
    assert_eq!(row("nftables").unwrap()["result"], "ok", "it does not depend on BPF");
    controllers.run_pod_of("n1", node.ipv4.into(), false);

    let mut helm = site.switch.spawn("helm", &mut site.helm("uninstall"));
    let job = eventually("the hook", || site.api_server().get(JOB));
    let placement = |workload: &Value| workload["spec"]["template"]["spec"]["affinity"].clone();
    assert_eq!(placement(&job), placement(&daemon_set));
    let mut command = site.job_command(&job);
    // New RBAC rules take a moment to apply.
    let mut retire = site.switch.spawn("retire", &mut command);
    let old = eventually("the old pod told to stop", || {
        if retire.has_exited() {
            retire = site.switch.spawn("retire", &mut command);
        }
        let pod = controllers.pods_of("n1").remove(0);
        pod["metadata"]["deletionTimestamp"].is_string().then_some(pod).ok_or(())
    });
    controllers.remove(&old);

    let disabled = site.api_server().get(DAEMON_SET).unwrap();
    node.launch_agent(&mut agent_command(&site, &node, &disabled));
    let readiness = || node.get(at("127.0.0.1:10356"), "/readyz").ok().map(|(status, ..)| status);
    eventually_eq(readiness, Some(200));
    controllers.run_pod_of("n1", node.ipv4.into(), true);
    eventually_eq(|| retire.has_exited(), true);
    assert!(retire.log().contains("every node of DaemonSet kube-system/nearside is clean"));
    site.complete_job("nearside-retire");
    eventually_eq(|| helm.has_exited(), true);
    assert!(site.api_server().get(DAEMON_SET).is_err(), "{}", helm.log());
}
