//! The datapath keeps working when the agent stops, and `nearside cleanup` removes all of it.

use std::{fs, os::unix::fs::MetadataExt, process::Command};

use nearside_lab::{Host, Lane, at, eventually_eq, output};

use crate::{Stage, TARGET_PORT, VIP};

const HOOKS: [&str; 9] = [
    "cgroup_inet4_connect",
    "cgroup_inet4_getpeername",
    "cgroup_inet6_connect",
    "cgroup_inet6_getpeername",
    "cgroup_inet_sock_release",
    "cgroup_udp4_recvmsg",
    "cgroup_udp4_sendmsg",
    "cgroup_udp6_recvmsg",
    "cgroup_udp6_sendmsg",
];

fn under_load(client: &Host, work: impl FnOnce()) {
    nearside_lab::under_load(&[Lane::steady(client, at(VIP), "a")], work);
}

fn refusal(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert_eq!(output.status.code(), Some(1));
    String::from_utf8(output.stderr).unwrap()
}

#[test]
fn restarts_lose_nothing_and_cleanup_leaves_nothing() {
    let mut stage = Stage::new();
    stage.set_backends(&[&stage.a]);
    let open = stage.client.connect(at(VIP)).unwrap();
    let frontends = stage.node.set_ids();
    under_load(&stage.client, || (0..20).for_each(|_| stage.node.start_agent(&[])));
    assert_eq!(stage.node.set_ids(), frontends, "an unchanged frontend was written");
    assert_eq!(stage.node.hooks_in_use(), HOOKS);

    assert!(stage.node.take_agent().terminate().success());
    assert_eq!(stage.client.ask(at(VIP)).unwrap(), "a");
    assert_eq!(open.0.peer_addr().unwrap(), at(VIP));

    for _ in 0..2 {
        output(&mut stage.node.nearside("cleanup"));
        assert_eq!(stage.node.hooks_in_use(), [""; 0]);
        assert!(!stage.node.pin_dir().exists());
        assert_eq!(fs::read_dir(stage.site.file("state/n1")).unwrap().count(), 0);
    }
    assert_eq!(open.ask().unwrap(), "a");
}

#[test]
fn a_restart_replaces_the_program_of_each_hook_without_detaching_it() {
    let mut stage = Stage::new();
    let before = stage.node.cgroup_links();
    stage.node.start_agent(&[]);
    let after = stage.node.cgroup_links();
    assert_eq!([before.len(), after.len()], [HOOKS.len(); 2]);
    for (old, new) in before.iter().zip(&after) {
        assert!(old["id"] == new["id"] && old["prog_id"] != new["prog_id"], "{old} became {new}");
    }
}

#[test]
fn what_changed_while_the_agent_was_down_is_caught_up() {
    let mut stage = Stage::new();
    stage.set_backends(&[&stage.a, &stage.b]);
    drop(stage.node.take_agent());
    stage.site.delete(&stage.service);
    stage.node.start_agent(&[]);
    for map in ["frontends", "backends", "members"] {
        eventually_eq(|| stage.node.dump(map).len(), 0);
    }
}

#[test]
fn a_new_map_capacity_takes_effect_without_losing_traffic() {
    let mut stage = Stage::new();
    // Eight backends are more than fit inline in a frontend's entry. All of them answer as "a".
    let pods: Vec<_> = (0..8).map(|index| stage.node.pod(&format!("pod-{index}"))).collect();
    let _servers: Vec<_> = pods.iter().map(|pod| pod.serve_as(TARGET_PORT, "a")).collect();
    stage.site.apply(stage.service.slice(&pods.iter().collect::<Vec<_>>()));
    ["6", "17"]
        .iter()
        .for_each(|protocol| stage.node.wait_for_backends(&format!("{VIP}/{protocol}"), 8));
    let flags = ["--max-backends", "99", "--max-frontends", "99", "--max-affinity", "99"];
    for count in [2, 4, 6] {
        let map_id =
            |stage: &Stage| fs::metadata(stage.node.pinned_map("frontends")).unwrap().ino();
        let before = map_id(&stage);
        under_load(&stage.client, || stage.node.start_agent(&flags[..count]));
        assert_eq!(map_id(&stage) == before, count == 6, "the Service maps are replaced together");
    }
    let mut show = Command::new("bpftool");
    let shown =
        output(show.args(["map", "show", "pinned"]).arg(stage.node.pinned_map("frontends")));
    assert!(shown.contains("max_entries 99 "), "{shown}");
    stage.set_backends(&[&stage.b]);
}

#[test]
fn an_agent_that_cannot_start_says_why_and_leaves_the_datapath_alone() {
    let mut stage = Stage::new();
    stage.set_backends(&[&stage.a]);
    assert!(refusal(&mut stage.node.agent_command()).contains("an agent is running"));
    assert!(refusal(&mut stage.node.nearside("cleanup")).contains("an agent is running"));

    drop(stage.node.take_agent());
    let plain_folder = stage.site.file("");
    let with = |flag| refusal(stage.node.agent_command().arg(flag).arg(&plain_folder));
    assert!(with("--pin-dir").contains("not on a BPF file system"));
    assert!(with("--cgroup").contains("not a cgroup v2 folder"));
    let mistyped = refusal(stage.node.nearside("run").args(["--manifests", "/run/lab/typo"]));
    assert!(mistyped.contains("cannot read --manifests /run/lab/typo"), "{mistyped}");
    assert_eq!(stage.client.ask(at(VIP)).unwrap(), "a");
}

#[test]
fn the_hooks_move_with_the_cgroup_flag() {
    let mut stage = Stage::new();
    stage.set_backends(&[&stage.a]);
    let pods = stage.node.cgroup.join("pods");
    stage.node.start_agent(&["--cgroup", pods.to_str().unwrap()]);
    assert_eq!(stage.node.hooks_in_use(), [""; 0]);
    assert_eq!(stage.client.ask(at(VIP)).unwrap(), "a");
}

mod on_the_host {
    use super::*;

    /// On Linux 6.18 the verifier takes about 0.5 KiB for each instruction that it walks, and
    /// charges that to the agent. At twice this limit, a start no longer fits into 32 MiB.
    #[test]
    fn no_program_makes_the_verifier_walk_over_30_000_instructions() {
        let stage = Stage::new();
        let files = fs::read_dir(format!("/proc/{}/fdinfo", stage.node.agent().pid())).unwrap();
        let texts = files.flatten().filter_map(|file| fs::read_to_string(file.path()).ok());
        let counts = Vec::from_iter(texts.filter_map(|text| {
            text.split_once("verified_insns:")?.1.split_whitespace().next()?.parse::<u32>().ok()
        }));
        assert!(counts.len() > HOOKS.len(), "this scenario needs Linux 5.16");
        assert!(counts.iter().all(|&count| count <= 30_000), "{counts:?}");
    }
}
