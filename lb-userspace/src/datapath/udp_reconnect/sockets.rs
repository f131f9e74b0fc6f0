//! Finds the UDP sockets of other processes, and borrows them with `pidfd_getfd`.

use std::{fmt::Display, fs, io, net::UdpSocket, os::fd::RawFd, path::PathBuf};

use rustix::{
    io::Errno,
    net::{ipproto, sockopt},
    process::{Pid, PidfdFlags, PidfdGetfdFlags, pidfd_getfd, pidfd_open},
};

use crate::util::cgroups;

pub type Descriptors = Box<dyn Iterator<Item = io::Result<Descriptor>>>;

pub struct Descriptor {
    pid: Pid,
    fd: RawFd,
}

/// Lazily lists the open descriptors of one cgroup's processes. Cgroups, processes and descriptors
/// that disappear meanwhile are skipped.
pub fn descriptors(cgroup: PathBuf, host_only: bool) -> Descriptors {
    let network = |process: &dyn Display| fs::read_link(format!("/proc/{process}/ns/net")).ok();
    let pids = std::iter::once(cgroup).flat_map(|cgroup| cgroups::processes(&cgroup));
    Box::new(pids.flat_map(move |pid| -> Descriptors {
        // The kernel lists a process outside the agent's PID namespace as 0.
        let Some(pid) = Pid::from_raw(pid.max(0)) else {
            let why = "the agent cannot see other processes; set hostPID, or --follow-udp false";
            return Box::new(std::iter::once(Err(io::Error::new(io::ErrorKind::Unsupported, why))));
        };
        if host_only && network(&pid.as_raw_pid()) != network(&"self") {
            return Box::new(std::iter::empty());
        }
        let entries = fs::read_dir(format!("/proc/{}/fd", pid.as_raw_pid())).into_iter().flatten();
        let fds = entries.filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
        Box::new(fds.map(move |fd| Ok(Descriptor { pid, fd })))
    }))
}

impl Descriptor {
    pub fn borrow_if_udp(&self) -> io::Result<Option<UdpSocket>> {
        match self.try_borrow() {
            Err(Errno::NOENT | Errno::SRCH | Errno::BADF | Errno::NOTSOCK | Errno::NODATA) => {
                Ok(None)
            }
            outcome => outcome.map_err(|error| {
                let (pid, error) = (self.pid.as_raw_pid(), io::Error::from(error));
                io::Error::new(error.kind(), format!("cannot borrow from process {pid}: {error}"))
            }),
        }
    }

    /// Checks through `/proc` that the descriptor is a UDP socket before borrowing it, because
    /// borrowing has side effects, such as changing a socket's `net_cls` class.
    fn try_borrow(&self) -> rustix::io::Result<Option<UdpSocket>> {
        let path = format!("/proc/{}/fd/{}", self.pid.as_raw_pid(), self.fd);
        // The link is checked before the extended attribute, because reading an attribute of a file
        // on a dead network mount would hang.
        if !rustix::fs::readlink(&path, Vec::new())?.as_bytes().starts_with(b"socket:") {
            return Ok(None);
        }
        let mut protocol = [0; 32];
        rustix::fs::getxattr(&path, "system.sockprotoname", &mut protocol)?;
        if !protocol.starts_with(b"UDP") {
            return Ok(None);
        }
        let process = pidfd_open(self.pid, PidfdFlags::empty())?;
        let socket = pidfd_getfd(process, self.fd, PidfdGetfdFlags::empty())?;
        Ok((sockopt::socket_protocol(&socket)? == Some(ipproto::UDP)).then(|| socket.into()))
    }
}
