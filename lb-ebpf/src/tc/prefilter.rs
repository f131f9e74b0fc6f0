//! The prefilter, which lets most packets pass without a helper call or a hash lookup.
//!
//! The code for anything but TCP over IPv4 is kept out of line. The rest of the kernel evicts this
//! program from the processor's cache between packets, so the common path must be short and
//! contiguous.

use core::mem::offset_of;

use lb_common::{Address, BYPASS_PRIORITY, WatchSlot, block_bit, cache_filter_bit, filter_bit};

use super::{
    Hook, health,
    parse::{ACK, FRAGMENT_BITS, IPV4, IPV6, Ipv4, Ipv6, NO_OPTIONS, PSH, RST, SYN, TCP, Tcp, UDP},
};
use crate::{
    kernel::{self, Entries, Skb},
    shared::{maps::CACHE_FILTER, passive_health, picker::frontend_filter_has},
};

/// The last word of an IP address and the port, which is all that the filters hash. Both are packed
/// into one register, because a BPF function takes at most five arguments.
#[derive(Clone, Copy)]
pub struct FilterKey(u64);

impl FilterKey {
    /// Both arguments are in network byte order.
    #[inline(always)]
    fn new(last_ip_word: u32, port: u16) -> Self {
        Self(u64::from(last_ip_word) | u64::from(port) << u32::BITS)
    }

    #[inline(always)]
    pub fn of(address: &Address) -> Self {
        Self::new(address.ip_words()[3], address.port.to_be())
    }

    #[inline(always)]
    fn port(self) -> u16 {
        u16::from_be((self.0 >> u32::BITS) as u16)
    }

    #[inline(always)]
    fn filter_bit(self) -> u32 {
        filter_bit(self.0 as u32, self.port())
    }

    #[inline(always)]
    fn watch_tag(self, protocol: u8) -> u32 {
        WatchSlot::tag(self.0 as u32, self.port(), protocol)
    }

    /// The coarse block bit is tested first, because that part of the filter stays in the
    /// processor's cache.
    #[inline(always)]
    pub fn may_be_frontend(self) -> bool {
        frontend_filter_has(block_bit(self.0 as u32, self.port()))
            && frontend_filter_has(self.filter_bit())
    }

    /// Whether this address may be the frontend or the backend of a cached flow.
    #[inline(always)]
    pub fn may_be_cached(self) -> bool {
        let bit = cache_filter_bit(self.filter_bit());
        kernel::caches_flows()
            && CACHE_FILTER
                .lookup(&(bit / 64))
                .is_some_and(|word| word.get() >> (bit % 64) & 1 != 0)
    }
}

#[repr(C)]
struct WithPorts<Ip> {
    ip: Ip,
    ports: [u16; 2],
}

/// Returns false for a plain TCP or UDP packet that certainly needs no more work, and true for
/// anything that must be parsed in full. On the way, it shows segments and datagrams to passive
/// health.
#[inline(always)]
pub fn may_be_ours(skb: Skb, hook: Hook, offset: usize) -> bool {
    // A frame with a VLAN tag is skipped, because it is seen again without the tag on its VLAN
    // device.
    if skb.vlan_present() != 0 {
        return false;
    }
    let family = skb.protocol();
    if family != IPV4 {
        return family == IPV6 && ipv6_may_be_ours(skb, hook, offset);
    }
    match skb.peek::<WithPorts<Ipv4>>(offset) {
        Some(WithPorts { ip, ports })
            if ip.version_and_length == NO_OPTIONS && ip.fragment & FRAGMENT_BITS == 0 =>
        {
            let keys = [FilterKey::new(ip.ips[0], ports[0]), FilterKey::new(ip.ips[1], ports[1])];
            transport_may_be_ours(skb, hook, ip.protocol, keys, keys, offset + size_of::<Ipv4>())
        }
        _ => true,
    }
}

#[inline(never)]
fn ipv6_may_be_ours(skb: Skb, hook: Hook, offset: usize) -> bool {
    let Some(WithPorts { ip, ports }) = skb.peek::<WithPorts<Ipv6>>(offset) else { return true };
    let keys = [FilterKey::new(ip.ips[0][3], ports[0]), FilterKey::new(ip.ips[1][3], ports[1])];
    let folded = |end: usize| FilterKey::new(WatchSlot::fold(ip.ips[end]), ports[end]);
    transport_may_be_ours(
        skb,
        hook,
        ip.protocol,
        keys,
        [folded(0), folded(1)],
        offset + size_of::<Ipv6>(),
    )
}

/// `folded` holds the same ends as `keys`, as [`WatchSlot::fold`] gives them.
#[inline(always)]
fn transport_may_be_ours(
    skb: Skb,
    hook: Hook,
    protocol: u8,
    keys: [FilterKey; 2],
    folded: [FilterKey; 2],
    at: usize,
) -> bool {
    let [source, destination] = keys;
    // Passive health is fed here even for sockets that the hooks have translated, because no hook
    // sees TCP segments or what a UDP socket sends after `connect`.
    match protocol {
        TCP => match skb.peek::<u8>(at + offset_of!(Tcp, flags)) {
            Some(flags) => watch_segment(skb, folded, flags & (SYN | RST | PSH | ACK), at),
            None => return true,
        },
        UDP => watch_datagram(skb, folded[0], folded[1]),
        _ => return true,
    }
    match hook {
        Hook::Ingress => {
            destination.may_be_frontend() || source.may_be_cached() || destination.may_be_cached()
        }
        Hook::Egress => source.may_be_frontend(),
    }
}

#[inline(always)]
fn watch_segment(skb: Skb, [source, destination]: [FilterKey; 2], flags: u8, at: usize) {
    let tag = |key: FilterKey| key.watch_tag(TCP);
    if flags == ACK {
        // Most segments of a bulk transfer end here.
    } else if flags == PSH | ACK {
        health::observe_data(skb, tag(source), tag(destination), at as u32);
    } else if flags == SYN {
        watch_request(skb, destination, TCP);
    } else if flags == SYN | ACK {
        passive_health::on_reply_packet(tag(source));
    } else if flags == RST | ACK {
        health::observe_reset(skb, tag(source), at as u32);
    }
}

#[inline(always)]
fn watch_datagram(skb: Skb, source: FilterKey, destination: FilterKey) {
    core::hint::cold_path();
    passive_health::on_reply_packet(source.watch_tag(UDP));
    watch_request(skb, destination, UDP);
}

#[inline(always)]
fn watch_request(skb: Skb, destination: FilterKey, protocol: u8) {
    // The agent's own probes are not counted, or a probe of a suspect backend would trigger more
    // probes.
    if skb.priority() != BYPASS_PRIORITY {
        passive_health::on_request_packet(destination.watch_tag(protocol));
    }
}
