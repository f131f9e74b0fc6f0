//! The real firewalld on a lab node, with the default configuration and a message bus of its own.

use std::{fs, path::PathBuf, process::Command};

use crate::{Host, Process, eventually_with_backoff, output, sandbox};

const BUS_CONFIGURATION: &str = r#"<busconfig>
  <listen>unix:path=/run/lab/bus</listen>
  <policy context="default">
    <allow own="*"/> <allow send_destination="*"/> <allow receive_sender="*"/>
  </policy>
</busconfig>"#;

pub struct Firewalld<'a> {
    node: &'a Host,
    _daemon: Process,
    _bus: Process,
}

impl<'a> Firewalld<'a> {
    /// Starts firewalld, and returns once its rules are in force. A site can have only one.
    pub fn start(node: &'a Host) -> Self {
        // firewalld loads kernel modules, so it must not run on the real machine.
        sandbox::must_be_in_a_vm_with("nearside.vm");
        let configuration = sandbox::path("bus.conf");
        fs::write(&configuration, BUS_CONFIGURATION).unwrap();
        let mut bus = node.command("dbus-daemon");
        let _bus = node.spawn("bus", bus.arg("--nofork").arg("--config-file").arg(configuration));
        eventually_with_backoff("the message bus", || fs::metadata(sandbox::path("bus")));

        let settings = sandbox::path("firewalld");
        output(Command::new("cp").arg("-r").arg(unpacked("etc/firewalld")).arg(&settings));
        let mut daemon = program(node, "usr/sbin/firewalld");
        daemon.args(["--nofork", "--nopid", "--log-target=console"]);
        daemon.arg("--system-config").arg(settings);
        daemon.arg("--default-config").arg(unpacked("usr/lib/firewalld"));
        let firewalld = Self { node, _daemon: node.spawn("firewalld", &mut daemon), _bus };
        firewalld.wait_until_running();
        firewalld
    }

    pub fn reload(&self) {
        let reload = self.firewall_cmd("--reload").output().unwrap();
        // Under emulation, a reload can outlast D-Bus's reply timeout of 25 s. The daemon answers
        // again once it has reloaded.
        let has_timed_out = String::from_utf8_lossy(&reload.stderr).contains("not receive a reply");
        assert!(reload.status.success() || has_timed_out, "{reload:?}");
        self.wait_until_running();
    }

    fn wait_until_running(&self) {
        eventually_with_backoff("firewalld run", || {
            let state = self.firewall_cmd("--state").output().unwrap();
            assert!(!state.stderr.starts_with(b"failed"), "firewalld could not apply its rules");
            if state.status.success() { Ok(()) } else { Err(state) }
        });
    }

    fn firewall_cmd(&self, option: &str) -> Command {
        let mut command = program(self.node, "usr/bin/firewall-cmd");
        command.arg(option);
        command
    }
}

fn program(node: &Host, path: &str) -> Command {
    let mut command = node.command(unpacked(path));
    command.env("DBUS_SYSTEM_BUS_ADDRESS", "unix:path=/run/lab/bus");
    command
}

fn unpacked(path: &str) -> PathBuf {
    let root = std::env::var_os("LAB_FIREWALLD").expect("`cargo xtask test` unpacks firewalld");
    PathBuf::from(root).join(path)
}
