//! Raspberry Pi OS, whose `uname` aya reads as Linux 1.6.12, and programs attached without a link.

use nearside_lab::{
    ExclusiveProgram, Node, Site, at, output, pretend_to_be_raspberry_pi_os, pretend_to_lack_tcx,
};

use super::is_hooked;
use crate::{
    Stage, VIP,
    tools::{has_row, json, table},
};

fn raspberry_pi_site() -> Site {
    let site = Site::with_manifests();
    pretend_to_be_raspberry_pi_os();
    site
}

fn child_cgroups(node: &Node) -> usize {
    node.cgroup.read_dir().unwrap().flatten().filter(|entry| entry.path().is_dir()).count()
}

#[test]
fn the_agent_serves_restarts_and_cleans_up_whatever_uname_says() {
    let mut stage = Stage::on(raspberry_pi_site());
    assert!(output(stage.node.command("uname").arg("-v")).contains("Debian 1:6.12.47"));
    has_row(&table(&stage.node, "check"), "socket-hooks ok");
    stage.set_backends(&[&stage.a]);
    stage.node.start_agent(&[]);
    drop(stage.node.take_agent());
    assert!(is_hooked(&stage.client));
    assert_eq!(stage.site.unhooked(&stage.client).ask(at(VIP)).unwrap(), "a");
    output(&mut stage.node.nearside("cleanup"));
    assert_eq!(stage.node.hooks_in_use(), [""; 0]);
}

#[test]
fn check_and_run_both_name_a_program_that_has_a_hook_to_itself_and_leave_it() {
    let site = Site::with_manifests();
    let mut node = site.bare_node("n1");
    let before = child_cgroups(&node);
    // This program has the name of the program that release 0.1.0 leaves behind.
    let theirs = ExclusiveProgram::attach(&node, "sock_release");
    let complaint = "another tool's program \"sock_release\"";
    let report = json(&node, "check");
    let failed = report["checks"].as_array().unwrap().iter().find(|row| row["result"] == "fail");
    assert!(failed.unwrap()["detail"].as_str().unwrap().contains(complaint), "{report}");
    assert_eq!(child_cgroups(&node), before);
    node.launch_agent(&mut node.agent_command());
    assert!(!node.wait_until_serving() && node.agent().log().contains(complaint));
    output(&mut node.nearside("cleanup"));
    theirs.detach();
}

#[test]
fn check_works_without_tcx_and_on_a_read_only_cgroup_mount() {
    let site = Site::with_manifests();
    pretend_to_lack_tcx();
    let node = site.bare_node("n1");
    let script = r#"mount --bind "$NEARSIDE_CGROUP" "$NEARSIDE_CGROUP"
        mount -o remount,bind,ro "$NEARSIDE_CGROUP"
        exec "$0" check"#;
    let mut check = node.with_agent_settings("unshare");
    let report = output(check.args(["--mount", "sh", "-ec", script]).arg(nearside_lab::nearside()));
    assert!(report.contains("through clsact") && report.contains("through links"), "{report}");
    assert_eq!(node.hooks_in_use(), [""; 0]);
}

mod from_0_1_0 {
    use super::*;
    use crate::upgrade::from_0_1_0::released;

    /// Runs release 0.1.0 and then its `cleanup`, so that no pin shows whose program is left.
    fn leave_a_program(node: &mut Node) {
        let mut run = node.with_agent_settings(released());
        node.launch_agent(run.arg("run").arg(node.source.0).arg(&node.source.1));
        assert!(!node.wait_until_serving());
        output(node.with_agent_settings(released()).arg("cleanup"));
        assert_eq!(node.release_programs(), 1);
    }

    #[test]
    fn the_program_that_it_leaves_on_the_cgroup_is_removed_by_cleanup_and_by_run() {
        let mut stage = Stage::on(raspberry_pi_site());
        stage.node.wipe_datapath();
        let theirs = nearside_lab::ForeignPrograms::attach(&stage.node, "theirs");
        leave_a_program(&mut stage.node);
        output(&mut stage.node.nearside("cleanup"));
        assert_eq!(stage.node.release_programs(), 0);

        leave_a_program(&mut stage.node);
        has_row(&table(&stage.node, "check"), "socket-hooks ok");
        stage.node.start_agent(&[]);
        stage.node.wait_for_log(&["removed the program sock_release"]);
        let before = theirs.runs()[0];
        stage.set_backends(&[&stage.a]);
        assert!(is_hooked(&stage.client) && theirs.runs()[0] > before);
    }
}
