//! What the chart's values do to the objects that the API server ends up with.

use nearside_lab::{ApiServer, Site, eventually, eventually_eq, node, output};
use serde_json::{Value, json};

use super::{agent_command, install};

const POD_MONITORS: &str = "/apis/monitoring.coreos.com/v1/namespaces/kube-system/podmonitors";

fn define_pod_monitors(site: &Site) {
    let schema = json!({ "type": "object", "x-kubernetes-preserve-unknown-fields": true });
    site.apply(json!({
        "apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition",
        "metadata": { "name": "podmonitors.monitoring.coreos.com" },
        "spec": {
            "group": "monitoring.coreos.com", "scope": "Namespaced",
            "names": { "kind": "PodMonitor", "plural": "podmonitors" },
            "versions": [{
                "name": "v1", "served": true, "storage": true, "schema": { "openAPIV3Schema": schema },
            }],
        },
    }));
    eventually("the resource", || site.api_server().get(POD_MONITORS));
    // Helm finds the resource through discovery, which the API server updates separately.
    eventually("the resource in discovery", || {
        let mut kubectl = site.switch.command("kubectl");
        kubectl.env("KUBECONFIG", site.api_server().admin_kubeconfig());
        let listed = kubectl.env("HOME", site.file("home")).arg("api-resources").output().unwrap();
        let is_listed = String::from_utf8_lossy(&listed.stdout).contains("podmonitors");
        if is_listed { Ok(()) } else { Err(listed) }
    });
}

#[test]
fn extras_reach_the_pod_and_the_pod_monitors_port_answers_another_machine() {
    let site = Site::with_api_server();
    define_pod_monitors(&site);
    let variable = json!({ "name": "TZ", "value": "UTC" });
    let volume = json!({ "name": "scratch", "emptyDir": {} });
    let mount = json!({ "name": "scratch", "mountPath": "/scratch" });
    let values = json!({
        "apiServer": ApiServer::URL, "podMonitor": { "enabled": true },
        "extraEnv": [variable], "extraVolumes": [volume], "extraVolumeMounts": [mount],
    });
    let daemon_set = install(&site, &values);
    let template = &daemon_set["spec"]["template"];
    let container = &template["spec"]["containers"][0];
    let has = |list: &Value, item| list.as_array().unwrap().contains(item);
    assert!(has(&container["env"], &variable) && has(&container["volumeMounts"], &mount));
    assert!(has(&template["spec"]["volumes"], &volume));

    let monitor =
        site.api_server().get(&format!("{POD_MONITORS}/nearside")).unwrap()["spec"].take();
    assert_eq!(monitor["selector"]["matchLabels"], template["metadata"]["labels"]);
    let port = &container["ports"][0];
    assert_eq!(monitor["podMetricsEndpoints"][0]["port"], port["name"]);
    site.apply(node("n1", &[]));
    let mut node = site.bare_node("n1");
    node.launch_agent(&mut agent_command(&site, &node, &daemon_set));
    for ip in node.addresses() {
        let target = (ip, port["containerPort"].as_u64().unwrap() as u16).into();
        let status = || site.switch.get(target, "/metrics").ok().map(|(status, ..)| status);
        eventually_eq(status, Some(200));
    }
}

#[test]
fn agents_of_0_1_0_that_announce_addresses_are_replaced_one_at_a_time() {
    let site = Site::with_api_server();
    let at_once = |values: &Value| {
        install(&site, values)["spec"]["updateStrategy"]["rollingUpdate"]["maxUnavailable"].take()
    };
    let kubectl = |arguments: &str| {
        let mut kubectl = site.switch.command("kubectl");
        kubectl
            .env("KUBECONFIG", site.api_server().admin_kubeconfig())
            .env("HOME", site.file("home"));
        output(kubectl.arg("--namespace=kube-system").args(arguments.split(' ')));
    };
    // The DaemonSet of 0.1.0 had no version label.
    let make_old = || kubectl("label daemonset/nearside app.kubernetes.io/version-");
    let report_updated = |count: u32| {
        let status =
            json!({ "status": { "desiredNumberScheduled": 3, "updatedNumberScheduled": count } });
        kubectl(&format!("patch daemonset/nearside --subresource=status --type=merge -p={status}"));
    };
    let flags = json!({ "announce-ranges": "10.0.0.240/28" });
    let mut values = json!({ "preset": "kubeedge" });
    assert_eq!(at_once(&values), "100%");
    make_old();
    values["flags"] = flags;
    assert_eq!(at_once(&values), "100%", "those agents announce nothing");
    make_old();
    assert_eq!(at_once(&values), 1);
    report_updated(2);
    assert_eq!(at_once(&values), 1, "one old agent is left");
    report_updated(3);
    assert_eq!(at_once(&values), "100%", "the newer agents leave their addresses to the kernel");
    make_old();
    values["maxUnavailable"] = 3.into();
    assert_eq!(at_once(&values), 3);
}
