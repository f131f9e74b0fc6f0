//! A pool of nodes whose agents are peers. Each pod is the only endpoint of its own Service.

use std::{
    fs,
    net::SocketAddr,
    path::{Path, PathBuf},
    process::Command,
};

use serde_json::{Value, json};

use crate::{
    Chart, Host, Node, Server, Service, Site, container_command, eventually, eventually_eq,
    nearside, node, runtime::Runtime,
};

const TARGET_PORT: u16 = 8080;

pub struct Pool {
    pub members: Vec<Member>,
    pub site: Site,
}

pub struct Member {
    /// Each network namespace, with its server and the UID of the pod that is there now. The server
    /// answers with that UID.
    pub places: Vec<(Host, Server, String)>,
    pub node: Node,
    runtime: Runtime,
    number: usize,
    follows_the_manifest: bool,
}

impl Pool {
    pub const KEY: &str = "a-key-that-the-lab-shares";
    pub const PORT: u16 = 10_357;

    /// Starts one node with `labels` for each entry of `pods`, with that many pods. Returns once
    /// every agent sees all of its peers alive.
    pub fn start(pods: &[usize], labels: &[(&str, &str)]) -> Self {
        Self::on(Site::with_api_server(), pods, labels)
    }

    /// Works like [`Self::start`], on any kind of site.
    pub fn on(site: Site, pods: &[usize], labels: &[(&str, &str)]) -> Self {
        let mut pool = Self::without_agents(site, pods, labels);
        pool.publish_addresses();
        pool.members.iter_mut().for_each(Member::start_agent);
        pool.wait_for_peers();
        pool
    }

    /// Makes the nodes of [`Self::start`], but starts no agent. The agents will get their flags
    /// from `deploy/nearside.yaml` and have no key yet, and the Services use pods in any pool.
    pub fn of_the_manifest(pods: &[usize], labels: &[(&str, &str)]) -> Self {
        let mut pool = Self::without_agents(Site::with_api_server(), pods, labels);
        for member in &mut pool.members {
            member.follows_the_manifest = true;
            fs::remove_file(member.key_file()).unwrap();
        }
        pool.publish_addresses();
        pool
    }

    fn without_agents(site: Site, pods: &[usize], labels: &[(&str, &str)]) -> Self {
        let members =
            (1..).zip(pods).map(|(number, &pods)| Member::new(&site, number, pods, labels));
        Self { members: members.collect(), site }
    }

    /// Tells the API server where the pods are now.
    pub fn publish_addresses(&self) {
        for (member, (host, _, uid)) in
            self.members.iter().flat_map(|m| m.places.iter().map(move |p| (m, p)))
        {
            let ip = member.frontend_of(uid).ip().to_string();
            let locality = if member.follows_the_manifest { "any" } else { "pool" };
            let service = Service::new(uid, &ip)
                .tcp(80, TARGET_PORT)
                .annotated("nearside/locality", locality);
            self.site.apply(&service);
            self.site.apply(service.slice(&[]).and(host, pod_reference(uid)));
        }
    }

    /// Returns the frontend of each pod's Service, and the answer that the frontend must give.
    pub fn services(&self) -> Vec<(SocketAddr, String)> {
        let of = |member: &Member| {
            Vec::from_iter(member.uids().map(|uid| (member.frontend_of(&uid), uid)))
        };
        self.members.iter().flat_map(of).collect()
    }

    #[track_caller]
    pub fn wait_for_peers(&self) {
        for member in &self.members {
            eventually_eq(|| member.peer_states(), vec!["alive"; self.members.len() - 1]);
        }
    }

    /// Drops all packets to and from a member, while its link stays up.
    pub fn set_cut_off(&self, member: usize, is_cut_off: bool) {
        let place = if is_cut_off { "nomaster" } else { "master site" };
        self.site.switch.ip(&format!("link set node{} {place}", member + 1));
    }
}

pub fn pod_reference(uid: &str) -> Value {
    json!({ "targetRef": { "kind": "Pod", "name": uid, "uid": uid } })
}

fn node_object(of: &Node, labels: &[(&str, &str)]) -> Value {
    let mut object = node(&of.name, labels);
    object["status"]["addresses"] = json!([{ "type": "InternalIP", "address": of.ipv4 }]);
    object
}

