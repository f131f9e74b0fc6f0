//! A client for conntrack, the kernel's connection tracking, which applies the packet path's NAT.
//!
//! This file sends the ctnetlink requests, and `entry` parses the answers. `sweeper` deletes the
//! entries that lead to backends that have gone, and `limits` looks after conntrack's sysctls.

mod entry;
mod limits;
mod sweeper;

use std::io;

pub use entry::{Entry, Progress};
use entry::{Status, attribute as cta, tcp, write_tuple};
use lb_common::{Address, Counter, Protocol, Tuple};
pub use limits::{ESTABLISHED_SECONDS, Timeouts, raise_limits, usage};
use netlink_packet_core::{NLM_F_CREATE, NLM_F_DUMP, NLM_F_EXCL};
pub use sweeper::{Stale, Sweeper};

use super::nftables::Family;
use crate::network::netlink::{Socket, Writer, none_if_missing};

pub const KERNEL_OPTIONS: &str = "CONFIG_NF_CONNTRACK and CONFIG_NF_CT_NETLINK";

#[derive(Clone, Copy)]
enum Command {
    Write = 0,
    Get = 1,
    Delete = 2,
    Statistics = 4,
}

pub struct Conntrack(Socket);

fn request(
    command: Command,
    flags: u16,
    family: Option<Family>,
    fill: impl FnOnce(&mut Writer),
) -> Writer {
    let kind = (libc::NFNL_SUBSYS_CTNETLINK as u16) << 8 | command as u16;
    let mut request = Writer::default();
    request.message(kind, flags, family.map_or(0, Family::number), fill);
    request
}

/// Builds a request about one entry. The kernel finds the entry by the tuple of either direction.
fn request_about(
    tuple: &Tuple,
    command: Command,
    flags: u16,
    fill: impl FnOnce(&mut Writer),
) -> Writer {
    request(command, flags, Some(Family::of(tuple.source.ip_addr())), |request| {
        write_tuple(request, cta::ORIGINAL, tuple);
        fill(request);
    })
}

impl Conntrack {
    pub fn open() -> io::Result<Self> {
        Socket::netfilter(0).map(Self)
    }

    /// Visits every TCP, UDP and SCTP entry.
    pub fn each(&self, visit: impl FnMut(Entry)) -> io::Result<()> {
        self.read(&request(Command::Get, NLM_F_DUMP, None, |_| {}), visit)
    }

    /// Visits the entries of one family and protocol. The kernel does the filtering, which saves
    /// copying the other entries. From Linux 5.15 on, it also leaves out the TCP and SCTP entries
    /// that have seen a reply.
    fn each_of(&self, family: Family, protocol: u8, visit: impl FnMut(Entry)) -> io::Result<()> {
        const BY_PROTOCOL: u32 = 1 << 3;
        const STATUS_MASK: u16 = 26;
        let filtered = request(Command::Get, NLM_F_DUMP, Some(family), |request| {
            request.nest(cta::ORIGINAL, |tuple| {
                _ = tuple.nest(cta::PORTS, |p| _ = p.bytes(1, &[protocol]))
            });
            request.nest(cta::FILTER, |filter| _ = filter.bytes(1, &BY_PROTOCOL.to_ne_bytes()));
            if protocol != Protocol::Udp as u8 {
                request.number(cta::STATUS, 0).number(STATUS_MASK, Status::SEEN_REPLY);
            }
        });
        self.read(&filtered, visit)
    }

    /// Looks up an entry in the default conntrack zone.
    pub fn get(&self, tuple: &Tuple) -> io::Result<Option<Entry>> {
        let mut found = None;
        none_if_missing(
            self.read(&request_about(tuple, Command::Get, 0, |_| {}), |entry| found = Some(entry)),
        )?;
        Ok(found)
    }

    fn read(&self, request: &Writer, mut visit: impl FnMut(Entry)) -> io::Result<()> {
        self.0.query(request, |answer| Entry::read(answer).into_iter().for_each(&mut visit))
    }

    /// Deletes the entry by its id, so a newer entry with the same tuple is left alone.
    pub fn delete(&self, entry: &Entry) -> io::Result<()> {
        let request = request_about(&entry.original, Command::Delete, 0, |request| {
            request.number(cta::ID, entry.id);
            if entry.zone != 0 {
                request.bytes(cta::ZONE, &entry.zone.to_be_bytes());
            }
        });
        none_if_missing(self.0.execute(&request)).map(drop)
    }

