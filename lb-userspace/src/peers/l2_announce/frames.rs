//! Parses and builds the Ethernet frames of ARP (RFC 826) and IPv6 neighbour discovery (RFC 4861).

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

pub type Mac = [u8; 6];

pub const ARP: u16 = 0x0806;
pub const IPV6: u16 = 0x86dd;
pub const ICMPV6: u8 = 58;
pub const SOLICITATION: u8 = 135;
/// These are offsets in an Ethernet frame: of its type, and of an ARP packet's two IP addresses.
pub const ETHER_TYPE: usize = 12;
pub const ARP_SENDER: usize = 28;
pub const ARP_TARGET: usize = 38;
/// The offset of the IPv6 header's Next Header field.
pub const NEXT_HEADER: usize = 20;
/// The offset of the ICMPv6 type, in a frame without IPv6 extension headers.
pub const ICMP_TYPE: usize = 54;
/// The offset of the address that a solicitation or an advertisement is about.
pub const TARGET: usize = 62;
const FIRST_OPTION: usize = TARGET + 16;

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
const SOURCE_ADDRESS_OPTION: [u8; 2] = [1, 1];
const TARGET_ADDRESS_OPTION: [u8; 2] = [2, 1];

/// An ARP request or a neighbour solicitation, which asks for the MAC address of `target`.
#[derive(Debug, PartialEq)]
pub struct Request {
    pub target: IpAddr,
    sender: (Mac, IpAddr),
}

impl Request {
    pub fn read(frame: &[u8]) -> Option<Self> {
        match u16::from_be_bytes(at(frame, ETHER_TYPE)?) {
            ARP => {
                let (sender, target): ([u8; 4], [u8; 4]) =
                    (at(frame, ARP_SENDER)?, at(frame, ARP_TARGET)?);
                // A request for the sender's own address is an announcement, and gets no reply.
                let is_request = (at(frame, 14)?, at(frame, 20)?) == (ARP_FORMAT, ARP_REQUEST)
                    && sender != target;
                is_request.then_some(Self {
                    target: target.into(),
                    sender: (at(frame, 22)?, sender.into()),
                })
            }
            IPV6 => {
                let (sender, target): ([u8; 16], [u8; 16]) = (at(frame, 22)?, at(frame, TARGET)?);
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

/// A frame in which a machine says that it has `ip`: any ARP packet from that address, or a
/// neighbour advertisement.
#[derive(Debug, PartialEq)]
pub struct Claim {
    pub ip: IpAddr,
    pub mac: Mac,
    /// Whether the frame is an announcement to one machine, as [`eviction`] builds it.
    pub is_eviction: bool,
}

impl Claim {
    pub fn read(frame: &[u8]) -> Option<Self> {
        let is_unicast = frame.first()? & 1 == 0;
        match u16::from_be_bytes(at(frame, ETHER_TYPE)?) {
            ARP if at(frame, 14)? == ARP_FORMAT => {
                let [sender, target] = [at::<4>(frame, ARP_SENDER)?, at(frame, ARP_TARGET)?];
                let is_eviction = is_unicast && sender == target && at(frame, 20)? == ARP_REQUEST;
                Some(Self { ip: sender.into(), mac: at(frame, 22)?, is_eviction })
            }
            IPV6 if at(frame, NEXT_HEADER)? == [ICMPV6, HOP_LIMIT] => {
                let [ADVERTISEMENT, 0, _, _, flags] = at(frame, ICMP_TYPE)? else { return None };
                let has_option = at(frame, FIRST_OPTION) == Some(TARGET_ADDRESS_OPTION);
                Some(Self {
                    ip: at::<16>(frame, TARGET)?.into(),
                    mac: at(frame, if has_option { FIRST_OPTION + 2 } else { 6 })?,
                    is_eviction: is_unicast && flags & SOLICITED == 0,
                })
            }
            _ => None,
        }
    }
}

/// Builds an ARP request or a neighbour solicitation for `ip`, to one machine or else to all.
pub fn request(ip: IpAddr, (own, own_ip): (Mac, IpAddr), to: Option<Mac>) -> Vec<u8> {
    match (ip, own_ip) {
        (IpAddr::V4(ip), IpAddr::V4(own_ip)) => {
            arp(ARP_REQUEST, (own, own_ip), (to.unwrap_or(BROADCAST), ip))
        }
        _ => {
            let [ip, own_ip] = [ip, own_ip].map(|ip| match ip {
                IpAddr::V4(ip) => ip.to_ipv6_mapped(),
                IpAddr::V6(ip) => ip,
            });
            let group = solicited_group(ip);
            let [.., a, b, c, d] = group.octets();
            let head = [SOLICITATION, 0, 0, 0, 0, 0, 0, 0];
            let message = [&head[..], &ip.octets(), &SOURCE_ADDRESS_OPTION, &own].concat();
            icmpv6(message, (own, own_ip), (to.unwrap_or([0x33, 0x33, a, b, c, d]), group))
        }
    }
}

/// Builds a request that tests whether `ip` is in use. An ARP probe has no sender address
/// (RFC 5227, section 2.1.1), so routers with proxy ARP leave it unanswered. IPv6's duplicate
/// address detection would not do, because its answer goes to all nodes and overwrites their
/// caches.
pub fn probe(ip: IpAddr, (own, own_ip): (Mac, IpAddr), to: Option<Mac>) -> Vec<u8> {
    request(ip, (own, if ip.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { own_ip }), to)
}

/// Builds an announcement that only one machine gets.
pub fn eviction(ip: IpAddr, own: Mac, to: Mac) -> Vec<u8> {
    [&to, &announcement(ip, own)[to.len()..]].concat()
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

fn advertisement(flags: u8, (own, ip): (Mac, Ipv6Addr), to: (Mac, Ipv6Addr)) -> Vec<u8> {
    let head = [ADVERTISEMENT, 0, 0, 0, flags, 0, 0, 0];
    icmpv6([&head[..], &ip.octets(), &TARGET_ADDRESS_OPTION, &own].concat(), (own, ip), to)
}

fn icmpv6(mut message: Vec<u8>, (own, ip): (Mac, Ipv6Addr), (mac, to): (Mac, Ipv6Addr)) -> Vec<u8> {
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

    #[test]
    fn answers_and_announcements_are_claims_and_a_probe_claims_nothing() {
        let (own, other) = ([2; 6], [4; 6]);
        for [ip, own_ip] in [["10.0.0.240", "10.0.0.1"], ["fd00::f0", "fd00::1"]] {
            let [ip, own_ip] = [ip, own_ip].map(|ip| ip.parse().unwrap());
            let claim = |is_eviction| Some(Claim { ip, mac: other, is_eviction });
            let probe = probe(ip, (own, own_ip), None);
            assert!(Claim::read(&probe).is_none_or(|claim| claim.ip.is_unspecified()));
            let answer = Request::read(&probe).unwrap().answer(other);
            assert_eq!(Claim::read(&answer), claim(false));
            assert_eq!(Claim::read(&announcement(ip, other)), claim(false));
            assert_eq!(Claim::read(&eviction(ip, other, own)), claim(true));
            assert!((0..ARP_TARGET).all(|length| Claim::read(&answer[..length]).is_none()));
        }
    }
}
