//! A real kube-controller-manager, with the lab standing in for the scheduler and the kubelets.

use std::net::IpAddr;

use serde_json::{Value, json};

use crate::{ApiServer, Process, Site, eventually, eventually_with_backoff};

pub struct Controllers<'a> {
    api_server: &'a ApiServer,
    _manager: Process,
}

impl<'a> Controllers<'a> {
    pub fn start(site: &'a Site) -> Self {
        let api_server = site.api_server();
        let _manager = start_manager(site, "daemonset,endpointslice,serviceaccount", &[]);
        let account = "/api/v1/namespaces/default/serviceaccounts/default";
        eventually_with_backoff(account, || api_server.get(account));
        Self { api_server, _manager }
    }

    /// Starts the node lifecycle controller. The lab sends no heartbeats, so within seconds the
    /// controller marks every Node unreachable.
    pub fn start_node_lifecycle(site: &Site) -> Process {
        let flags = ["--node-monitor-grace-period=2s", "--node-monitor-period=500ms"];
        start_manager(site, "nodelifecycle", &flags)
    }

    /// Returns the Pods that are bound to `node` or have an affinity for it.
    pub fn pods_of(&self, node: &str) -> Vec<Value> {
        let pods = self.api_server.get("/api/v1/pods").unwrap();
        let is_there = |pod: &&Value| {
            let spec = &pod["spec"];
            spec["nodeName"] == node
                || spec["affinity"].to_string().contains(&format!("[{node:?}]"))
        };
        let pods = pods["items"].as_array().unwrap().iter().filter(is_there);
        pods.map(|pod| json!({ "apiVersion": "v1", "kind": "Pod", "metadata": pod["metadata"], "spec": pod["spec"] })).collect()
    }

    /// Waits for the node's one pod, binds it, and reports it running at `ip`.
    #[track_caller]
    pub fn run_pod_of(&self, node: &str, ip: IpAddr, is_ready: bool) -> Value {
        let pod = eventually("a pod", || self.pods_of(node).pop().ok_or(node));
        let metadata =
            json!({ "name": pod["metadata"]["name"], "namespace": pod["metadata"]["namespace"] });
        if pod["spec"]["nodeName"].is_null() {
            let binding = json!({ "metadata": metadata, "target": { "name": node } });
            let route = format!("{}/binding", crate::api_server::route(&pod));
            self.api_server.request("POST", &route, binding.to_string()).unwrap();
        }
        let status = if is_ready { "True" } else { "False" };
        let ready = json!({ "type": "Ready", "status": status, "lastTransitionTime": "2020-01-01T00:00:00Z" });
        let status = json!({ "phase": "Running", "podIP": ip, "podIPs": [{ "ip": ip }], "conditions": [ready] });
        let report =
            json!({ "apiVersion": "v1", "kind": "Pod", "metadata": metadata, "status": status });
        self.api_server.report("kubelet", &report);
        pod
    }

    /// Deletes a Pod at once, as a kubelet does when the pod has stopped.
    pub fn remove(&self, pod: &Value) {
        let route = format!("{}?gracePeriodSeconds=0", crate::api_server::route(pod));
        self.api_server.request("DELETE", &route, String::new()).unwrap();
    }
}

fn start_manager(site: &Site, controllers: &str, flags: &[&str]) -> Process {
    let mut command = site.switch.command("kube-controller-manager");
    command.arg("--kubeconfig").arg(site.api_server().admin_kubeconfig());
    command.args(["--leader-elect=false", "--secure-port=0", "--controllers", controllers]);
    site.switch.spawn(controllers, command.args(flags))
}
