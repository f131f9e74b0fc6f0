//! The agent repairs what other tools remove, and is unhealthy for as long as it cannot.

use std::{fs, io::Write, net::SocketAddr, path::Path, process::Stdio};

use nearside_lab::{
    ExclusiveProgram, Node, Site, at, eventually, eventually_eq, lacks_tcx, output,
    pretend_to_lack_tcx,
};
use rustix::process::Signal;
use serde_json::json;

use super::{is_hooked, wait_for_status};
use crate::{Stage, VIP, tools::json};

const CHECK_PORT: u16 = 31_000;

/// Returns a stage whose Service has a local backend and a `healthCheckNodePort`.
fn stage_on(site: Site) -> Stage {
    let mut stage = Stage::on(site);
    let service = stage.service.clone().balanced(json!([])).with("externalTrafficPolicy", "Local");
    stage.service = service.with("healthCheckNodePort", CHECK_PORT);
    stage.site.apply(&stage.service);
    stage.set_backends(&[&stage.a]);
    stage
}

/// Waits until every health check agrees. The agent stays live either way.
#[track_caller]
fn wait_for_health(stage: &Stage, is_healthy: bool) {
    let code = if is_healthy { 200 } else { 503 };
    let [proxy, check] = [10_256, CHECK_PORT].map(|port| SocketAddr::from((stage.node.ipv4, port)));
    for (server, path) in [(proxy, "/healthz"), (proxy, "/readyz"), (check, "/")] {
        wait_for_status(&stage.site.switch, server, path, code);
    }
    wait_for_status(&stage.site.switch, proxy, "/livez", 200);
    eventually("a status that agrees", || {
        let agent = json(&stage.node, "status")["agent"].take();
        let agrees = agent["healthy"] == is_healthy && (agent["damage"] == json!([])) == is_healthy;
        agrees.then_some(()).ok_or(agent)
    });
}

fn pins(node: &Node) -> Vec<String> {
    let found = node.command("find").arg(node.pin_dir()).args(["-type", "f"]).output().unwrap();
    let mut pins = Vec::from_iter(String::from_utf8(found.stdout).unwrap().lines().map(Into::into));
    pins.sort();
    pins
}

fn detach(node: &Node, link: &str) {
    let pin = node.pin_dir().join("links").join(link);
    output(node.command("bpftool").args(["link", "detach", "pinned"]).arg(pin));
}

/// Pauses the agent while `damage` runs, so that the agent starts no repair between its steps.
fn at_once<T>(node: &Node, damage: impl FnOnce() -> T) -> T {
    node.agent().pause();
    let result = damage();
    node.agent().signal(Signal::CONT);
    result
}

/// Detaches `sock_release`, and puts an exclusive program in its place, so that the agent cannot
/// attach the hook again.
pub fn displace_a_hook(node: &Node) -> ExclusiveProgram {
    at_once(node, || {
        detach(node, "sock_release");
        ExclusiveProgram::attach(node, "theirs")
    })
}

/// Counts nearside's programs on a device, whether they are attached through TCX or as filters.
fn programs_on(node: &Node, device: &str) -> usize {
    let filters = ["ingress", "egress"].map(|direction| {
        let shown = output(node.command("tc").args(["filter", "show", "dev", device, direction]));
        shown.lines().filter(|line| line.contains("nearside_")).count()
    });
    filters.iter().sum::<usize>() + node.tcx_programs(device)
}

