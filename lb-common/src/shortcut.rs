//! A plain TCP frontend with its backends, in one line of the processor's cache.
//!
//! A lookup in `frontends` waits for memory two or three times in a row, which is half of all that
//! nearside adds to a `connect`.

use crate::{Address, Frontend, Ip, Protocol, address::mix, map_type};

map_type! {
    /// Value of `shortcuts`. It repeats an entry of `frontends`, and may be missing but never stale.
    #[derive(PartialEq, Eq)]
    pub struct Shortcut, 64 bytes {
        /// The frontend. Its port is zero in an empty place.
        pub ip: Ip,
        pub port: u16,
        pub backend_port: u16,
        /// The backends' addresses differ only in their last four bytes.
        pub prefix: [u8; 12],
        pub suffixes: [[u8; 4]; Frontend::FIRST],
        pub count: u32,
        /// A hash of the above, since a program can read a place while the agent writes it.
        pub seal: u32,
        /// Those that the entry in `frontends` has missed.
        pub connections: u64,
    }
}

impl Shortcut {
    /// A frontend has a place in one row, or none.
    pub const ROW: u32 = 3;
    pub const MOST_ROWS: u32 = 4096;

    /// `None` if the entry says more than a shortcut can.
    pub fn new(frontend: &Address, entry: &Frontend) -> Option<Self> {
        let backends = entry.first.get(..entry.count as usize)?;
        let first = backends.first()?.backend;
        let (prefix, _) = first.ip.split_first_chunk()?;
        let mut shortcut = Self {
            ip: frontend.ip,
            port: frontend.port,
            backend_port: first.port,
            prefix: *prefix,
            count: entry.count,
            ..Self::default()
        };
        for (suffix, sealed) in shortcut.suffixes.iter_mut().zip(backends) {
            *suffix = *sealed.backend.ip.last_chunk()?;
        }
        shortcut.seal = shortcut.hash();
        let mut slots = (0..).zip(backends);
        let is_faithful = shortcut.frontend() == *frontend
            && slots.all(|(slot, sealed)| shortcut.backend(frontend, slot) == Some(sealed.backend));
        (is_faithful && entry.affinity_seconds == 0 && entry.ranges == 0).then_some(shortcut)
    }

    /// Where a frontend's row begins. The mask is one less than the number of rows in use.
    #[inline(always)]
    pub fn first_place(frontend: &Address, mask: u32) -> u32 {
        (frontend.filter_bit() & mask) * Self::ROW
    }

    #[inline(always)]
    pub fn frontend(&self) -> Address {
        Address {
            ip: self.ip,
            port: self.port,
            protocol: Protocol::Tcp as u8,
            scope: Address::INSIDE,
        }
    }

    /// `None` if this is another frontend's, or half written. Ask a copy.
    #[inline(always)]
    pub fn backend(&self, frontend: &Address, random: u32) -> Option<Address> {
        if !self.frontend().same(frontend) || self.seal != self.hash() {
            return None;
        }
        let suffix = self.suffix(random.checked_rem(self.count)?);
        let [a, b, c] = self.prefix_words();
        let mut backend = Address { port: self.backend_port, ..*frontend };
        backend.set_ip_words([a, b, c, suffix]);
        Some(backend)
    }

    /// By shifts, because early Linux 5.10 rejects a variable index into the stack.
    #[inline(always)]
    fn suffix(&self, slot: u32) -> u32 {
        let [a, b, c, d] = self.suffixes.map(|suffix| u64::from(u32::from_ne_bytes(suffix)));
        let pair = if slot < 2 { a | b << u32::BITS } else { c | d << u32::BITS };
        (pair >> (slot % 2 * u32::BITS)) as u32
    }

    #[inline(always)]
    fn prefix_words(&self) -> [u32; 3] {
        let (words, _) = self.prefix.as_chunks();
        [0, 1, 2].map(|index| u32::from_ne_bytes(words[index]))
    }

    #[inline(always)]
    fn hash(&self) -> u32 {
        let [a, b, c] = self.prefix_words();
        let [d, e, f, g] = self.suffixes.map(u32::from_ne_bytes);
        let words = [self.backend_port.into(), a, b, c, d, e, f, g];
        words.into_iter().fold(self.frontend().mixed_into(self.count), mix)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Sealed;

    fn tcp(text: &str) -> Address {
        let socket: core::net::SocketAddr = text.parse().unwrap();
        Address::new(socket.ip(), socket.port(), Protocol::Tcp)
    }

    fn entry(frontend: &Address, backends: &[&str]) -> Frontend {
        let mut entry = Frontend { count: backends.len() as u32, ..Frontend::default() };
        for (sealed, backend) in entry.first.iter_mut().zip(backends) {
            *sealed = Sealed::new(frontend, &tcp(backend));
        }
        entry
    }

    #[test]
    fn it_leads_to_each_backend_of_its_own_frontend_alone() {
        for (frontend, other, backends) in [
            (
                "10.96.0.1:80",
                "10.96.0.1:81",
                &["10.244.0.1:88", "192.168.7.7:88", "10.0.0.3:88", "10.0.0.4:88"][..],
            ),
            ("[fd00::1]:80", "[fd01::1]:80", &["[fd10::1]:88", "[fd10::7:2]:88", "[fd10::3]:88"]),
        ] {
            let frontend = &tcp(frontend);
            let shortcut = Shortcut::new(frontend, &entry(frontend, backends)).unwrap();
            for random in 0..8 {
                let expected = tcp(backends[random as usize % backends.len()]);
                assert_eq!(shortcut.backend(frontend, random), Some(expected));
                assert_eq!(shortcut.backend(&tcp(other), random), None);
            }
        }
    }

    #[test]
    fn what_it_cannot_say_in_full_has_none() {
        let frontend = tcp("[fd00::1]:80");
        let of = |backends: &[&str]| entry(&frontend, backends);
        let plain = of(&["[fd10::1]:80"]);
        assert!(Shortcut::new(&frontend, &plain).is_some());
        for entry in [
            of(&[]),
            of(&["[fd10::1]:80"; 5]),
            of(&["[fd10::1]:80", "[fd10::2]:81"]),
            of(&["[fd10::1]:80", "[fd11::2]:80"]),
            Frontend { affinity_seconds: 1, ..plain },
            Frontend { ranges: 1, ..plain },
        ] {
            assert_eq!(Shortcut::new(&frontend, &entry), None, "{entry:?}");
        }
        for frontend in [
            Address { protocol: Protocol::Udp as u8, ..frontend },
            Address { scope: Address::OUTSIDE, ..frontend },
        ] {
            assert_eq!(Shortcut::new(&frontend, &plain), None, "{frontend:?}");
        }
    }

    #[test]
    fn one_that_is_half_written_leads_nowhere() {
        let [one, other] = ["10.96.0.1:80", "10.96.0.2:80"].map(tcp);
        let old = Shortcut::new(&one, &entry(&one, &["10.244.0.1:80", "10.244.0.2:80"])).unwrap();
        let new = Shortcut::new(&other, &entry(&other, &["[fd10::3]:81"])).unwrap();
        for torn in [
            Shortcut { ip: new.ip, ..old },
            Shortcut { backend_port: new.backend_port, ..old },
            Shortcut { prefix: new.prefix, ..old },
            Shortcut { suffixes: new.suffixes, ..old },
            Shortcut { count: new.count, ..old },
            Shortcut::default(),
        ] {
            assert_eq!(torn.backend(&torn.frontend(), 0), None, "{torn:?}");
        }
    }
}
