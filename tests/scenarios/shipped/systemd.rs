//! A site with no cluster, where real systemd runs the unit.

use std::{fs, path::Path, process::Command};

use nearside_lab::{Node, Process, Service, Site, at, eventually, output};

use super::{
    manual::{self, INSTALL},
    wait_until_clean,
};
use crate::{TARGET_PORT, VIP};

/// Prepares the VM, whose root is read-only and has no BPF file system, and hides this machine's
/// units from systemd.
const PREPARE: &str = "
    mkdir /run/etc /run/etc-work
    mount -t overlay -o lowerdir=/etc,upperdir=/run/etc,workdir=/run/etc-work overlay /etc
    mount -t tmpfs tmpfs /etc/systemd/system
    for target in default sysinit basic multi-user; do
        echo '[Unit]' >/etc/systemd/system/$target.target
    done
    mount -t tmpfs tmpfs /usr/local
    mkdir /usr/local/bin /usr/local/lib
    mount -t bpf bpf /sys/fs/bpf";

#[test]
#[ignore = "run by `cargo xtask test --systemd`"]
fn the_manuals_systemd_commands_work_as_written() {
    nearside_lab::must_be_in_a_vm_with_a_disk();
    let site = Site::with_manifests();
    let node = site.bare_node("n1");
    let [backend, client] = ["a", "client"].map(|name| node.pod(name));
    let _server = backend.serve(TARGET_PORT);
    output(Command::new("sh").args(["-ec", PREPARE]));
    let systemd = start_systemd(&node);
    let inside = |words: &str| {
        let mut nsenter = node.command("nsenter");
        nsenter.arg(format!("--pid=/proc/{}/ns/pid_for_children", systemd.pid()));
        nsenter.arg(format!("--mount=/proc/{}/ns/mnt", systemd.pid())).arg("--wd=.");
        nsenter.args(words.split(' '));
        nsenter
    };
    eventually("systemd start", || fs::metadata("/run/systemd/private"));

    manual::follow(&mut inside("sh"), INSTALL, "Without a cluster");
    // `systemd-analyze` writes to /tmp. The mount is private, because the checkout may be in /tmp.
    let verify = "mount -t tmpfs tmpfs /tmp && systemd-analyze verify nearside.service";
    let verdict = inside("unshare --mount sh -c").arg(verify).output().unwrap();
    assert!(verdict.status.success() && verdict.stderr.is_empty(), "{verdict:?}");
    let service = Service::new("s", "10.96.0.80").tcp(80, TARGET_PORT);
    let objects =
        serde_json::Value::Array(vec![(&service).into(), service.slice(&[&backend]).into()]);
    fs::write("/etc/nearside/manifests/s.json", objects.to_string()).unwrap();
    client.reaches(at(VIP), &["a"]);

    println!("A killed agent is started again");
    output(&mut inside("systemctl kill --signal=KILL nearside"));
    assert_eq!(client.ask(at(VIP)).unwrap(), "a");
    eventually("an agent that is healthy", || match node.get(at("127.0.0.1:10256"), "/healthz") {
        Ok((200, ..)) if output(&mut inside("systemctl show nearside")).contains("NRestarts=1") => {
            Ok(())
        }
        other => Err(other),
    });

    manual::follow(&mut inside("sh"), INSTALL, "The systemd unit");
    wait_until_clean();
    assert!(!Path::new("/etc/systemd/system/nearside.service").is_symlink());
}

fn start_systemd(node: &Node) -> Process {
    let mut unshare = node.command("unshare");
    unshare.args(["--pid", "--kill-child", "--mount-proc", "/lib/systemd/systemd"]);
    unshare.env("container", "lab").env("SYSTEMD_UNIT_PATH", "/etc/systemd/system");
    node.spawn("systemd", &mut unshare)
}