    /// Lets a TCP connection go on although conntrack misses its segments, by setting
    /// `IP_CT_TCP_FLAG_BE_LIBERAL`. It also clears two things that conntrack remembers: that data
    /// is unacknowledged, which shortens the timeout, and the highest acknowledgement, against
    /// which conntrack checks resets.
    pub fn relax(&self, entry: &Entry, timeout: Option<u32>) -> io::Result<()> {
        let request = request_about(&entry.original, Command::Write, 0, |request| {
            write_tcp(request, None);
            timeout.into_iter().for_each(|seconds| _ = request.number(cta::TIMEOUT, seconds));
        });
        none_if_missing(self.0.execute(&request)).map(drop)
    }

    /// Adds an established connection whose packets arrive as `original` and leave as `translated`.
    /// It fails with `EEXIST` if another entry has the tuple of either direction.
    pub fn create(&self, original: &Tuple, translated: &Tuple, timeout: u32) -> io::Result<()> {
        let flags = NLM_F_CREATE | NLM_F_EXCL;
        self.0.execute(&request_about(original, Command::Write, flags, |request| {
            write_tuple(request, cta::REPLY, &original.reversed());
            // The source port is given too, which keeps the kernel from resolving a clash by
            // choosing another port.
            write_nat(request, cta::NAT_DESTINATION, &translated.destination);
            write_nat(request, cta::NAT_SOURCE, &translated.source);
            let status = Status::CONFIRMED | Status::SEEN_REPLY | Status::ASSURED;
            request.number(cta::STATUS, status).number(cta::TIMEOUT, timeout);
            if original.source.has_protocol(Protocol::Tcp) {
                write_tcp(request, Some(tcp::ESTABLISHED));
            } else if original.source.has_protocol(Protocol::Sctp) {
                // The verification tags are left at zero, and conntrack learns them from the next
                // heartbeat.
                request.nest(cta::PROTOCOL_INFO, |info| {
                    info.nest(cta::SCTP, |sctp| {
                        sctp.bytes(cta::STATE, &[entry::sctp::ESTABLISHED])
                            .number(2, 0)
                            .number(3, 0);
                    });
                });
            }
        }))
    }

    /// Returns conntrack's failure counts. They cover all connections on the node, not only those
    /// to Services.
    pub fn counters(&self) -> io::Result<[(Counter, u64); 3]> {
        const INSERT_FAILED: u16 = 9;
        const DROP: u16 = 10;
        const EARLY_DROP: u16 = 11;
        let mut sums = [0; 3];
        self.0.query(&request(Command::Statistics, NLM_F_DUMP, None, |_| {}), |cpu| {
            for (sum, kind) in sums.iter_mut().zip([INSERT_FAILED, DROP, EARLY_DROP]) {
                *sum += cpu.number(&[kind]).unwrap_or(0);
            }
        })?;
        // The kernel counts a packet whose tuple is already taken both as a failed insert and as a
        // drop.
        let [clashes, drops, evictions] = sums;
        Ok([
            (Counter::NoPort, clashes),
            (Counter::TableFull, drops.saturating_sub(clashes)),
            (Counter::FlowEvicted, evictions),
        ])
    }
}

fn write_tcp(request: &mut Writer, state: Option<u8>) {
    let flags_and_mask = [tcp::BE_LIBERAL, tcp::RELAXED_MASK];
    request.nest(cta::PROTOCOL_INFO, |info| {
        info.nest(cta::TCP, |tcp| {
            state.into_iter().for_each(|state| _ = tcp.bytes(cta::STATE, &[state]));
            cta::TCP_FLAGS
                .into_iter()
                .for_each(|direction| _ = tcp.bytes(direction, &flags_and_mask));
        });
    });
}

fn write_nat(request: &mut Writer, kind: u16, to: &Address) {
    const PORTS: u16 = 3;
    request.nest(kind, |nat| {
        let (lowest_ip, ip) = if to.is_ipv4() { (1, &to.ip[12..]) } else { (4, &to.ip[..]) };
        nat.bytes(lowest_ip, ip).nest(PORTS, |ports| _ = ports.bytes(1, &to.port.to_be_bytes()));
    });
}