#[test]
fn deleted_pins_are_restored_with_the_folders_lock() {
    let mut stage = stage_on(Site::with_manifests());
    let (node, folder) = (&stage.node, stage.node.pin_dir());
    eventually_eq(|| programs_on(node, "pod4"), 2);
    let whole = pins(node);
    type Damage<'a> = &'a dyn Fn(&Path) -> std::io::Result<()>;
    let damages: [Damage; 3] = [
        &|folder| {
            fs::remove_file(node.pinned_map("frontends"))?;
            fs::remove_file(folder.join("links/connect4"))
        },
        &|folder| fs::rename(folder, folder.with_file_name("moved")),
        &|folder| {
            fs::remove_dir_all(folder.with_file_name("moved")).and(fs::remove_dir_all(folder))
        },
    ];
    for damage in damages {
        at_once(node, || {
            damage(&folder).unwrap();
            assert!(is_hooked(&stage.client));
        });
        eventually_eq(|| pins(node), whole.clone());
    }
    node.wait_for_log(&["pinned frontends, connect4 again"]);
    node.wait_for_log(&["removed the pin folder"]);
    let second = node.agent_command().output().unwrap();
    assert!(String::from_utf8_lossy(&second.stderr).contains("an agent is running"));
    stage.set_backends(&[&stage.b]);
    wait_for_health(&stage, true);

    drop(stage.node.take_agent());
    assert!(is_hooked(&stage.client));
    assert_eq!(programs_on(&stage.node, "eth0"), 2);
    output(&mut stage.node.nearside("cleanup"));
    assert_eq!((stage.node.hooks_in_use().len(), programs_on(&stage.node, "eth0")), (0, 0));
}

#[test]
fn an_agent_exits_if_another_process_has_locked_a_new_pin_folder() {
    let site = Site::with_manifests();
    let mut node = site.node("n1", "shop");
    let _lock = at_once(&node, || {
        fs::remove_dir_all(node.pin_dir()).and(fs::create_dir(node.pin_dir())).unwrap();
        fs::File::open(node.pin_dir()).inspect(|folder| folder.lock().unwrap()).unwrap()
    });
    node.wait_for_log(&["another process has replaced the pin folder"]);
    let mut agent = node.take_agent();
    eventually_eq(|| agent.has_exited(), true);
    assert_eq!(pins(&node), [""; 0]);
}

#[test]
fn the_node_serves_but_is_unhealthy_while_the_bpf_file_system_is_missing() {
    let stage = stage_on(Site::with_manifests());
    let mount = stage.site.file("bpf");
    output(stage.node.command("umount").arg("--lazy").arg(&mount));
    wait_for_health(&stage, false);
    stage.node.wait_for_log(&["unhealthy until", "not on a BPF file system"]);
    assert!(is_hooked(&stage.client));
    output(stage.node.command("mount").args(["-t", "bpf", "bpf"]).arg(&mount));
    wait_for_health(&stage, true);
    stage.set_backends(&[&stage.b]);
    assert_eq!(programs_on(&stage.node, "eth0"), 2);
}

#[test]
fn a_detached_hook_is_attached_again_and_the_node_is_unhealthy_while_it_cannot_be() {
    let mut stage = stage_on(Site::with_manifests());
    let hooks = stage.node.hooks_in_use();
    let theirs = displace_a_hook(&stage.node);
    detach(&stage.node, "connect4");
    wait_for_health(&stage, false);
    stage.node.wait_for_log(&["cannot attach sock_release again", "\"theirs\""]);
    stage.node.wait_for_log(&["detached the hook connect4"]);
    assert!(is_hooked(&stage.client));

    theirs.detach();
    wait_for_health(&stage, true);
    drop(stage.node.take_agent());
    assert_eq!(stage.node.hooks_in_use(), hooks);
}

