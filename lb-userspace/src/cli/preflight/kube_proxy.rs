//! kube-proxy, running or gone.

use std::{
    fs,
    io::{self, Read, Write},
    net::TcpStream,
    time::Duration,
};

use super::{Grade, Outcome, either};
use crate::network::{Network, has_kube_proxy_rules};

const PATIENCE: Duration = Duration::from_secs(2);

pub fn traces() -> [Outcome; 2] {
    let is_running = has_process() || tells_its_mode().unwrap_or(false);
    let running = either(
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
        Outcome::new("kube-proxy", Grade::Warn, running),
        Outcome::new("kube-proxy-rules", Grade::Warn, rules),
    ]
}

/// In this network namespace.
fn has_process() -> bool {
    let own = fs::read_link("/proc/self/ns/net").ok();
    fs::read_dir("/proc").into_iter().flatten().flatten().any(|process| {
        fs::read(process.path().join("comm")).is_ok_and(|name| name == b"kube-proxy\n")
            && fs::read_link(process.path().join("ns/net")).ok() == own
    })
}

/// Finds it too where it is part of another program, as in k3s.
fn tells_its_mode() -> io::Result<bool> {
    let mut stream = TcpStream::connect_timeout(&([127, 0, 0, 1], 10_249).into(), PATIENCE)?;
    stream.set_read_timeout(Some(PATIENCE))?;
    stream.write_all(b"GET /proxyMode HTTP/1.0\r\n\r\n")?;
    let mut start = [0; 12];
    stream.read_exact(&mut start).map(|()| start.ends_with(b" 200"))
}
