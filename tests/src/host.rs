//! A host is a pod or a node, in which the lab can run commands and open sockets.

use std::{
    ffi::OsStr,
    fs,
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
    os::{
        fd::{AsFd, AsRawFd, OwnedFd},
        unix::net::UnixStream,
    },
    path::{Path, PathBuf},
    process::Command,
    sync::Mutex,
    thread,
};

use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};
use socket2::{Domain, Socket, Type};

use crate::{Process, output, pod_process, process, sandbox};

/// A network namespace and a cgroup, which together stand for a pod or for a node's host network.
pub struct Host {
    pub name: String,
    /// The name of the node that this host is on.
    pub node: String,
    pub ipv4: Ipv4Addr,
    pub ipv6: Ipv6Addr,
    network: OwnedFd,
    cgroup: PathBuf,
    channel: Mutex<UnixStream>,
    _process: Process,
}

/// Returns false on a kernel that was booted with `ipv6.disable=1`.
pub fn has_ipv6() -> bool {
    Path::new("/proc/sys/net/ipv6").exists()
}

/// When a scenario fails, each host prints its kernel counters of dropped packets.
impl Drop for Host {
    fn drop(&mut self) {
        if !thread::panicking() {
            return;
        }
        let counters = self.within(|| {
            let read = |name| fs::read_to_string(format!("/proc/thread-self/net/{name}"));
            let [snmp, snmp6, xfrm] =
                ["snmp", "snmp6", "xfrm_stat"].map(|name| read(name).unwrap_or_default());
            // `snmp` has a line of names above each line of values. The other files have one
            // counter per line.
            let lines = Vec::from_iter(snmp.lines().map(str::split_whitespace));
            let columns =
                lines.chunks_exact(2).flat_map(|pair| pair[0].clone().zip(pair[1].clone()));
            let rows = snmp6.lines().chain(xfrm.lines()).filter_map(|line| line.split_once('\t'));
            let is_loss = |&(name, value): &(&str, &str)| {
                value != "0"
                    && ["Err", "Discard", "NoRoute", "Xfrm"].iter().any(|word| name.contains(word))
            };
            let losses = columns.chain(rows).filter(is_loss);
            Vec::from_iter(losses.map(|(name, value)| format!("{} {value}", name.trim())))
        });
        if !counters.is_empty() {
            eprintln!("--- drops on {}: {}", self.name, counters.join(", "));
        }
    }
}

impl Host {
    pub(crate) fn new(
        (name, node): (&str, &str),
        (ipv4, ipv6): (Ipv4Addr, Ipv6Addr),
        network: OwnedFd,
        cgroup: PathBuf,
    ) -> Self {
        fs::create_dir_all(&cgroup).unwrap();
        let (ours, theirs) = UnixStream::pair().unwrap();
        let mut command = Command::new(&*sandbox::LAB_BINARY);
        process::confine(&mut command, &cgroup, network.try_clone().unwrap());
        command.arg("pod-process").stdin(OwnedFd::from(theirs));
        let _process = Process::spawn(&mut command, &sandbox::path(format!("{name}.log")));
        let (name, node) = (name.into(), node.into());
        Self { name, node, ipv4, ipv6, network, cgroup, channel: Mutex::new(ours), _process }
    }

    /// Returns a host in the same network namespace, but in a new cgroup below `cgroup`.
    pub(crate) fn twin(&self, name: &str, cgroup: &Path) -> Self {
        let network = self.network.try_clone().unwrap();
        Self::new((name, &self.node), (self.ipv4, self.ipv6), network, cgroup.join(name))
    }

    pub fn addresses(&self) -> [IpAddr; 2] {
        [self.ipv4.into(), self.ipv6.into()]
    }

    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(program);
        process::confine(&mut command, &self.cgroup, self.network.try_clone().unwrap());
        command
    }

    /// Starts `command`, with its output in the lab's file `HOST-NAME.log`.
    pub fn spawn(&self, name: &str, command: &mut Command) -> Process {
        Process::spawn(command, &sandbox::path(format!("{}-{name}.log", self.name)))
    }

    pub fn socket(&self, domain: Domain, kind: Type) -> Socket {
        pod_process::request(&self.channel.lock().unwrap(), domain, kind, 0, false)
    }

    pub fn sctp_socket(&self, domain: Domain, kind: Type) -> Socket {
        pod_process::request(
            &self.channel.lock().unwrap(),
            domain,
            kind,
            libc::IPPROTO_SCTP as u8,
            false,
        )
    }

    /// Returns a socket that this host's process also keeps open, for as long as the host exists.
    pub fn held_socket(&self, domain: Domain, kind: Type) -> Socket {
        pod_process::request(&self.channel.lock().unwrap(), domain, kind, 0, true)
    }

    /// Runs `ip` commands, one per line. Lines with IPv6 addresses are skipped if the kernel lacks
    /// IPv6.
    #[track_caller]
    pub fn ip(&self, commands: &str) {
        let script = sandbox::path(format!("{}.ip", self.name));
        let possible = commands.lines().filter(|line| has_ipv6() || !line.contains("::"));
        fs::write(&script, possible.collect::<Vec<_>>().join("\n")).unwrap();
        output(self.command("ip").arg("-batch").arg(script));
    }

    /// Makes the host drop everything that it sends, while it still receives packets.
    pub fn set_silent(&self, is_silent: bool) {
        self.ip(&format!("rule {} priority 1 blackhole", if is_silent { "add" } else { "delete" }));
    }

    /// Returns a counter of `/proc/net/snmp`, such as `Tcp` `ActiveOpens`.
    pub fn statistic(&self, protocol: &str, name: &str) -> u64 {
        let table = self.within(|| fs::read_to_string("/proc/thread-self/net/snmp").unwrap());
        let mut rows =
            table.lines().filter_map(|line| line.strip_prefix(protocol)?.strip_prefix(": "));
        let (names, values) = (rows.next().unwrap(), rows.next().unwrap());
        let mut columns = names.split(' ').zip(values.split(' '));
        columns.find(|&(column, _)| column == name).unwrap().1.parse().unwrap()
    }

    /// Sets a key below `/proc/sys/net`.
    pub fn sysctl(&self, key: &str, value: &str) {
        if key.starts_with("ipv6/") && !has_ipv6() {
            return;
        }
        self.within(|| fs::write(format!("/proc/sys/net/{key}"), value)).expect(key);
    }

    /// Runs `work` on a thread in this network namespace.
    pub fn within<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        let enter = || {
            move_into_link_name_space(self.network.as_fd(), Some(LinkNameSpaceType::Network))
                .unwrap();
            work()
        };
        thread::scope(|scope| scope.spawn(enter).join()).unwrap()
    }

    /// Returns a path by which other programs can enter this network namespace.
    pub fn network_path(&self) -> String {
        format!("/proc/{}/fd/{}", std::process::id(), self.network.as_raw_fd())
    }

    pub fn cgroup(&self) -> &Path {
        &self.cgroup
    }
}
