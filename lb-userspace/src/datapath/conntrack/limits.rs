//! Reads and raises the sysctls for conntrack's size and timeouts.

use std::{collections::HashMap, fs};

use lb_common::Protocol;

use super::{Entry, Progress, entry::Status};
use crate::network::sysctl;

/// This timeout and the next have the values that kube-proxy sets by default.
pub const ESTABLISHED_SECONDS: u32 = 24 * 3600;
const CLOSE_WAIT_SECONDS: u32 = 3600;

fn setting(name: &str) -> Option<u32> {
    sysctl(&format!("netfilter/nf_conntrack_{name}"))?.parse().ok()
}

/// Returns the number of conntrack entries in use, and the maximum.
pub fn usage() -> [u32; 2] {
    ["count", "max"].map(|name| setting(name).unwrap_or(0))
}

/// Raises conntrack's limits, which the kernel derives from the amount of memory and which are
/// therefore low on a small board. Nothing is ever lowered. Returns a warning for each setting that
/// is too low and cannot be changed.
pub fn raise_limits(max_flows: u32, caches_flows: bool) -> Vec<String> {
    let minimum = [
        ("max", max_flows),
        ("buckets", max_flows / 4),
        ("tcp_timeout_established", ESTABLISHED_SECONDS),
        ("tcp_timeout_close_wait", CLOSE_WAIT_SECONDS),
        // Conntrack can see a cached connection's data and miss the acknowledgement. With the
        // default timeout, it would then forget the connection after five idle minutes.
        ("tcp_timeout_unacknowledged", if caches_flows { ESTABLISHED_SECONDS } else { 0 }),
    ];
    let raise = |(name, minimum): (&str, u32)| {
        // A maximum of zero means that there is no limit, so it is left alone.
        let now = setting(name).filter(|&now| now < minimum && (name, now) != ("max", 0))?;
        let error =
            fs::write(format!("/proc/sys/net/netfilter/nf_conntrack_{name}"), minimum.to_string())
                .err()?;
        Some(format!(
            "cannot raise the sysctl net.netfilter.nf_conntrack_{name} from {now} to {minimum}: {error}; set it on the host"
        ))
    };
    minimum.into_iter().filter_map(raise).collect()
}

/// Works out how long a conntrack entry has been idle, since conntrack reports only the time that
/// it has left. It caches the sysctls that it reads.
#[derive(Default)]
pub struct Timeouts(HashMap<String, Option<u32>>);

impl Timeouts {
    pub fn idle_seconds(&mut self, entry: &Entry) -> u32 {
        const TCP_STATES: [&str; 9] = [
            "",
            "syn_sent",
            "syn_recv",
            "established",
            "fin_wait",
            "close_wait",
            "last_ack",
            "time_wait",
            "close",
        ];
        const SCTP_STATES: [&str; 8] = [
            "",
            "closed",
            "cookie_wait",
            "cookie_echoed",
            "established",
            "shutdown_sent",
            "shutdown_recd",
            "shutdown_ack_sent",
        ];
        let of_state =
            |states: &[&'static str]| states.get(usize::from(entry.state)).copied().unwrap_or("");
        let (mut names, mut restored) = (Vec::new(), None);
        if entry.has_protocol(Protocol::Tcp) {
            names.push(format!("tcp_timeout_{}", of_state(&TCP_STATES)));
            names.push("tcp_timeout_max_retrans".into());
            if entry.progress() == Progress::Established {
                names.push("tcp_timeout_unacknowledged".into());
                // The flow cache sets this timeout itself on a connection that has gone quiet.
                restored = Some(ESTABLISHED_SECONDS);
            }
        } else if entry.has_protocol(Protocol::Sctp) {
            names.push(format!("sctp_timeout_{}", of_state(&SCTP_STATES)));
        } else {
            names.push("udp_timeout_stream".into());
            names.extend((entry.status & Status::ASSURED == 0).then(|| "udp_timeout".into()));
        }
        // An entry in this state can have one of several timeouts. The shortest one that is at
        // least the time left is assumed to apply.
        let configured = names
            .into_iter()
            .flat_map(|name| *self.0.entry(name).or_insert_with_key(|name| setting(name)));
        let idle = configured
            .chain(restored)
            .filter_map(|timeout| timeout.checked_sub(entry.seconds_left));
        // Conntrack rounds the time left down, which would overstate the idle time by up to a
        // second.
        idle.min().unwrap_or(0).saturating_sub(1)
    }
}
