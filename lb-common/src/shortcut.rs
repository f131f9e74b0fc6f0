//! A shortcut is a copy of a simple IPv4 TCP frontend and its backends that fits in half a cache
//! line.
//!
//! A lookup in `frontends` misses the processor's cache two or three times in a row, which is half
//! of all the time that nearside adds to a `connect`. A shortcut needs one memory access, and the
//! smaller its table is, the faster that access is.

use crate::{Address, Frontend, Protocol, address::mix, map_type};

map_type! {
    /// The value of the array `shortcuts`, whose elements are called places. It repeats an entry of
    /// `frontends`, and may be missing but is never stale.
    #[derive(PartialEq, Eq)]
    pub struct Shortcut, 32 bytes {
        /// This is the frontend's address, and `port` is its port. An empty place has the port
        /// zero.
        pub ip: [u8; 4],
        pub port: u16,
        pub backend_port: u16,
        /// The backends' addresses come first, and the unused elements are zero.
        pub backends: [[u8; 4]; 3],
        /// A checksum of the fields above, which is needed because a program can read a place while
        /// the agent writes it. The name `seal` is part of the pinned map's BTF.
        pub seal: u32,
        /// The number of connections made through this shortcut, which the entry in `frontends`
        /// does not count.
        pub connections: u64,
    }
}

impl Shortcut {
    /// The number of places in a row. A frontend hashes to one row, and gets no shortcut if that
    /// row is full.
    pub const ROW: u32 = 8;
    pub const MAX_ROWS: u32 = 2048;

    /// Returns `None` if a shortcut cannot express everything in the entry.
    pub fn new(frontend: &Address, entry: &Frontend) -> Option<Self> {
        let backends = entry.copies.get(..entry.count as usize)?;
        let mut shortcut = Self {
            ip: *frontend.ip.last_chunk()?,
            port: frontend.port,
            backend_port: backends.first()?.backend.port,
            ..Self::default()
        };
        for (ip, checked) in shortcut.backends.iter_mut().zip(backends) {
            *ip = *checked.backend.ip.last_chunk()?;
        }
        shortcut.seal = shortcut.checksum();
        let mut slots = (0..).zip(backends);
        let is_exact = shortcut.frontend() == *frontend
            && shortcut.count() == entry.count
            && slots
                .all(|(slot, checked)| shortcut.backend(frontend, slot) == Some(checked.backend));
        let is_plain = entry.affinity_seconds == 0
            && entry.ranges == 0
            && entry.share_table == 0
            && entry.flags
                & (Frontend::HELD_BY_NODE | Frontend::ONLY_OUTSIDE | Frontend::YIELDS_TO_HOST)
                == 0;
        (is_exact && is_plain).then_some(shortcut)
    }

    /// Returns the index of the place that a frontend tries first, second and so on, as `choice`
    /// counts from zero. The first two places share a cache line. `mask` is one less than the
    /// number of rows in use.
    #[inline(always)]
    pub fn place(frontend: &Address, mask: u32, choice: u32) -> u32 {
        frontend.filter_bit() & (mask * Self::ROW + Self::ROW - 1) ^ choice
    }

    #[inline(always)]
    pub fn frontend(&self) -> Address {
        tcp_address(u32::from_ne_bytes(self.ip), self.port)
    }

    /// Returns a number to pick a backend by, more cheaply than the kernel's random generator. The
    /// connection count is mixed in so that a socket that connects again can get another backend.
    #[inline(always)]
    pub fn random_for(&self, socket_cookie: u64) -> u32 {
        mix(self.seal, socket_cookie as u32).wrapping_add(self.connections as u32)
    }

    /// Picks a backend, or returns `None` if the shortcut is another frontend's or is half written.
    /// Call this on a copy, since the map's value can change after the check.
    #[inline(always)]
    pub fn backend(&self, frontend: &Address, random: u32) -> Option<Address> {
        if !self.frontend().same(frontend) || self.seal != self.checksum() {
            return None;
        }
        // The backend is selected by shifts, because early versions of Linux 5.10 reject a variable
        // index into the stack.
        let [a, b, c] = self.backend_words().map(u64::from);
        let slot = random.checked_rem(self.count())?;
        let pair = if slot < 2 { a | b << u32::BITS } else { c };
        Some(tcp_address((pair >> (slot % 2 * u32::BITS)) as u32, self.backend_port))
    }

    #[inline(always)]
    fn count(&self) -> u32 {
        let [a, b, c] = self.backend_words();
        u32::from(a != 0) + u32::from(b != 0) + u32::from(c != 0)
    }

    #[inline(always)]
    fn backend_words(&self) -> [u32; 3] {
        let [a, b, c] = self.backends;
        [u32::from_ne_bytes(a), u32::from_ne_bytes(b), u32::from_ne_bytes(c)]
    }

