//! Fuzzes the ARP and neighbour discovery frames that any host on the network can send.

use std::net::Ipv6Addr;

use super::frames::{self, Claim, ICMP_TYPE, Mac, Request, SOLICITATION};

const OWN: Mac = [2, 0, 0, 0, 0, 1];

pub fn run(frame: &[u8]) -> bool {
    let is_claim = Claim::read(frame).is_some();
    let Some(request) = Request::read(frame) else { return is_claim };
    let answer = request.answer(OWN);
    assert_eq!(Request::read(&answer), None, "two nodes would answer each other for ever");
    assert_eq!(answer[6..12], OWN);
    assert_eq!(answer[12..14], frame[12..14], "the answer is in another protocol");
    if request.target.is_ipv6() {
        // With its pseudo-header, a message sums to all ones (RFC 4443, section 2.3).
        let words = answer[22..].as_chunks().0.iter().map(|&word| u16::from_be_bytes(word));
        let length_and_protocol = (answer.len() - ICMP_TYPE) as u32 + u32::from(frames::ICMPV6);
        assert_eq!((words.map(u32::from).sum::<u32>() + length_and_protocol) % 0xffff, 0);
    }
    true
}

/// Returns announcements that are changed into requests.
pub fn seeds() -> Vec<Vec<u8>> {
    let mut arp = frames::announcement([192, 0, 2, 1].into(), [4; 6]);
    // This is the last byte of the address that is asked for.
    arp[41] = 2;
    let ip = Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, 1);
    let mut solicitation = frames::announcement(ip.into(), [4; 6]);
    solicitation[ICMP_TYPE] = SOLICITATION;
    vec![arp, solicitation]
}
