//! The tables `ip nearside` and `ip6 nearside`, which pass a packet to another node of the pool.
//!
//! TC cannot ask conntrack whether this node knows a connection. So it tags each packet with the
//! node to try next, and these rules act on the tag only if conntrack has no entry. They use `dup`,
//! which sends a packet to a neighbour without changing its addresses, and which the `inet` family
//! lacks. A table exists only while another node shares an address of its family.

use std::{collections::BTreeSet, io, net::IpAddr};

use lb_common::{NodeNumber, Protocol, Tag};

use super::{
    TABLE,
    batch::Batch,
    fields::{Family, Field},
    rule::Rule,
    ruleset::{BEFORE_DNAT, Chain, STATE_INVALID, chain},
};
use crate::network::{netlink::Socket, sysctl};

pub const KERNEL_OPTIONS: &str = "CONFIG_NFT_DUP_IPV4 and CONFIG_NFT_DUP_IPV6";

const STATE_NEW: u32 = 8;
const STATUS_CONFIRMED: u32 = 8;
const FIN_RST: u8 = 0x05;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Neighbour {
    pub number: NodeNumber,
    pub device: u32,
    pub ip: IpAddr,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Passing {
    pub neighbours: BTreeSet<Neighbour>,
    /// A packet that is passed on has its hop limit lowered to this, which limits how many nodes it
    /// visits.
    pub hop_limit: u8,
}

impl Passing {
    /// Replaces the tables. Each transaction first adds its table, since deleting one that does not
    /// exist would fail.
    pub(super) fn write(&self, socket: &Socket) -> io::Result<()> {
        Family::BOTH.into_iter().try_for_each(|family| {
            let is_needed = self.neighbours.iter().any(|n| Family::of(n.ip) == family);
            if !is_needed && !super::has_table(socket, TABLE, family.number()) {
                return Ok(());
            }
            let mut batch = Batch::of_family(TABLE, family.number());
            batch.add_table();
            batch.delete(libc::NFT_MSG_DELTABLE, |_| {});
            if is_needed {
                batch.add_table();
                batch.add_chains(&self.chains(family));
            }
            batch.commit(socket)
        })
    }

    /// Whether the kernel accepts the rules for a family.
    pub fn is_supported(socket: &Socket, family: Family) -> bool {
        let mut batch = Batch::of_family("nearside_probe", family.number());
        batch.add_table();
        batch.add_chains(&[chain(
            "probe",
            [Rule::in_table_of(family).duplicate_to(family.loopback())],
        )]);
        batch.dry_run(socket).is_ok()
    }

    fn chains(&self, family: Family) -> [Chain; 4] {
        let rule = || Rule::in_table_of(family);
        let is_tagged = |tag: Tag| {
            let mask = !u32::from(NodeNumber::MAX);
            rule().masked_is(Field::Priority, &mask.to_ne_bytes(), &tag.0.to_ne_bytes())
        };
        let tagged = [
            is_tagged(Tag::pass_on(0)).goto("if_unknown"),
            is_tagged(Tag::hand_over(0)).goto("send"),
        ];

        let is_tcp = |rule: Rule| rule.is(Field::Protocol, &[Protocol::Tcp as u8]);
        // Conntrack also calls a known connection's segment invalid if it is outside the window,
        // and passing such a segment on would end in a reset, so it stays here. An invalid FIN or
        // RST is passed on, because it is never answered with a reset. So is every invalid segment
        // if conntrack is set not to pick up connections in mid-stream.
        let is_loose = sysctl("netfilter/nf_conntrack_tcp_loose").is_none_or(|value| value != "0");
        let stays = is_tcp(rule().has(Field::ConnectionState, STATE_INVALID))
            .masked_is(Field::TcpFlags, &[FIN_RST], &[0])
            .accept();
        let if_unknown = is_loose.then_some(stays).into_iter().chain([
            rule().has(Field::ConnectionState, STATE_INVALID).goto("pass_on"),
            rule()
                .has(Field::ConnectionState, STATE_NEW)
                .lacks(Field::ConnectionStatus, STATUS_CONFIRMED)
                .goto("pass_on"),
        ]);
        let pass_on = [rule().lower_hop_limit_to(self.hop_limit), rule().goto("send")];

        let neighbours =
            self.neighbours.iter().filter(|neighbour| Family::of(neighbour.ip) == family);
        let send = neighbours.map(|&Neighbour { number, device, ip }| {
            let mask = u32::from(NodeNumber::MAX).to_ne_bytes();
            rule()
                .masked_is(Field::Priority, &mask, &u32::from(number).to_ne_bytes())
                .is(Field::InputDevice, &device.to_ne_bytes())
                .duplicate_to(ip)
                .drop()
        });
        [
            chain("prerouting", tagged).on("filter", libc::NF_INET_PRE_ROUTING, BEFORE_DNAT - 1),
            chain("if_unknown", if_unknown),
            chain("pass_on", pass_on),
            chain("send", send.chain([rule().drop()])),
        ]
    }
}
