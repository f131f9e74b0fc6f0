//! The address type that every map uses, for IPv4 and IPv6 alike.

use core::{
    cmp::Ordering,
    fmt,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
};

use crate::map_type;

/// An IPv6 address, or an IPv4 address in the mapped form `::ffff:a.b.c.d` (RFC 4291, section
/// 2.5.5.2).
pub type Ip = [u8; 16];

/// The protocols that a Service port can have, by IP protocol number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[cfg_attr(feature = "user", derive(serde::Deserialize, serde::Serialize))]
#[repr(u8)]
pub enum Protocol {
    Tcp = 6,
    Udp = 17,
    Sctp = 132,
}

impl Protocol {
    pub const ALL: [Self; 3] = [Self::Tcp, Self::Udp, Self::Sctp];

    /// Returns the protocol's name as Kubernetes spells it.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Tcp => "TCP",
            Self::Udp => "UDP",
            Self::Sctp => "SCTP",
        }
    }
}

/// The clients that a frontend's entry applies to. One address and port can have an entry in each
/// scope.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Scope {
    /// The entry applies to pods and the node itself, and also to outside clients unless there is a
    /// separate entry for them.
    Inside,
    /// The entry applies to outside clients of a Service with `externalTrafficPolicy: Local`, or to
    /// those of a pool's address.
    Outside,
    /// The entry applies to the node's own sockets when they dial a NodePort on loopback.
    Host,
}

map_type! {
    /// The IP address, port and protocol of a frontend or a backend. The port is in host byte
    /// order, so that `bpftool` prints it readably.
    #[derive(Eq)]
    #[repr(align(4))]
    pub struct Address, 20 bytes {
        pub ip: Ip,
        pub port: u16,
        pub protocol: u8,
        /// This holds a [`Scope`]. It is [`Scope::Inside`] everywhere except in the key of a
        /// frontend.
        pub scope: u8,
    }
}

impl Address {
    pub fn new(ip: IpAddr, port: u16, protocol: Protocol) -> Self {
        let ip = match ip {
            IpAddr::V4(ip) => ip.to_ipv6_mapped(),
            IpAddr::V6(ip) => ip,
        };
        Self { ip: ip.octets(), port, protocol: protocol as u8, scope: Scope::Inside as u8 }
    }

    /// Returns a copy with another IP address.
    pub fn at(&self, ip: IpAddr) -> Self {
        Self { ip: Self::new(ip, 0, Protocol::Tcp).ip, ..*self }
    }

    #[inline(always)]
    pub const fn with_scope(&self, scope: Scope) -> Self {
        Self { scope: scope as u8, ..*self }
    }

    #[inline(always)]
    pub const fn has_scope(&self, scope: Scope) -> bool {
        self.scope == scope as u8
    }

    pub fn ip_addr(&self) -> IpAddr {
        Ipv6Addr::from(self.ip).to_canonical()
    }

    pub fn socket_addr(&self) -> SocketAddr {
        SocketAddr::new(self.ip_addr(), self.port)
    }

    pub fn protocol_name(&self) -> &'static str {
        let known = Protocol::ALL.into_iter().find(|&protocol| self.has_protocol(protocol));
        known.map_or("?", Protocol::name)
    }

    #[inline(always)]
    pub const fn has_protocol(&self, protocol: Protocol) -> bool {
        self.protocol == protocol as u8
    }

    #[inline(always)]
    pub fn is_ipv4(&self) -> bool {
        let [a, b, c, _] = self.ip_words();
        a | b == 0 && c == 0xffff_u32.to_be()
    }

    /// Whether the IP address is `127.0.0.1` or `::1`.
    #[inline(always)]
    pub fn is_localhost(&self) -> bool {
        let [a, b, c, d] = self.ip_words();
        let localhost = if c == 0 { 1 } else { Ipv4Addr::LOCALHOST.to_bits() };
        a | b == 0 && (c == 0 || self.is_ipv4()) && d == localhost.to_be()
    }

    /// Converts an IPv4 address in network byte order to the four words of its mapped form.
    #[inline(always)]
    pub const fn mapped(ipv4: u32) -> [u32; 4] {
        [0, 0, 0xffff_u32.to_be(), ipv4]
    }

    /// Returns the IP address as four words in network byte order, which is how the kernel holds
    /// it.
    #[inline(always)]
    pub fn ip_words(&self) -> [u32; 4] {
        let (words, _) = self.ip.as_chunks::<4>();
        let word = |index: usize| u32::from_ne_bytes(words[index]);
        [word(0), word(1), word(2), word(3)]
    }

    #[inline(always)]
    pub fn set_ip_words(&mut self, [a, b, c, d]: [u32; 4]) {
        let (words, _) = self.ip.as_chunks_mut::<4>();
        words[0] = a.to_ne_bytes();
        words[1] = b.to_ne_bytes();
        words[2] = c.to_ne_bytes();
        words[3] = d.to_ne_bytes();
    }

    /// Hashes the address with a seed. A change to the seed or to any one word always changes the
    /// result.
    #[inline(always)]
    pub fn hash_with(&self, seed: u32) -> u32 {
        let [a, b, c, d] = self.ip_words();
        let last_word =
            u32::from(self.port) | u32::from(self.protocol) << 16 | u32::from(self.scope) << 24;
        mix(mix(mix(mix(mix(seed, a), b), c), d), last_word)
    }

    /// Compares everything but the scope. It compares whole words, because a comparison of arrays
    /// compiles to a loop over bytes in a kernel program.
    #[inline(always)]
    pub fn same(&self, other: &Self) -> bool {
        self.difference(other) == 0
    }

    #[inline(always)]
    pub fn has_ip_of(&self, other: &Self) -> bool {
        Self { ip: other.ip, ..*self }.same(self)
    }

    /// Returns zero if the addresses are the [`same`](Self::same), and does so without a branch.
    #[inline(always)]
    pub fn difference(&self, other: &Self) -> u32 {
        let (a, b) = (self.ip_words(), other.ip_words());
        let last_word =
            u32::from(self.port ^ other.port) | u32::from(self.protocol ^ other.protocol);
        (a[0] ^ b[0]) | (a[1] ^ b[1]) | (a[2] ^ b[2]) | (a[3] ^ b[3]) | last_word
    }
}

