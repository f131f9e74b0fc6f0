//! Manages a host's own nftables rules, and reads its conntrack table.

use std::{fs, net::SocketAddr, time::Duration};

use serde_json::Value;

use crate::{Host, output};

/// A TCP connection as conntrack has it.
#[derive(Debug)]
pub struct TrackedConnection {
    /// The TCP state, such as `ESTABLISHED`.
    pub state: String,
    /// How long the entry lasts if no packet comes.
    pub timeout: Duration,
    /// The source and the destination of the client's packets, before any NAT.
    pub original: (SocketAddr, SocketAddr),
    /// The source and the destination of the backend's packets, before any NAT.
    pub reply: (SocketAddr, SocketAddr),
}

impl Host {
    /// Runs `nft` commands, one per line, as one transaction, and returns their JSON output.
    #[track_caller]
    pub fn nft(&self, commands: &str) -> String {
        output(self.command("nft").args(["-j", commands]))
    }

    /// Returns the packet count of a named counter, given as `FAMILY TABLE NAME`.
    #[track_caller]
    pub fn nft_counter(&self, counter: &str) -> u64 {
        let printed = self.nft(&format!("list counter {counter}"));
        let printed: Value = serde_json::from_str(&printed).unwrap();
        let mut entries = printed["nftables"].as_array().unwrap().iter();
        entries.find_map(|entry| entry["counter"]["packets"].as_u64()).unwrap()
    }

    pub fn tracked_connection(
        &self,
        client: SocketAddr,
        frontend: SocketAddr,
    ) -> Option<TrackedConnection> {
        // The kernel resumes this listing by position, so it skips an entry when an earlier one
        // expires between two reads. The listing itself removes expired entries, so a second
        // listing skips nothing.
        (0..2).find_map(|_| {
            let table = self.within(|| fs::read_to_string("/proc/thread-self/net/nf_conntrack"));
            let table = table.expect("the kernel lists conntrack entries in /proc");
            table.lines().filter_map(parse_tcp).find(|entry| entry.original == (client, frontend))
        })
    }
}

/// Reads a line such as `ipv4 2 tcp 6 86399 ESTABLISHED src=… dst=… sport=… dport=… src=…`.
fn parse_tcp(line: &str) -> Option<TrackedConnection> {
    let words: Vec<_> = line.split_whitespace().collect();
    let [_, _, "tcp", _, timeout, state, fields @ ..] = &words[..] else { return None };
    let tuple = |direction: usize| {
        let value = |key| fields.iter().filter_map(|word| word.strip_prefix(key)).nth(direction);
        let end =
            |ip, port| Some(SocketAddr::new(value(ip)?.parse().ok()?, value(port)?.parse().ok()?));
        Some((end("src=", "sport=")?, end("dst=", "dport=")?))
    };
    Some(TrackedConnection {
        state: state.to_string(),
        timeout: Duration::from_secs(timeout.parse().ok()?),
        original: tuple(0)?,
        reply: tuple(1)?,
    })
}
