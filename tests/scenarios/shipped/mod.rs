//! Runs the manual's commands as they are written, on the files that `cargo xtask dist` makes.
//! `on_the_host` has the scenarios of the chart that need no kubelet.

mod cluster;
mod kube_proxy;
pub mod manual;
mod on_the_host;
mod systemd;
mod workload;

use std::{path::Path, process::Command};

use nearside_lab::{eventually_with_backoff, output};
use serde_json::Value;

/// Waits until no BPF pin, program or saved state of nearside is left on the machine.
#[track_caller]
fn wait_until_clean() {
    eventually_with_backoff("a clean node", || {
        let programs = output(Command::new("bpftool").args(["-j", "prog", "show"]));
        let mut programs: Vec<Value> = serde_json::from_str(&programs).unwrap();
        // Programs of these types belong to runc and systemd.
        programs.retain(|program| {
            !["cgroup_device", "cgroup_skb"].map(Value::from).contains(&program["type"])
        });
        let files =
            ["/sys/fs/bpf/nearside", "/var/lib/nearside/snapshot", "/var/lib/nearside/assignments"];
        let files = Vec::from_iter(files.into_iter().filter(|file| Path::new(file).exists()));
        (programs.is_empty() && files.is_empty()).then_some(()).ok_or((programs, files))
    });
}