    #[inline(always)]
    fn checksum(&self) -> u32 {
        let [a, b, c] = self.backend_words();
        let ports = u32::from(self.port) | u32::from(self.backend_port) << u16::BITS;
        [u32::from_ne_bytes(self.ip), ports, a, b, c].into_iter().fold(1, mix)
    }
}

#[inline(always)]
fn tcp_address(ipv4: u32, port: u16) -> Address {
    let mut address = Address { port, protocol: Protocol::Tcp as u8, ..Address::default() };
    address.set_ip_words(Address::mapped(ipv4));
    address
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{CheckedBackend, Scope};

    fn tcp(text: &str) -> Address {
        let socket: core::net::SocketAddr = text.parse().unwrap();
        Address::new(socket.ip(), socket.port(), Protocol::Tcp)
    }

    fn entry(backends: &[&str]) -> Frontend {
        let mut entry = Frontend { count: backends.len() as u32, ..Frontend::default() };
        for (checked, backend) in entry.copies.iter_mut().zip(backends) {
            *checked = CheckedBackend::new(entry.set, &tcp(backend));
        }
        entry
    }

    #[test]
    fn a_shortcut_leads_to_each_backend_and_only_for_its_own_frontend() {
        let frontend = &tcp("10.96.0.1:80");
        for count in 1..=3 {
            let backends = &["10.244.0.1:88", "192.168.7.7:88", "10.0.0.3:88"][..count];
            let shortcut = Shortcut::new(frontend, &entry(backends)).unwrap();
            for random in 0..8 {
                let expected = tcp(backends[random as usize % count]);
                assert_eq!(shortcut.backend(frontend, random), Some(expected));
                for other in ["10.96.0.1:81", "10.96.0.2:80", "[fd00::10.96.0.1]:80"] {
                    assert_eq!(shortcut.backend(&tcp(other), random), None, "{other}");
                }
            }
        }
    }

    #[test]
    fn a_frontend_may_have_any_place_of_one_row_and_keeps_it_as_rows_double() {
        for port in 1..500 {
            let frontend = &Address { port, ..tcp("10.96.0.1:80") };
            let places = |mask| (0..Shortcut::ROW).map(move |n| Shortcut::place(frontend, mask, n));
            assert_eq!(places(0).fold(0, |seen, place| seen | 1 << place), 0xff);
            for rows in (0..Shortcut::MAX_ROWS.ilog2()).map(|doublings| 1 << doublings) {
                let folded = places(2 * rows - 1).map(|place| place % (rows * Shortcut::ROW));
                assert!(folded.eq(places(rows - 1)), "port {port}, {rows} rows");
            }
        }
    }

    #[test]
    fn a_frontend_that_does_not_fit_in_a_shortcut_gets_none() {
        let frontend = tcp("10.96.0.1:80");
        let plain = entry(&["10.244.0.1:80"]);
        assert!(Shortcut::new(&frontend, &plain).is_some());
        for entry in [
            entry(&[]),
            entry(&["10.244.0.1:80"; 4]),
            entry(&["10.244.0.1:80"; 5]),
            entry(&["10.244.0.1:80", "10.244.0.2:81"]),
            entry(&["10.244.0.1:80", "0.0.0.0:80"]),
            entry(&["[fd10::1]:80"]),
            Frontend { affinity_seconds: 1, ..plain },
            Frontend { ranges: 1, ..plain },
            Frontend { share_table: 1, ..plain },
            Frontend { flags: Frontend::HELD_BY_NODE, ..plain },
            Frontend { flags: Frontend::ONLY_OUTSIDE, ..plain },
            Frontend { flags: Frontend::YIELDS_TO_HOST, ..plain },
        ] {
            assert_eq!(Shortcut::new(&frontend, &entry), None, "{entry:?}");
        }
        for frontend in [
            tcp("[fd00::1]:80"),
            Address { protocol: Protocol::Udp as u8, ..frontend },
            frontend.with_scope(Scope::Outside),
            frontend.with_scope(Scope::Host),
        ] {
            assert_eq!(Shortcut::new(&frontend, &plain), None, "{frontend:?}");
        }
    }

    #[test]
    fn a_half_written_shortcut_yields_no_backend() {
        let [one, other] = ["10.96.0.1:80", "10.96.0.2:90"].map(tcp);
        let old = Shortcut::new(&one, &entry(&["10.244.0.1:80", "10.244.0.2:80"])).unwrap();
        let new = Shortcut::new(&other, &entry(&["10.244.0.3:81"])).unwrap();
        for torn in [
            Shortcut { ip: new.ip, ..old },
            Shortcut { port: new.port, ..old },
            Shortcut { backend_port: new.backend_port, ..old },
            Shortcut { backends: new.backends, ..old },
            Shortcut::default(),
        ] {
            assert_eq!(torn.backend(&torn.frontend(), 0), None, "{torn:?}");
        }
    }
}
