//! A whole one-node Kubernetes cluster, which runs only in the VM.
//!
//! The controller manager, the scheduler and a kubelet join the site's API server. The cluster has
//! no kube-proxy and no DNS.

use std::{env, ffi::OsStr, fs, process::Command};

use rustix::mount::{MountFlags, mount};
use serde_json::{Value, json};

use crate::{
    Containerd, Node, Process, Site, containerd, eventually_with_backoff, output, sandbox::path,
};

/// Only the controllers that the scenario needs are run, because each is expensive under emulation.
const CONTROLLERS: &str = "--controllers=daemonset,deployment,replicaset,job,endpointslice,\
    garbagecollector,nodelifecycle,root-ca-cert-publisher,serviceaccount";

pub struct Cluster {
    _daemons: [Process; 3],
    pub containerd: Containerd,
    pub node: Node,
    pub site: Site,
}

impl Cluster {
    pub fn start() -> Self {
        let site = Site::with_api_server();
        let node = site.bare_node("n1");
        let containerd = Containerd::start_with_a_bridge(&node);
        containerd.import_image();
        let kubeconfig = format!("--kubeconfig={}", site.api_server().admin_kubeconfig().display());
        let control = |program, flags: &[&str]| {
            let mut command = site.switch.command(program);
            command.args([&kubeconfig, "--leader-elect=false", "--secure-port=0"]).args(flags);
            site.switch.spawn(program, &mut command)
        };
        let authority = format!("--root-ca-file={}", site.api_server().certificate().display());
        let manager_flags = [CONTROLLERS, &authority, "--node-monitor-grace-period=10m"];
        let _daemons = [
            control("kube-controller-manager", &manager_flags),
            control("kube-scheduler", &[]),
            start_kubelet(&node, &kubeconfig),
        ];
        let cluster = Self { _daemons, containerd, node, site };
        eventually_with_backoff("the node ready", || {
            let node = cluster.get("/api/v1/nodes/n1")?;
            let mut conditions = node["status"]["conditions"].as_array().into_iter().flatten();
            let is_ready = conditions.any(|c| c["type"] == "Ready" && c["status"] == "True");
            (is_ready && node["spec"]["taints"].is_null()).then_some(()).ok_or(node.to_string())
        });
        for route in ["serviceaccounts/default", "configmaps/kube-root-ca.crt"] {
            eventually_with_backoff(route, || {
                cluster.get(&format!("/api/v1/namespaces/default/{route}"))
            });
        }
        cluster
    }

    pub fn get(&self, route: &str) -> Result<Value, String> {
        self.site.api_server().get(route)
    }

    /// Returns a command that runs on the node with the administrator's kubeconfig.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = self.node.command(program);
        command.env("KUBECONFIG", self.site.api_server().admin_kubeconfig());
        command.env("PATH", containerd::search_path());
        command
    }

    #[track_caller]
    pub fn kubectl(&self, words: &str) -> String {
        output(self.command("kubectl").args(words.split(' ')))
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            return;
        }
        let report = "kubectl get pods -A -o wide; kubectl get events -A | tail -n 30
            tail -n 15 /var/log/pods/kube-system_*/*/*.log";
        let _ = self.command("sh").args(["-c", report]).status();
        if env::var_os("LAB_SHELL").is_some() {
            let _ = self.command("bash").arg("--norc").status();
        }
    }
}

fn start_kubelet(node: &Node, kubeconfig: &str) -> Process {
    mount("tmpfs", "/var/log", "tmpfs", MountFlags::empty(), None).unwrap();
    let config = json!({
        "apiVersion": "kubelet.config.k8s.io/v1beta1", "kind": "KubeletConfiguration",
        "containerRuntimeEndpoint": format!("unix://{}", Containerd::socket().display()),
        // The API server has no client certificate, and open access is safe because the VM has no
        // network.
        "authentication": { "anonymous": { "enabled": true }, "webhook": { "enabled": false } },
        "authorization": { "mode": "AlwaysAllow" },
        "resolvConf": "",
        "volumePluginDir": "/var/lib/kubelet/volume-plugins",
        "makeIPTablesUtilChains": false,
        "localStorageCapacityIsolation": false,
        "runtimeRequestTimeout": "10m",
        "evictionHard": { "memory.available": "1Mi" },
    });
    let file = path("kubelet.json");
    fs::write(&file, config.to_string()).unwrap();
    let mut kubelet = node.command("kubelet");
    kubelet.args([kubeconfig, "--hostname-override", &node.name, "--housekeeping-interval=1m"]);
    kubelet.arg(format!("--node-ip={}", node.ipv4)).arg("--config").arg(file);
    node.spawn("kubelet", &mut kubelet)
}