#[inline(always)]
pub(crate) fn mix(hash: u32, word: u32) -> u32 {
    let product = (hash ^ word).wrapping_mul(0x9e37_79b1);
    product ^ (product >> 15)
}

// The agent sorts and hashes thousands of addresses for one change. The derived versions would call
// `memcmp`, and feed the hasher field by field.
impl Address {
    #[inline(always)]
    fn as_numbers(&self) -> (u128, u32) {
        let rest =
            u32::from(self.port) << 16 | u32::from(self.protocol) << 8 | u32::from(self.scope);
        (u128::from_be_bytes(self.ip), rest)
    }
}

impl PartialEq for Address {
    #[inline(always)]
    fn eq(&self, other: &Self) -> bool {
        self.same(other) && self.scope == other.scope
    }
}

impl Ord for Address {
    #[inline(always)]
    fn cmp(&self, other: &Self) -> Ordering {
        self.as_numbers().cmp(&other.as_numbers())
    }
}

impl PartialOrd for Address {
    #[inline(always)]
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

#[cfg(feature = "user")]
impl core::hash::Hash for Address {
    fn hash<H: core::hash::Hasher>(&self, state: &mut H) {
        state.write(bytemuck::bytes_of(self));
    }

    fn hash_slice<H: core::hash::Hasher>(addresses: &[Self], state: &mut H) {
        state.write(bytemuck::cast_slice(addresses));
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.socket_addr(), self.protocol_name())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn address(text: &str, protocol: Protocol) -> Address {
        let socket: SocketAddr = text.parse().unwrap();
        Address::new(socket.ip(), socket.port(), protocol)
    }

    #[test]
    fn ipv4_and_its_mapped_form_are_one_address() {
        let plain = address("10.96.0.10:53", Protocol::Udp);
        assert_eq!(plain, address("[::ffff:10.96.0.10]:53", Protocol::Udp));
        assert!(plain.is_ipv4());
        assert!(!address("[fd00::ffff:a60:a]:53", Protocol::Udp).is_ipv4());
    }

    #[test]
    fn only_the_two_usual_loopback_addresses_are_localhost() {
        let is_localhost = |text| address(text, Protocol::Tcp).is_localhost();
        assert_eq!(["127.0.0.1:80", "[::1]:80"].map(is_localhost), [true; 2]);
        let others = ["0.0.0.1:80", "127.0.0.2:80", "[::127.0.0.1]:80", "[fd00::1]:80"];
        assert_eq!(others.map(is_localhost), [false; 4]);
    }

    #[test]
    fn same_compares_every_byte_of_the_ip_port_and_protocol() {
        let base = address("[fd00::1]:53", Protocol::Udp);
        assert!(base.same(&base));
        assert!(!base.same(&address("[fd00::1]:54", Protocol::Udp)));
        assert!(!base.same(&address("[fd00::1]:53", Protocol::Tcp)));
        for index in 0..16 {
            let mut other = base;
            other.ip[index] ^= 0x10;
            assert!(!base.same(&other), "byte {index}");
        }
    }
}
