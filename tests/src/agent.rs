//! Starts the nearside agent on a lab node, and reads what the agent has put in the kernel.

use std::{
    collections::BTreeMap,
    ffi::{OsStr, OsString},
    fs,
    net::{Ipv6Addr, SocketAddr},
    os::unix::fs::{MetadataExt, PermissionsExt},
    path::PathBuf,
    process::Command,
};

use serde_json::Value;

use crate::{Node, Process, Site, bpf, eventually, eventually_eq, output, sandbox};

/// This is part of the line that an agent logs once it serves.
const SERVING: &str = " Services as node ";

/// Returns the path of the binary under test.
pub fn nearside() -> PathBuf {
    let built = concat!(env!("CARGO_MANIFEST_DIR"), "/../target/release/nearside");
    std::env::var_os("LAB_NEARSIDE").unwrap_or(built.into()).into()
}

impl Site {
    /// Returns the arguments with which `setpriv` runs a copy of the binary as an unprivileged
    /// user.
    pub fn nearside_as_nobody(&self) -> [OsString; 4] {
        let copy = self.file("nearside");
        // If this process wrote the copy, another thread's fork could hold it open, and running it
        // would fail with ETXTBSY.
        output(Command::new("cp").arg(nearside()).arg(&copy));
        fs::set_permissions(&copy, fs::Permissions::from_mode(0o755)).unwrap();
        ["--reuid=65534".into(), "--regid=65534".into(), "--clear-groups".into(), copy.into()]
    }
}

impl Node {
    pub fn pin_dir(&self) -> PathBuf {
        sandbox::path("bpf").join(&self.name)
    }

    pub fn state_dir(&self) -> PathBuf {
        sandbox::path("state").join(&self.name)
    }

    pub fn pinned_map(&self, name: &str) -> PathBuf {
        self.pin_dir().join(format!("v{}", lb_common::layout_version(name))).join(name)
    }

    /// Returns `nearside SUBCOMMAND` for this node's cgroup and folders, with no source of objects
    /// yet.
    pub fn nearside(&self, subcommand: &str) -> Command {
        let mut command = self.with_agent_settings(nearside());
        command.arg(subcommand);
        command
    }

    /// Returns a command with this node's `NEARSIDE_*` variables, for another build of nearside or
    /// a program that starts one.
    pub fn with_agent_settings(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = self.command(program);
        command
            .env("NEARSIDE_NODE_NAME", &self.name)
            .env("NEARSIDE_CGROUP", &self.cgroup)
            .env("NEARSIDE_PIN_DIR", self.pin_dir())
            .env("NEARSIDE_STATE_DIR", self.state_dir());
        command
    }

    /// Returns `nearside run`, set to read the site's objects.
    pub fn agent_command(&self) -> Command {
        let mut command = self.nearside("run");
        command.arg(self.source.0).arg(&self.source.1);
        command
    }

    /// Kills the running agent, if any, and starts another.
    pub fn launch_agent(&mut self, command: &mut Command) {
        self.agent = None;
        self.agent = Some(self.spawn("agent", command));
    }

    /// Starts an agent with `flags` in place of the running one, and waits until the agent serves.
    #[track_caller]
    pub fn start_agent(&mut self, flags: &[&str]) {
        self.launch_agent(self.agent_command().args(flags));
        assert!(self.wait_until_serving(), "the agent has exited");
    }

    /// Waits until the agent serves or exits, and returns whether it serves.
    #[track_caller]
    pub fn wait_until_serving(&mut self) -> bool {
        let agent = self.agent.as_mut().unwrap();
        eventually("the agent serve or exit", || match agent.has_exited() {
            true => Ok(false),
            false => agent.log().contains(SERVING).then_some(true).ok_or(()),
        })
    }

    /// Waits until the agent has set up a new device, if an agent serves. Before that, the device's
    /// packets pass no TC program, and so get no load balancing and no affinity.
    #[track_caller]
    pub(crate) fn wait_for_device(&self, device: &str) {
        let serves = |agent: &Process| agent.is_running() && agent.log().contains(SERVING);
        let index = self.device_index(device);
        let is_seen =
            eventually(&format!("the agent see {device}"), || {
                // Release 0.1.0 has no map of this version, and a disabled agent has removed it.
                match bpf::pinned_keys(&self.pinned_map("devices")) {
                    Ok(seen) if self.agent.as_ref().is_some_and(serves) => {
                        if seen.contains(&index) { Ok(true) } else { Err(seen) }
                    }
                    _ => Ok(false),
                }
            });
        if is_seen {
            // The agent writes the map before it attaches its programs, and answers `status` only
            // after both.
            self.nearside("status").output().unwrap();
        }
    }

    /// Kills the agent and removes its pins, as a power cut does. Its state folder stays.
    pub fn wipe_datapath(&mut self) {
        self.agent = None;
        output(self.nearside("cleanup").arg("--state-dir").arg(sandbox::path("nowhere")));
    }

    /// Sets a field in the header of a stopped agent's snapshot.
    pub fn change_snapshot(&self, field: &str, value: impl Into<Value>) {
        let (snapshot, plain) = (self.state_dir().join("snapshot"), sandbox::path("plain"));
        let text = output(Command::new("zcat").stdin(fs::File::open(&snapshot).unwrap()));
        let (header, objects) = text.split_once('\n').unwrap();
        let mut header: Value = serde_json::from_str(header).unwrap();
        header[field] = value.into();
        fs::write(&plain, format!("{header}\n{objects}")).unwrap();
        output(Command::new("gzip").arg("-f").arg(&plain));
        fs::rename(plain.with_extension("gz"), snapshot).unwrap();
    }

    /// Takes the agent's process from the node. Dropping the result kills the agent with SIGKILL.
    pub fn take_agent(&mut self) -> Process {
        self.agent.take().expect("no agent runs")
    }

