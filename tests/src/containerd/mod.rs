//! Real containerd on a lab node, making pod sandboxes with runc and the CNI plugins.

mod config;
mod cri;
mod image;

use std::{
    env,
    fs::File,
    ops::Deref,
    path::{Path, PathBuf},
    process::Command,
};

use fake_cri::messages;
pub use image::BUSYBOX as BUSYBOX_IMAGE;
use prost::Message;
use serde_json::Value;

use crate::{Host, Node, Process, eventually, must_be_in_a_vm_with_a_disk, output};

/// A running containerd. Dropping it kills the daemon with SIGKILL, which leaves its pods running.
pub struct Containerd {
    _daemon: Process,
}

/// A sandbox, whose network the lab can use like that of any other pod.
pub struct Pod {
    id: String,
    host: Host,
}

impl Containerd {
    /// Returns the path of containerd's socket, which is in the lab's private `/run`.
    pub fn socket() -> PathBuf {
        "/run/containerd/containerd.sock".into()
    }

    /// Returns the UID of the pod with this name.
    pub fn uid(name: &str) -> String {
        format!("uid-of-{name}")
    }

    pub fn start(node: &Node) -> Self {
        Self::start_with(node, &config::three_addresses(node))
    }

    /// Starts containerd with a bridged pod network, whose outgoing traffic is masqueraded.
    pub(crate) fn start_with_a_bridge(node: &Node) -> Self {
        let masquerade = "table ip pods { chain out { type nat hook postrouting priority 100; \
            ip saddr 10.244.0.0/16 ip daddr != 10.244.0.0/16 masquerade; }; }";
        output(node.command("nft").arg(masquerade));
        Self::start_with(node, &config::bridge(node))
    }

    fn start_with(node: &Node, plugin: &Value) -> Self {
        must_be_in_a_vm_with_a_disk();
        let mut command = node.command("containerd");
        command
            .env("PATH", search_path())
            .arg("--config")
            .arg(config::write(plugin, &Self::socket()));
        let mut daemon = node.spawn("containerd", &mut command);
        eventually("containerd answer", || {
            assert!(!daemon.has_exited(), "containerd has exited");
            cri::call::<()>(&Self::socket(), "ListPodSandbox", &())
        });
        Self { _daemon: daemon }
    }

    /// Imports the busybox image, which then stays on the VM's disk across boots.
    pub fn import_image(&self) {
        self.import(BUSYBOX_IMAGE, &["busybox"]);
    }

    /// Builds and imports an image that holds these programs from `PATH`.
    pub fn import(&self, name: &str, programs: &[&str]) {
        let mut ctr = Command::new("ctr");
        ctr.env("PATH", search_path()).arg("--address").arg(Self::socket());
        output(
            ctr.args(["--namespace", "k8s.io", "images", "import"])
                .arg(image::build(name, programs)),
        );
    }

    /// Counts all sandboxes, whether they are ready or not.
    pub fn count_sandboxes(&self) -> usize {
        self.call::<messages::ListPodSandboxResponse>("ListPodSandbox", &()).items.len()
    }

    /// Starts a sandbox for the pod `name`. `attempt` is the number of sandboxes that the pod has
    /// had before.
    pub fn run(&self, node: &Node, name: &str, attempt: u32) -> Pod {
        self.run_in(node, name, attempt, 0)
    }

    pub fn run_on_host_network(&self, node: &Node, name: &str, attempt: u32) -> Pod {
        self.run_in(node, name, attempt, messages::NAMESPACE_MODE_NODE)
    }

    /// Stops a sandbox, which frees its addresses. The sandbox stays listed, as it does under a
    /// kubelet.
    pub fn stop(&self, pod: Pod) {
        self.call::<()>(
            "StopPodSandbox",
            &messages::StopPodSandboxRequest { pod_sandbox_id: pod.id },
        )
    }

    fn run_in(&self, node: &Node, name: &str, attempt: u32, network: i32) -> Pod {
        let cgroup = node.cgroup.join("pods").join(format!("{name}-{attempt}"));
        let parent = Path::new("/").join(cgroup.strip_prefix("/sys/fs/cgroup").unwrap());
        let config = messages::PodSandboxConfig {
            metadata: messages::PodSandboxMetadata {
                name: name.into(),
                uid: Self::uid(name),
                namespace: "default".into(),
                attempt,
            },
            linux: messages::LinuxPodSandboxConfig {
                cgroup_parent: parent.display().to_string(),
                security_context: messages::LinuxSandboxSecurityContext {
                    namespace_options: messages::NamespaceOption { network },
                },
            },
        };
        let messages::RunPodSandboxResponse { pod_sandbox_id: id } =
            self.call("RunPodSandbox", &messages::RunPodSandboxRequest { config });

        let request =
            messages::PodSandboxStatusRequest { pod_sandbox_id: id.clone(), verbose: true };
        let status: messages::PodSandboxStatusResponse = self.call("PodSandboxStatus", &request);
        let info: Value = serde_json::from_str(&status.info["info"]).unwrap();
        let namespace = File::open(format!("/proc/{}/ns/net", info["pid"])).unwrap();
        let mut host = Host::new(
            (name, &node.name),
            (node.ipv4, node.ipv6),
            namespace.into(),
            cgroup.join("lab"),
        );
        // The addresses are read from the kernel, so that they do not depend on the CRI call that
        // the agent uses.
        let show = ["-json", "address", "show", "dev", "eth0", "scope", "global"];
        let devices: Value = serde_json::from_str(&output(host.command("ip").args(show))).unwrap();
        let address = |index| devices[0]["addr_info"][index]["local"].as_str().unwrap();
        (host.ipv4, host.ipv6) = (address(0).parse().unwrap(), address(1).parse().unwrap());
        Pod { id, host }
    }

    fn call<T: Message + Default>(&self, method: &str, request: &impl Message) -> T {
        cri::call(&Self::socket(), method, request).unwrap()
    }
}

impl Deref for Pod {
    type Target = Host;

    fn deref(&self) -> &Host {
        &self.host
    }
}

pub(crate) fn search_path() -> String {
    let [folder, rest] = ["LAB_CONTAINERD", "PATH"].map(|name| env::var(name).expect(name));
    format!("{folder}:{rest}")
}
