//! Answers ARP requests (RFC 826) and neighbour solicitations (RFC 4861) for the floating IPs that
//! this node has a lease on, so that new clients find the address while no agent runs.
//!
//! Another machine's announcement of the address ends the lease. That is how a peer takes the
//! address from a node without an agent. An agent that means to keep it writes the lease again.
//!
//! Frames are described in 16-bit words, because an ARP packet has no wider alignment.

use lb_common::{Address, Lease};
use network_types::eth::EthHdr;

use super::parse::IPV6;
use crate::{
    kernel::{self, Entries, Shared, Skb},
    shared::maps::LEASES,
};

type Mac = [u16; 3];

const fn word(first: u8, second: u8) -> u16 {
    u16::from_ne_bytes([first, second])
}

const ARP: u32 = word(8, 6) as u32;
/// The hardware type, the protocol type and the address lengths of IPv4 over Ethernet.
const ARP_FORMAT: [u16; 3] = [word(0, 1), word(8, 0), word(6, 4)];
const ARP_REQUEST: u16 = word(0, 1);
const ARP_REPLY: u16 = word(0, 2);

const ICMP6: u8 = 58;
/// The Next Header and Hop Limit fields of every neighbour discovery message.
const NEIGHBOUR_DISCOVERY: u16 = word(ICMP6, 255);
const SOLICITATION: u16 = word(135, 0);
const ADVERTISEMENT: u16 = word(136, 0);
const SOLICITED: u16 = word(0x40, 0);
const OVERRIDE: u16 = word(0x20, 0);
const TARGET_ADDRESS_OPTION: u16 = word(2, 1);
const ADVERTISEMENT_BYTES: u8 = 32;
const ALL_NODES_MAC: Mac = [0x3333, 0, word(0, 1)];
const ALL_NODES: [u16; 8] = [word(0xff, 2), 0, 0, 0, 0, 0, 0, word(0, 1)];

