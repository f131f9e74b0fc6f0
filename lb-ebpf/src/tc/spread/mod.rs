//! Spreads the connections to a pool's address over the pool's nodes.
//!
//! The node that gets a client's frame hashes it to a node, and hands it over by changing only its
//! MAC addresses. That node serves it and replies to the client directly. If a node's conntrack
//! does not know the connection of a later packet, nftables passes the packet on to the node that
//! the packet's tag names.

mod memory;

use core::hint::black_box;

use lb_common::{MacWords, NodeMac, NodeNumber, RowsKey, Spread, Tag};

use super::{
    flow_cache::learn::Marker,
    parse::{Packet, Shape},
    tag::PACKET_HOST,
};
use crate::{
    kernel::{Entries, Shared, Skb},
    shared::maps::{DEVICES, SPREAD_NODES, SPREAD_ROWS, SPREAD_SENDERS, SPREADS},
};

#[derive(Clone, Copy, PartialEq)]
pub enum Outcome {
    /// The packet is this node's to serve.
    Stays,
    /// The packet is a first fragment. nftables hands it over once the kernel has reassembled it,
    /// because the other fragments have no ports to hash.
    Tagged,
    Redirected,
}

/// Decides which node serves the packet. The packet's tuple must lead from the client to the
/// frontend, and its device must be Ethernet.
#[inline(never)]
pub fn place(skb: Skb, packet: &Packet) -> Outcome {
    let Some(spread) = SPREADS.lookup(&packet.tuple.destination) else { return Outcome::Stays };
    let Some(&[to, from]) = skb.peek::<[MacWords; 2]>(0) else { return Outcome::Stays };
    let own = spread.read(|spread| &spread.mac);
    let is_for_this_node = (to[0] ^ own[0]) | (to[1] ^ own[1]) | (to[2] ^ own[2]) == 0;
    if !is_for_this_node || !is_from_the_subnet(skb, spread) {
        return Outcome::Stays;
    }
    let can_pass_on = spread.read(|spread| &spread.flags) & Spread::CAN_PASS_ON != 0;
    // A frame that a peer has handed over is never handed over again, so no frame can loop.
    let sender = NodeMac { mac: from, unused: 0 };
    if spread.read(|spread| &spread.senders) & sender.filter_bit() == 0
        || SPREAD_SENDERS.lookup(&sender).is_none()
    {
        let node = match spread.read(|spread| &spread.memory_seconds) {
            0 => row(packet, spread) as NodeNumber,
            _ => memory::node_for(packet, spread),
        };
        if node != Spread::THIS_NODE {
            if packet.shape != Shape::Fragment {
                return hand_over(skb, spread, node);
            } else if can_pass_on {
                skb.set_priority(Tag::hand_over(node).0);
                return Outcome::Tagged;
            }
        }
    }
    if can_pass_on && (packet.is_error() || !packet.may_open_a_connection()) {
        match next_node(packet, spread) {
            // The main table resets an untagged segment that conntrack does not know.
            Spread::THIS_NODE if !packet.is_error() => {}
            node => skb.set_priority(Tag::pass_on(node).0),
        }
    }
    Outcome::Stays
}

/// Whether the frame has come in on the address's subnet. A bridge's frames are seen on its ports,
/// and a macvlan device's on its parent. VLANs can share a MAC address, so the MAC address alone
/// does not identify the subnet.
#[inline(always)]
fn is_from_the_subnet(skb: Skb, spread: Shared<Spread>) -> bool {
    skb.ifindex() == spread.read(|spread| &spread.device)
        || DEVICES.lookup(&skb.ifindex()).map(Shared::get).is_some_and(|device| {
            device.faces_pods == 0 && (device.is_bridge_port != 0 || skb.pkt_type() != PACKET_HOST)
        })
}

/// Returns the packet's row of the table, with its first node in the low byte.
#[inline(never)]
fn row(packet: &Packet, spread: Shared<Spread>) -> u16 {
    let row = Spread::row_of(&packet.tuple, spread.read(|spread| &spread.flags));
    let table = spread.read(|spread| &spread.table);
    let chunk = SPREAD_ROWS.lookup(&RowsKey { table, chunk: row / Spread::CHUNK_ROWS as u32 });
    // The compiler would drop the bounds check, and the verifier cannot follow a remainder.
    match chunk.and_then(|chunk| chunk.element(black_box(row as usize % Spread::CHUNK_ROWS))) {
        Some(row) => row.get(),
        None => u16::from_le_bytes([spread.read(|spread| &spread.first); 2]),
    }
}

/// Returns the node to ask if this one does not know the packet's connection, or this node if the
/// search is over.
///
/// The first step goes to the likeliest node, and the rest go round the ring. The ring does not
/// depend on the table, so the search visits every node even while their tables differ.
#[inline(always)]
fn next_node(packet: &Packet, spread: Shared<Spread>) -> NodeNumber {
    if packet.hop_limit <= Spread::LAST_HOP_LIMIT {
        return Spread::THIS_NODE;
    }
    if packet.hop_limit > spread.read(|spread| &spread.passing_hop_limit) {
        match row(packet, spread).to_le_bytes() {
            [Spread::THIS_NODE, Spread::THIS_NODE] => {}
            [Spread::THIS_NODE, node] | [node, _] => return node,
        }
    }
    spread.read(|spread| &spread.next)
}

/// Redirects the frame to another node. Its source becomes this node's MAC address, or switches
/// would learn the client's MAC address on this node's port.
#[inline(always)]
fn hand_over(skb: Skb, spread: Shared<Spread>, node: NodeNumber) -> Outcome {
    let Some(to) = SPREAD_NODES.lookup(&node.into()) else { return Outcome::Stays };
    if !skb.store(0, &[to.read(|to| &to.mac), spread.read(|spread| &spread.mac)], 0) {
        return Outcome::Stays;
    }
    Marker::FORWARDED.attach_to(skb);
    Skb::redirect(spread.read(|spread| &spread.device));
    Outcome::Redirected
}