    pub fn agent(&self) -> &Process {
        self.agent.as_ref().expect("no agent runs")
    }

    /// Waits for a line of the agent's log that holds all of `parts`.
    #[track_caller]
    pub fn wait_for_log(&self, parts: &[&str]) {
        eventually(&format!("{parts:?} in the log"), || {
            let log = self.agent().log();
            let found = log.lines().any(|line| parts.iter().all(|part| line.contains(part)));
            found.then_some(()).ok_or(log)
        });
    }

    /// Returns a field of the agent's `/proc/PID/status`, such as `VmRSS`, in MiB.
    pub fn agent_memory(&self, field: &str) -> f64 {
        let status = fs::read_to_string(format!("/proc/{}/status", self.agent().pid())).unwrap();
        let line = status.lines().find(|line| line.starts_with(field)).unwrap();
        line.split_whitespace().nth(1).unwrap().parse::<f64>().unwrap() / 1024.0
    }

    /// Returns a pinned map's entries as `bpftool` prints them, with field names.
    pub fn dump(&self, map: &str) -> Vec<Value> {
        let mut dump = Command::new("bpftool");
        dump.args(["map", "dump", "pinned"]).arg(self.pinned_map(map));
        // Deleting an entry during the dump garbles the output, so the dump is retried.
        eventually("a dump with types", || serde_json::from_str(&output(&mut dump)))
    }

    /// Maps each frontend in the kernel to its current backends, all written as `IP:PORT/PROTOCOL`.
    pub fn kernel_view(&self) -> BTreeMap<String, Vec<String>> {
        // The agent may replace a set between the two dumps, which leaves slots missing.
        eventually("a backend in every slot of every frontend", || self.try_kernel_view())
    }

    fn try_kernel_view(&self) -> Result<BTreeMap<String, Vec<String>>, Value> {
        let (frontends, backends) = (self.dump("frontends"), self.dump("backends"));
        let view = frontends.iter().map(|frontend| {
            let in_use = backends.iter().filter(|backend| {
                let [count, slot] = [&frontend["value"]["count"], &backend["key"]["slot"]];
                slot.as_u64() < count.as_u64() && backend["key"]["set"] == frontend["value"]["set"]
            });
            let mut in_use: Vec<_> = in_use.map(|slot| show(&slot["value"]["backend"])).collect();
            in_use.sort();
            let is_whole = frontend["value"]["count"] == in_use.len();
            if is_whole { Ok((show(&frontend["key"]), in_use)) } else { Err(frontend.clone()) }
        });
        view.collect()
    }

    /// Returns the id of each frontend's set. For a small set, it changes with every change of the
    /// backends.
    pub fn set_ids(&self) -> BTreeMap<String, Value> {
        let frontends = self.dump("frontends").into_iter();
        frontends.map(|entry| (show(&entry["key"]), entry["value"]["set"].clone())).collect()
    }

    /// Returns the number of entries that `backends` has if it holds only the sets in use.
    pub fn slots_in_use(&self) -> usize {
        let number = |entry: &Value, field: &str| entry["value"][field].as_u64().unwrap();
        let frontends = self.dump("frontends");
        let sets = frontends.iter().map(|entry| (number(entry, "set"), number(entry, "count")));
        BTreeMap::from_iter(sets).values().sum::<u64>() as usize
    }

    /// Waits until the kernel has `count` backends for a frontend, given as `IP:PORT/PROTOCOL`.
    #[track_caller]
    pub fn wait_for_backends(&self, frontend: &str, count: usize) {
        eventually_eq(|| self.kernel_view().get(frontend).map(Vec::len), Some(count));
    }

    /// Returns one of the `counters` of `nearside status`.
    pub fn counter(&self, name: &str) -> u64 {
        // Without a healthy agent the command fails, but it still prints the counters.
        let status = self.nearside("status").args(["-o", "json"]).output().unwrap();
        let status: Value = serde_json::from_slice(&status.stdout).unwrap();
        status["counters"][name].as_u64().unwrap_or_else(|| panic!("no {name} in {status}"))
    }

    /// Returns the sorted attach types of the programs on this node's cgroup.
    pub fn hooks_in_use(&self) -> Vec<String> {
        let links = self.cgroup_links().into_iter();
        let mut hooks: Vec<_> =
            links.map(|link| link["attach_type"].as_str().unwrap().into()).collect();
        hooks.sort();
        hooks
    }

    /// Returns the links on this node's cgroup, since `bpftool cgroup show` fails on Linux 5.10.
    pub fn cgroup_links(&self) -> Vec<Value> {
        // On a 32-bit kernel, the inode number is only the lower half of the cgroup's id.
        let cgroup = fs::metadata(&self.cgroup).unwrap().ino() as u32;
        // The listing fails while any other scenario's agent is creating a link.
        let listed = eventually("a list of all links", || {
            let listed = Command::new("bpftool").args(["-j", "link", "show"]).output().unwrap();
            if listed.status.success() { Ok(listed.stdout) } else { Err(listed) }
        });
        let mut links: Vec<Value> = serde_json::from_slice(&listed).unwrap();
        links.retain(|link| link["cgroup_id"].as_u64().is_some_and(|id| id as u32 == cgroup));
        links
    }
}

fn show(address: &Value) -> String {
    let octets: [u8; 16] = serde_json::from_value(address["ip"].clone()).unwrap();
    let port = address["port"].as_u64().unwrap() as u16;
    let socket = SocketAddr::new(Ipv6Addr::from(octets).to_canonical(), port);
    let scope = ["", " outside", " host"][address["scope"].as_u64().unwrap() as usize];
    format!("{socket}/{}{scope}", address["protocol"])
}
