//! Writes the leases under which the TC programs answer for this node's addresses.

use std::{
    collections::{BTreeMap, BTreeSet},
    io,
    net::{IpAddr, Ipv6Addr},
};

use lb_common::{Address, Ip, Lease};
use rustix::time::{ClockId, clock_gettime};

use super::Interface;
use crate::{datapath::Map, network::keep_solicited_groups};

/// The length of a [`Term::Short`] lease.
const SHORT_TERM_SECONDS: u32 = 60;

/// How long a lease lasts if no other machine announces its address.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum Term {
    /// Some peer may run release 0.1.0. If that peer took the address and this node missed its
    /// announcements, nothing but time would end the lease.
    #[default]
    Short,
    /// Every peer looks for rivals while it holds an address, and announces again if it finds one.
    Endless,
}

pub struct Leases(Box<dyn Map<Ip, Lease>>);

impl Leases {
    pub fn new(map: Box<dyn Map<Ip, Lease>>) -> Self {
        Self(map)
    }

    /// Returns the addresses whose leases have not ended.
    pub fn valid(&self) -> BTreeSet<IpAddr> {
        let now = seconds_since_boot();
        let is_valid = |ip: &Ip| matches!(self.0.get(ip), Ok(Some(lease)) if now < lease.expires);
        self.0.keys().map_while(Result::ok).filter(is_valid).map(address_of).collect()
    }

    /// Writes a lease for each of the addresses, and ends all others.
    pub fn set_all(&mut self, held: &BTreeMap<IpAddr, Interface>, term: Term) -> io::Result<()> {
        for key in self.0.keys().collect::<io::Result<Vec<_>>>()? {
            if !held.contains_key(&address_of(key)) {
                self.0.delete(&key)?;
            }
        }
        held.iter().try_for_each(|(&ip, place)| self.set(ip, place, term))?;
        let ipv6 = held.iter().filter_map(|(ip, place)| match *ip {
            IpAddr::V4(_) => None,
            IpAddr::V6(ip) => Some((place.device, ip)),
        });
        keep_solicited_groups(ipv6.collect())
    }

    pub(super) fn set(&mut self, ip: IpAddr, place: &Interface, term: Term) -> io::Result<()> {
        let expires = match term {
            Term::Short => seconds_since_boot() + SHORT_TERM_SECONDS,
            Term::Endless => u32::MAX,
        };
        let Interface { device, ports, mac, .. } = *place;
        self.0.put(&Address::default().at(ip).ip, &Lease { expires, device, ports, mac, unused: 0 })
    }
}

fn address_of(key: Ip) -> IpAddr {
    Ipv6Addr::from(key).to_canonical()
}

fn seconds_since_boot() -> u32 {
    clock_gettime(ClockId::Boottime).tv_sec as u32
}