#[test]
fn deleted_filters_and_qdiscs_are_restored() {
    let site = Site::with_manifests();
    pretend_to_lack_tcx();
    let stage = stage_on(site);
    let node = &stage.node;
    // Otherwise the agent would wait for the pod's CNI plugins before attaching to the device.
    node.add_clsact("pod4");
    node.ip("link set pod4 mtu 1400\naddress add 10.9.9.9/32 dev pod4");
    let tc = |words: &str| output(node.command("tc").args(words.split(' ')));
    let wait_until_whole =
        || eventually_eq(|| ["eth0", "pod4"].map(|d| programs_on(node, d)), [2; 2]);
    for damages in [
        ["filter delete dev eth0 ingress", "qdisc delete dev pod4 clsact"],
        ["qdisc delete dev eth0 clsact", "filter delete dev pod4 egress"],
    ] {
        wait_until_whole();
        damages.into_iter().for_each(|damage| drop(tc(damage)));
    }
    wait_until_whole();
    node.wait_for_log(&["something else has taken programs off"]);
    assert_eq!(stage.site.unhooked(&stage.client).ask(at(VIP)).unwrap(), "a");

    // Unlike `clsact`, an `ingress` qdisc cannot hold the egress program.
    at_once(node, || ["qdisc delete dev eth0 clsact", "qdisc add dev eth0 ingress"].map(tc));
    eventually_eq(|| tc("filter show dev eth0 ingress").contains("nearside_in"), true);
    assert!(!tc("filter show dev eth0 ingress").contains("nearside_out"));
}

/// These scenarios need TCX or tables with owners, which Linux 5.10 lacks.
mod on_the_host {
    use super::*;

    #[test]
    fn tcx_links_that_are_detached_or_unpinned_are_restored() {
        assert!(!lacks_tcx(), "this scenario needs Linux 6.6");
        let stage = stage_on(Site::with_manifests());
        let node = &stage.node;
        eventually_eq(|| programs_on(node, "pod4"), 2);
        let whole = pins(node);
        at_once(node, || {
            detach(node, &format!("nearside_in@{}", node.device_index("eth0")));
            let pin = format!("links/nearside_out@{}", node.device_index("pod4"));
            fs::remove_file(node.pin_dir().join(pin)).unwrap();
            eventually_eq(|| ["eth0", "pod4"].map(|device| programs_on(node, device)), [1; 2]);
        });
        node.wait_for_log(&["taken programs off \"eth0\" and 1 more"]);
        eventually_eq(|| ["eth0", "pod4"].map(|device| programs_on(node, device)), [2; 2]);
        eventually_eq(|| pins(node), whole);
    }

    #[test]
    fn the_node_is_unhealthy_while_its_table_cannot_be_written_or_is_removed_again_and_again() {
        let stage = stage_on(Site::with_manifests());
        let (node, unhooked) = (&stage.node, stage.site.unhooked(&stage.client));
        // Only the process that owns a table can change it, and the table ends with that process.
        let (reader, mut commands) = std::io::pipe().unwrap();
        let owner = node.spawn("nft", node.command("nft").arg("-i").stdin(Stdio::from(reader)));
        writeln!(commands, "flush ruleset; add table inet nearside {{ flags owner; }}").unwrap();
        wait_for_health(&stage, false);
        drop(owner);
        wait_for_health(&stage, true);
        assert_eq!(unhooked.ask(at(VIP)).unwrap(), "a");

        eventually("the damage in the status", || {
            node.nft("flush ruleset");
            let damage = json(node, "status")["agent"]["damage"].take();
            damage.to_string().contains("keeps changing").then_some(()).ok_or(damage)
        });
        wait_for_health(&stage, true);
        assert_eq!(unhooked.ask(at(VIP)).unwrap(), "a");
    }

    #[test]
    fn elements_are_restored_even_if_the_notification_of_their_loss_is_lost() {
        let stage = stage_on(Site::with_manifests());
        let node = &stage.node;
        let addresses =
            Vec::from_iter((0..20_000).map(|n| format!("10.1.{}.{}", n / 256, n % 256)));
        let flood = format!(
            "table ip theirs {{ set many {{ type ipv4_addr; elements = {{ {} }}; }}; }}",
            addresses.join(",")
        );
        fs::write(stage.site.file("flood.nft"), flood).unwrap();
        at_once(node, || {
            output(node.command("nft").arg("-f").arg(stage.site.file("flood.nft")));
            node.nft("flush map inet nearside backends4");
        });
        stage.site.unhooked(&stage.client).reaches(at(VIP), &["a"]);
        assert!(!node.agent().log().contains("something else"), "the notification was not lost");
    }
}
