//! Lets most packets go on without a helper call or a hash lookup.

use lb_common::BYPASS_PRIORITY;

use super::{
    INGRESS, IPV4, IPV6,
    filter::End,
    parse::{ACK, RST, SYN, TCP, UDP},
};
use crate::{kernel::Skb, witness};

const TCP_FLAGS: usize = 13;
const NO_OPTIONS: u8 = 0x45;
/// The more-fragments flag and the offset.
const FRAGMENT_BITS: u16 = 0x3fff_u16.to_be();

/// Headers in whole words. Those of network-types are in bytes, each of which is a load of its own.
#[repr(C)]
struct Ipv4 {
    version_and_length: u8,
    _before_fragment: [u8; 5],
    fragment: u16,
    _hops: u8,
    protocol: u8,
    _checksum: u16,
    ips: [u32; 2],
    ports: [u16; 2],
}

#[repr(C)]
struct Ipv6 {
    _before_protocol: [u8; 6],
    protocol: u8,
    _hops: u8,
    ips: [[u32; 4]; 2],
    ports: [u16; 2],
}

/// Decides for plain TCP and UDP, and shows the witnesses what they need of it.
#[inline(always)]
pub fn is_surely_not_ours(skb: Skb, hook: u8, offset: usize) -> bool {
    // A tagged packet is seen again, untagged, on its VLAN device.
    if skb.vlan_present() != 0 {
        return true;
    }
    let (protocol, ips, ports, flags) = match skb.protocol() {
        IPV4 => match skb.peek::<Ipv4>(offset) {
            Some(ip) if ip.version_and_length == NO_OPTIONS && ip.fragment & FRAGMENT_BITS == 0 => {
                (ip.protocol, ip.ips, ip.ports, core::mem::offset_of!(Ipv4, ports) + TCP_FLAGS)
            }
            _ => return false,
        },
        IPV6 => match skb.peek::<Ipv6>(offset) {
            Some(ip) => {
                let ips = [ip.ips[0][3], ip.ips[1][3]];
                (ip.protocol, ips, ip.ports, core::mem::offset_of!(Ipv6, ports) + TCP_FLAGS)
            }
            None => return false,
        },
        _ => return true,
    };
    let [source, destination] = [0, 1].map(|end| End { last_ip_word: ips[end], port: ports[end] });
    // No hook sees a handshake, or what a UDP socket does after its `connect`.
    let (is_request, is_answer) = match protocol {
        TCP => {
            let Some(flags) = skb.peek::<u8>(offset + flags) else { return false };
            let flags = flags & (SYN | RST | ACK);
            if flags == RST | ACK {
                witness::hung_up(witness::tag(source.filter_bit(), protocol), true);
            }
            (flags == SYN, flags == SYN | ACK)
        }
        UDP => (true, true),
        _ => return false,
    };
    if is_answer {
        witness::answered(witness::tag(source.filter_bit(), protocol));
    }
    if is_request {
        // The agent's probes must not raise the suspicion that they are to settle.
        if skb.priority() != BYPASS_PRIORITY {
            witness::asked(witness::tag(destination.filter_bit(), protocol));
        }
        // No other packet can open a flow.
        if hook == INGRESS && destination.may_be_frontend() {
            return false;
        }
    }
    !source.has_flows() && !destination.has_flows()
}
