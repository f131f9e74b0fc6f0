//! ARP and neighbour discovery, as Ethernet frames.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

pub type Mac = [u8; 6];

pub const ARP: u16 = 0x0806;
pub const IPV6: u16 = 0x86dd;
pub const ICMPV6: u8 = 58;
pub const SOLICITATION: u8 = 135;
/// Offsets in a frame.
pub const NEXT_HEADER: usize = 20;
pub const ICMP_TYPE: usize = 54;

const BROADCAST: Mac = [0xff; 6];
/// Ethernet and IPv4, with the lengths of their addresses.
const ARP_FORMAT: [u8; 6] = [0, 1, 8, 0, 6, 4];
const ARP_REQUEST: [u8; 2] = [0, 1];
const ARP_REPLY: [u8; 2] = [0, 2];
const ALL_NODES: (Mac, Ipv6Addr) =
    ([0x33, 0x33, 0, 0, 0, 1], Ipv6Addr::new(0xff02, 0, 0, 0, 0, 0, 0, 1));
const ADVERTISEMENT: u8 = 136;
const SOLICITED: u8 = 0x40;
const OVERRIDE: u8 = 0x20;
/// Shows that no router has passed it on.
const HOP_LIMIT: u8 = 255;
const TARGET_ADDRESS_OPTION: [u8; 2] = [2, 1];

#[derive(Debug, PartialEq)]
pub struct Question {
    pub target: IpAddr,
    asker: (Mac, IpAddr),
}

impl Question {
    pub fn read(frame: &[u8]) -> Option<Self> {
        match u16::from_be_bytes(at(frame, 12)?) {
            ARP => {
                let (asker, target): ([u8; 4], [u8; 4]) = (at(frame, 28)?, at(frame, 38)?);
                // One about the asker itself is an announcement.
                let is_question = (at(frame, 14)?, at(frame, 20)?) == (ARP_FORMAT, ARP_REQUEST)
                    && asker != target;
                is_question.then_some(Self {
                    target: target.into(),
                    asker: (at(frame, 22)?, asker.into()),
                })
            }
            IPV6 => {
                let (asker, target): ([u8; 16], [u8; 16]) = (at(frame, 22)?, at(frame, 62)?);
                let is_question = at(frame, NEXT_HEADER)? == [ICMPV6, HOP_LIMIT]
                    && at(frame, ICMP_TYPE)? == [SOLICITATION, 0];
                is_question
                    .then_some(Self { target: target.into(), asker: (at(frame, 6)?, asker.into()) })
            }
            _ => None,
        }
    }

    pub fn answer(&self, own: Mac) -> Vec<u8> {
        match (self.target, self.asker) {
            (IpAddr::V4(ip), (mac, IpAddr::V4(asker))) => arp(ARP_REPLY, (own, ip), (mac, asker)),
            (IpAddr::V6(ip), (mac, IpAddr::V6(asker))) if !asker.is_unspecified() => {
                advertisement(SOLICITED | OVERRIDE, (own, ip), (mac, asker))
            }
            // The asker has no address yet, and wants to know whether this one is free.
            (ip, _) => announcement(ip, own),
        }
    }
}

pub fn announcement(ip: IpAddr, own: Mac) -> Vec<u8> {
    match ip {
        IpAddr::V4(ip) => arp(ARP_REQUEST, (own, ip), (BROADCAST, ip)),
        IpAddr::V6(ip) => advertisement(OVERRIDE, (own, ip), ALL_NODES),
    }
}

/// The multicast group in which an address is asked for.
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
    fn only_a_whole_question_about_another_address_is_one() {
        let (asker, target) = (Ipv4Addr::new(10, 0, 0, 1), Ipv4Addr::new(10, 0, 0, 2));
        let request = arp(ARP_REQUEST, ([2; 6], asker), (BROADCAST, target));
        let question = Question::read(&request).unwrap();
        assert_eq!(question, Question { target: target.into(), asker: ([2; 6], asker.into()) });
        assert!((0..request.len()).all(|length| Question::read(&request[..length]).is_none()));
        let announcements =
            [target.into(), Ipv6Addr::LOCALHOST.into()].map(|ip| announcement(ip, [4; 6]));
        for frame in announcements.into_iter().chain([question.answer([4; 6])]) {
            assert_eq!(Question::read(&frame), None);
        }
    }
}