impl Member {
    fn new(site: &Site, number: usize, pods: usize, labels: &[(&str, &str)]) -> Self {
        let name = format!("n{number}");
        let node = site.bare_node(&name);
        site.apply(node_object(&node, labels));
        let places = (1..=pods).map(|index| {
            let uid = format!("pod-{number}-{index}");
            let host = node.pod(&uid);
            let server = host.serve_as(TARGET_PORT, &uid);
            (host, server, uid)
        });
        let runtime = Runtime::start(site.file(&format!("{name}.sock")));
        let member =
            Self { places: places.collect(), node, runtime, number, follows_the_manifest: false };
        fs::write(member.key_file(), Pool::KEY).unwrap();
        member.tell_runtime();
        member
    }

    /// Applies the member's Node object again, with other labels and another `spec`.
    pub fn change_node(&self, site: &Site, labels: &[(&str, &str)], spec: Value) {
        let mut object = node_object(&self.node, labels);
        object["spec"] = spec;
        site.apply(object);
    }

    pub fn key_file(&self) -> PathBuf {
        self.runtime.socket().with_extension("keys")
    }

    pub fn launch_agent(&mut self) {
        if self.follows_the_manifest {
            return self.node.launch_agent(&mut self.command_of_the_manifest());
        }
        self.launch_build(&nearside());
    }

    /// Starts an agent from this binary, which may be of another release.
    pub fn launch_build(&mut self, binary: &Path) {
        let mut command = self.node.with_agent_settings(binary);
        command
            .args(["run", self.node.source.0])
            .arg(&self.node.source.1)
            .arg("--peer-key-file")
            .arg(self.key_file())
            .arg("--runtime-socket")
            .arg(self.runtime.socket());
        self.node
            .launch_agent(command.arg("--announce-ranges=10.0.0.240/28,fd00::f0/124,192.0.2.0/24"));
    }

    /// Returns the DaemonSet's command, with the lab's files in place of those that it mounts.
    pub fn command_of_the_manifest(&self) -> Command {
        let daemonset = Chart::manifest().into_iter().find(|object| object["kind"] == "DaemonSet");
        let mut command =
            container_command(&daemonset.unwrap(), self.node.with_agent_settings(nearside()));
        for (variable, file) in [
            ("NEARSIDE_PEER_KEY_FILE", self.key_file()),
            ("NEARSIDE_RUNTIME_SOCKET", self.runtime.socket().into()),
        ] {
            if command.get_envs().any(|(name, _)| name == variable) {
                command.env(variable, file);
            }
        }
        command.env("NEARSIDE_KUBECONFIG", &self.node.source.1);
        command
    }

    #[track_caller]
    pub fn start_agent(&mut self) {
        self.launch_agent();
        assert!(self.node.wait_until_serving(), "the agent has exited");
    }

    /// Leaves the node as it would be after a reboot, with no BPF pins and a snapshot from an
    /// earlier boot.
    pub fn power_off(&mut self) {
        assert!(self.node.take_agent().terminate().success());
        self.node.wipe_datapath();
        self.node.change_snapshot("boot_id", "an earlier one");
    }

    /// Gives each pod the address of its neighbour, and tells the container runtime.
    pub fn shuffle_pods(&mut self) {
        let mut uids = Vec::from_iter(self.uids());
        uids.rotate_left(1);
        for ((_, server, place), uid) in self.places.iter_mut().zip(uids) {
            server.answer_as(&uid);
            *place = uid;
        }
        self.tell_runtime();
    }

    pub fn tell_runtime(&self) {
        self.runtime
            .set_pods(self.places.iter().map(|(host, _, uid)| (uid.clone(), host.ipv4.into())));
    }

    fn uids(&self) -> impl Iterator<Item = String> {
        self.places.iter().map(|(.., uid)| uid.clone())
    }

    pub fn frontend_of(&self, uid: &str) -> SocketAddr {
        ([10, 96, self.number as u8, uid.rsplit('-').next().unwrap().parse().unwrap()], 80).into()
    }

    /// Returns the `peers` section of `nearside status`.
    #[track_caller]
    pub fn status(&self) -> Value {
        eventually("the agent's status", || {
            let printed =
                self.node.nearside("status").args(["-o", "json"]).output().unwrap().stdout;
            let status: Value = serde_json::from_slice(&printed).unwrap_or_default();
            let peers = status["agent"]["peers"].clone();
            if peers.is_object() { Ok(peers) } else { Err(peers) }
        })
    }

    pub fn peer_states(&self) -> Vec<String> {
        let state = |peer: &Value| peer["state"].as_str().unwrap().into();
        self.status()["nodes"].as_array().unwrap().iter().map(state).collect()
    }
}
