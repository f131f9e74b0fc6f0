//! Nodes that are containers, and agents in a private cgroup namespace, with no `--cgroup`.
//!
//! The machine's cgroups are unmounted for each agent, so a wrong choice stays within the site.

use std::{fs, path::Path, process::Command};

use nearside_lab::{Node, Service, Site, at, nearside, output};

use super::is_hooked;
use crate::{TARGET_PORT, VIP, tools::has_row};

/// Process 1 moves to `init.scope`, as systemd does, and starts the agent in a pod's cgroup.
const BOOT: &str = r#"
    machines=$(findmnt -nt cgroup2 -o target)
    mount --bind "$VISIBLE" /run/lab/cgroups
    umount -l $machines
    echo 0 > "$NODE/cgroup.procs"
    exec unshare $NODE_FLAGS sh -ec '
        echo 0 > "$NODE/init.scope/cgroup.procs"
        (echo 0 > "$NODE/pods/agent/cgroup.procs"; exec unshare $POD_FLAGS "$@") &
        wait $!' sh "$@"
"#;

#[derive(Clone, Copy, Debug)]
struct Layout {
    node_has_namespace: bool,
    pod_has_namespace: bool,
    /// Whether the mount also has the other nodes' cgroups in it.
    sees_other_nodes: bool,
}

fn in_a_container(site: &Site, node: &Node, layout: Layout) -> Command {
    let mount = site.file("cgroups");
    for folder in [&mount, &node.cgroup.join("init.scope"), &node.cgroup.join("pods/agent")] {
        fs::create_dir_all(folder).unwrap();
    }
    let visible: &Path = node.cgroup.ancestors().nth(layout.sees_other_nodes.into()).unwrap();
    let flag = |has_namespace| if has_namespace { "--cgroup" } else { "" };
    let mut command = node.with_agent_settings("unshare");
    command
        .env_remove("NEARSIDE_CGROUP")
        .env("VISIBLE", visible)
        .env("NODE", mount.join(node.cgroup.strip_prefix(visible).unwrap()))
        .env("NODE_FLAGS", flag(layout.node_has_namespace))
        .env("POD_FLAGS", flag(layout.pod_has_namespace))
        .args(["--pid", "--kill-child", "--mount-proc", "sh", "-ec", BOOT, "sh"])
        .arg(nearside());
    command
}

#[test]
fn a_node_that_is_a_container_serves_its_own_processes_and_no_other_nodes() {
    let site = Site::with_manifests();
    let service = Service::new("s", "10.96.0.80").tcp(80, TARGET_PORT).udp(80, TARGET_PORT);
    let other = site.bare_node("other");
    let (backend, others_pod) = (other.pod("a"), other.pod("others-pod"));
    let _server = backend.serve(TARGET_PORT);
    site.apply(&service);
    site.apply(service.slice(&[&backend]));
    for (name, [node_has_namespace, pod_has_namespace, sees_other_nodes]) in [
        ("kind", [true, false, false]),
        ("private-pod", [true, true, false]),
        ("shared-mount", [true, true, true]),
        ("shared-namespace", [false, false, true]),
    ] {
        let layout = Layout { node_has_namespace, pod_has_namespace, sees_other_nodes };
        let mut node = site.bare_node(name);
        let pod = node.pod(&format!("{name}-pod"));
        let mut run = in_a_container(&site, &node, layout);
        node.launch_agent(run.arg("run").arg(node.source.0).arg(&node.source.1));
        assert!(node.wait_until_serving(), "{name}");
        assert_eq!([&node, &pod, &other, &others_pod].map(is_hooked), [true, true, false, false]);
        assert_eq!(pod.ask(at(VIP)).unwrap(), "a");
        if name == "private-pod" {
            let report = output(in_a_container(&site, &node, layout).arg("check"));
            assert!(report.contains("through links") && !report.contains("hostPID"), "{report}");
        }
    }
}

/// Docker gives a container such a namespace. Without privileges, `check` names the cgroup and
/// attaches nothing.
#[test]
fn an_agent_in_a_private_cgroup_namespace_chooses_the_same_cgroup_as_outside_it() {
    let site = Site::with_manifests();
    let (node, nobody) = (site.bare_node("n1"), site.nearside_as_nobody());
    let [outside, inside] = [&[][..], &["--cgroup"]].map(|flags| {
        let mut check = node.command("unshare");
        let report = check.args(flags).arg("setpriv").args(&nobody).arg("check").output().unwrap();
        let report = String::from_utf8(report.stdout).unwrap();
        let row = report.lines().find(|row| row.starts_with("cgroup ")).unwrap();
        Vec::from_iter(row.split_whitespace()).join(" ")
    });
    assert_eq!(inside, outside);
    has_row(&[inside], "cgroup ok /");
}
