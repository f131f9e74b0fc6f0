//! Checks whether kube-proxy is running on this node, or has left its rules behind.

use std::{
    fs,
    io::{self, Read, Write},
    net::TcpStream,
    time::Duration,
};

use super::check::{Check, Verdict, ok_if};
use crate::network::{Network, has_kube_proxy_rules};

const TIMEOUT: Duration = Duration::from_secs(2);

pub fn checks() -> [Check; 2] {
    let is_running = has_process() || answers_proxy_mode().unwrap_or(false);
    let running = ok_if(
        !is_running,
        "not running",
        "it is running. nearside acts first and can serve beside it, but gets the ports 10249 and 10256 only when it stops; on k3s, start the servers with --disable-kube-proxy",
    );
    let has_ipvs =
        Network::read().is_ok_and(|network| network.devices.iter().any(|d| d.name == "kube-ipvs0"));
    let rules = match has_ipvs || has_kube_proxy_rules() {
        true if is_running => Ok("kept up by kube-proxy".into()),
        true => Err("they go on serving Services that have been deleted; run `kube-proxy --cleanup`, or reboot".into()),
        false => Ok("none".into()),
    };
    [
        Check::new("kube-proxy", Verdict::Warn, running),
        Check::new("kube-proxy-rules", Verdict::Warn, rules),
    ]
}

/// Whether a process named kube-proxy runs in this network namespace.
fn has_process() -> bool {
    let own = fs::read_link("/proc/self/ns/net").ok();
    fs::read_dir("/proc").into_iter().flatten().flatten().any(|process| {
        fs::read(process.path().join("comm")).is_ok_and(|name| name == b"kube-proxy\n")
            && fs::read_link(process.path().join("ns/net")).ok() == own
    })
}

/// Asks kube-proxy's metrics port for `/proxyMode`. This also finds a kube-proxy that is built into
/// another program, as in k3s.
fn answers_proxy_mode() -> io::Result<bool> {
    let mut stream = TcpStream::connect_timeout(&([127, 0, 0, 1], 10_249).into(), TIMEOUT)?;
    stream.set_read_timeout(Some(TIMEOUT))?;
    stream.write_all(b"GET /proxyMode HTTP/1.0\r\n\r\n")?;
    let mut start = [0; 12];
    stream.read_exact(&mut start).map(|()| start.ends_with(b" 200"))
}
