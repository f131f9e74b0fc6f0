//! Parses and builds the Ethernet frames of ARP (RFC 826) and IPv6 neighbour discovery (RFC 4861).

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

pub type Mac = [u8; 6];

pub const ARP: u16 = 0x0806;
pub const IPV6: u16 = 0x86dd;
pub const ICMPV6: u8 = 58;
pub const SOLICITATION: u8 = 135;
/// The offset in an Ethernet frame of the IPv6 header's Next Header field.
pub const NEXT_HEADER: usize = 20;
/// The offset of the ICMPv6 type, in a frame without IPv6 extension headers.
pub const ICMP_TYPE: usize = 54;

const BROADCAST: Mac = [0xff; 6];
/// The start of an ARP packet for IPv4 over Ethernet: the hardware type, the protocol type and the
/// lengths of their addresses.
const ARP_FORMAT: [u8; 6] = [0, 1, 8, 0, 6, 4];
const ARP_REQUEST: [u8; 2] = [0, 1];
const ARP_REPLY: [u8; 2] = [0, 2];
const ALL_NODES: (Mac, Ipv6Addr) =
    ([0x33, 0x33, 0, 0, 0, 1], Ipv6Addr::new(0xff02, 0, 0, 0, 0, 0, 0, 1));
const ADVERTISEMENT: u8 = 136;
const SOLICITED: u8 = 0x40;
const OVERRIDE: u8 = 0x20;
/// Neighbour discovery requires this hop limit, which proves that no router has forwarded the
/// packet (RFC 4861, section 7.1).
const HOP_LIMIT: u8 = 255;
const TARGET_ADDRESS_OPTION: [u8; 2] = [2, 1];

/// An ARP request or a neighbour solicitation, which asks for the MAC address of `target`.
#[derive(Debug, PartialEq)]
pub struct Request {
    pub target: IpAddr,
    sender: (Mac, IpAddr),
}

impl Request {
    pub fn read(frame: &[u8]) -> Option<Self> {
        match u16::from_be_bytes(at(frame, 12)?) {
            ARP => {
                let (sender, target): ([u8; 4], [u8; 4]) = (at(frame, 28)?, at(frame, 38)?);
                // A request for the sender's own address is an announcement, and gets no reply.
                let is_request = (at(frame, 14)?, at(frame, 20)?) == (ARP_FORMAT, ARP_REQUEST)
                    && sender != target;
                is_request.then_some(Self {
                    target: target.into(),
                    sender: (at(frame, 22)?, sender.into()),
                })
            }
            IPV6 => {
                let (sender, target): ([u8; 16], [u8; 16]) = (at(frame, 22)?, at(frame, 62)?);
                let is_request = at(frame, NEXT_HEADER)? == [ICMPV6, HOP_LIMIT]
                    && at(frame, ICMP_TYPE)? == [SOLICITATION, 0];
                is_request.then_some(Self {
                    target: target.into(),
                    sender: (at(frame, 6)?, sender.into()),
                })
            }
            _ => None,
        }
    }

    pub fn answer(&self, own: Mac) -> Vec<u8> {
        match (self.target, self.sender) {
            (IpAddr::V4(ip), (mac, IpAddr::V4(sender))) => arp(ARP_REPLY, (own, ip), (mac, sender)),
            (IpAddr::V6(ip), (mac, IpAddr::V6(sender))) if !sender.is_unspecified() => {
                advertisement(SOLICITED | OVERRIDE, (own, ip), (mac, sender))
            }
            // A solicitation from the unspecified address is duplicate address detection, and its
            // reply goes to all nodes (RFC 4861, section 7.2.4).
            (ip, _) => announcement(ip, own),
        }
    }
}

/// Builds a gratuitous ARP request (RFC 5227, section 3) or an unsolicited neighbour advertisement
/// (RFC 4861, section 7.2.6).
pub fn announcement(ip: IpAddr, own: Mac) -> Vec<u8> {
    match ip {
        IpAddr::V4(ip) => arp(ARP_REQUEST, (own, ip), (BROADCAST, ip)),
        IpAddr::V6(ip) => advertisement(OVERRIDE, (own, ip), ALL_NODES),
    }
}

/// Returns the solicited-node multicast group, to which solicitations for `ip` are sent (RFC 4291,
/// section 2.7.1).
pub fn solicited_group(ip: Ipv6Addr) -> Ipv6Addr {
    Ipv6Addr::new(0xff02, 0, 0, 0, 0, 1, 0xff00, 0) | ip & Ipv6Addr::from_bits(0xff_ffff)
}

fn at<const N: usize>(frame: &[u8], offset: usize) -> Option<[u8; N]> {
    frame.get(offset..)?.first_chunk().copied()
}

fn arp(operation: [u8; 2], (own, ip): (Mac, Ipv4Addr), (mac, to): (Mac, Ipv4Addr)) -> Vec<u8> {
    let ethernet = [&mac[..], &own, &ARP.to_be_bytes()].concat();
    [&ethernet[..], &ARP_FORMAT, &operation, &own, &ip.octets(), &mac, &to.octets()].concat()
}

fn advertisement(flags: u8, (own, ip): (Mac, Ipv6Addr), (mac, to): (Mac, Ipv6Addr)) -> Vec<u8> {
    let head = [ADVERTISEMENT, 0, 0, 0, flags, 0, 0, 0];
    let mut message = [&head[..], &ip.octets(), &TARGET_ADDRESS_OPTION, &own].concat();
    let (length, ends) = (message.len() as u8, [ip.octets(), to.octets()].concat());
    // The ICMPv6 checksum also covers a pseudo-header with both addresses (RFC 4443, section 2.3).
    let covered = [&ends[..], &[0, length, 0, ICMPV6], &message].concat();
    let words = covered.as_chunks().0.iter().map(|&word| u16::from_be_bytes(word));
    let sum = words.fold(0_u16, |sum, word| {
        let (sum, carry) = sum.overflowing_add(word);
        sum + u16::from(carry)
    });
    message[2..4].copy_from_slice(&(!sum).to_be_bytes());
    let header = [0x60, 0, 0, 0, 0, length, ICMPV6, HOP_LIMIT];
    [&mac[..], &own, &IPV6.to_be_bytes(), &header, &ends, &message].concat()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn truncated_frames_announcements_and_replies_are_not_read_as_requests() {
        let (sender, target) = (Ipv4Addr::new(10, 0, 0, 1), Ipv4Addr::new(10, 0, 0, 2));
        let frame = arp(ARP_REQUEST, ([2; 6], sender), (BROADCAST, target));
        let request = Request::read(&frame).unwrap();
        assert_eq!(request, Request { target: target.into(), sender: ([2; 6], sender.into()) });
        assert!((0..frame.len()).all(|length| Request::read(&frame[..length]).is_none()));
        let announcements =
            [target.into(), Ipv6Addr::LOCALHOST.into()].map(|ip| announcement(ip, [4; 6]));
        for frame in announcements.into_iter().chain([request.answer([4; 6])]) {
            assert_eq!(Request::read(&frame), None);
        }
    }
}