#[derive(Clone, Copy, Default)]
#[repr(C)]
struct Ethernet {
    destination: Mac,
    source: Mac,
    _kind: u16,
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
struct Arp {
    ethernet: Ethernet,
    format: [u16; 3],
    operation: u16,
    sender_mac: Mac,
    sender: [u16; 2],
    target_mac: Mac,
    target: [u16; 2],
}

/// A solicitation or an advertisement, without its options.
#[derive(Clone, Copy, Default)]
#[repr(C)]
struct Discovery {
    ethernet: Ethernet,
    version_and_flow: [u16; 2],
    length: u16,
    protocol_and_hop_limit: u16,
    source: [u16; 8],
    destination: [u16; 8],
    kind: u16,
    checksum: u16,
    flags: [u16; 2],
    target: [u16; 8],
}

#[derive(Default)]
#[repr(C)]
struct Advertisement {
    head: Discovery,
    option: u16,
    mac: Mac,
}

/// Returns true if the frame has become an answer, for which the program must return
/// `TC_ACT_REDIRECT`.
#[inline(never)]
pub fn answer(skb: Skb) -> bool {
    const PROTOCOL_OFFSET: usize = EthHdr::LEN + 6;
    // A frame with a VLAN tag is seen again without the tag on its VLAN device.
    skb.vlan_present() == 0
        && match skb.protocol() {
            ARP => answer_arp(skb),
            IPV6 => {
                let start = skb.peek::<u16>(PROTOCOL_OFFSET);
                start.is_none_or(|&word| word == NEIGHBOUR_DISCOVERY) && answer_discovery(skb)
            }
            _ => false,
        }
}

#[inline(never)]
fn answer_arp(skb: Skb) -> bool {
    let frame = &mut Arp::default();
    if !skb.load(0, frame) || !same(&frame.format, &ARP_FORMAT) {
        return false;
    }
    let Some(lease) = valid_lease(skb, Address::mapped(joined(frame.target))) else { return false };
    let own = mac_of(lease);
    if same(&frame.sender, &frame.target) {
        note_announcement(lease, &frame.sender_mac);
        return false;
    }
    if frame.operation != ARP_REQUEST {
        return false;
    }
    (frame.ethernet.destination, frame.target_mac) = (frame.sender_mac, frame.sender_mac);
    (frame.ethernet.source, frame.sender_mac, frame.operation) = (own, own, ARP_REPLY);
    (frame.sender, frame.target) = (frame.target, frame.sender);
    send(skb, frame, lease)
}

#[inline(never)]
fn answer_discovery(skb: Skb) -> bool {
    let frame = &mut Advertisement::default();
    let head = &mut kernel::keep_on_stack(frame).head;
    // An IPv4-mapped target would match the lease on an IPv4 address.
    if !skb.load(0, head)
        || head.protocol_and_hop_limit != NEIGHBOUR_DISCOVERY
        || head.target[0] == 0
    {
        return false;
    }
    let [a, b, c, d, e, f, g, h] = head.target;
    let target = [joined([a, b]), joined([c, d]), joined([e, f]), joined([g, h])];
    let Some(lease) = valid_lease(skb, target) else { return false };
    if head.kind == ADVERTISEMENT && head.flags[0] & SOLICITED == 0 {
        note_announcement(lease, &head.ethernet.source);
    }
    if head.kind != SOLICITATION {
        return false;
    }
    // A solicitation from the unspecified address is duplicate address detection, and its answer
    // goes to all nodes (RFC 4861, section 7.2.4).
    if same(&head.source, &[0; 8]) {
        (head.ethernet.destination, head.destination) = (ALL_NODES_MAC, ALL_NODES);
        head.flags = [OVERRIDE, 0];
    } else {
        (head.ethernet.destination, head.destination) = (head.ethernet.source, head.source);
        head.flags = [SOLICITED | OVERRIDE, 0];
    }
    kernel::compiler_barrier();
    (head.source, head.kind, head.checksum) = (head.target, ADVERTISEMENT, 0);
    (head.version_and_flow, head.length) = ([word(0x60, 0), 0], word(0, ADVERTISEMENT_BYTES));
    kernel::compiler_barrier();
    (frame.option, frame.mac) = (TARGET_ADDRESS_OPTION, mac_of(lease));
    frame.head.ethernet.source = frame.mac;
    frame.head.checksum = checksum(frame);
    skb.set_length(size_of::<Advertisement>() as u32) && send(skb, frame, lease)
}

/// Returns the address's lease, if it has not ended and is for the device that the frame is on.
#[inline(always)]
fn valid_lease(skb: Skb, ip: [u32; 4]) -> Option<Shared<Lease>> {
    let mut address = Address::default();
    address.set_ip_words(ip);
    let (lease, device) = (LEASES.lookup(&address.ip)?, skb.ifindex());
    let [a, b, c, d] = lease.read(|lease| &lease.ports);
    let is_here = device == lease.read(|lease| &lease.device)
        || device == a
        || device == b
        || device == c
        || device == d;
    (is_here && kernel::seconds_since_boot() < lease.read(|lease| &lease.expires)).then_some(lease)
}

#[inline(always)]
fn mac_of(lease: Shared<Lease>) -> Mac {
    let [a, b, c, d, e, f] = lease.read(|lease| &lease.mac);
    [word(a, b), word(c, d), word(e, f)]
}

/// Ends the lease unless the announcement is the node's own, which some Wi-Fi access points send
/// back to it.
#[inline(always)]
fn note_announcement(lease: Shared<Lease>, sender: &Mac) {
    if !same(sender, &mac_of(lease)) {
        lease.write(|lease| &lease.expires, 0);
    }
}

/// The answer leaves by the lease's device, so that a bridge keeps it off a port that STP blocks.
#[inline(always)]
fn send<T>(skb: Skb, frame: &T, lease: Shared<Lease>) -> bool {
    let is_written = skb.store(0, frame, 0);
    if is_written {
        Skb::redirect(lease.read(|lease| &lease.device));
    }
    is_written
}

/// The checksum of ICMPv6 also covers a pseudo-header with both addresses (RFC 4443, section 2.3).
#[inline(never)]
fn checksum(Advertisement { head, option, mac }: &Advertisement) -> u16 {
    let fields = [head.length, word(0, ICMP6), head.kind, head.flags[0], *option];
    let sum =
        sum(&head.source) + sum(&head.destination) + sum(&head.target) + sum(mac) + sum(&fields);
    let sum = (sum & 0xffff) + (sum >> 16);
    !((sum + (sum >> 16)) as u16)
}

#[inline(always)]
fn sum<const N: usize>(words: &[u16; N]) -> u32 {
    words.iter().map(|&word| u32::from(word)).sum()
}

/// Comparing arrays with `==` would call `memcmp`, which goes byte by byte.
#[inline(always)]
fn same<const N: usize>(a: &[u16; N], b: &[u16; N]) -> bool {
    a.iter().zip(b).fold(0, |difference, (a, b)| difference | a ^ b) == 0
}

#[inline(always)]
fn joined([first, second]: [u16; 2]) -> u32 {
    (u32::from(u16::from_be(first)) << 16 | u32::from(u16::from_be(second))).to_be()
}
