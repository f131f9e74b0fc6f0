//! Gives a packet its flow's addresses and ports, and mends its checksums.

use core::hint::black_box;

use aya_ebpf::bindings::{BPF_F_MARK_MANGLED_0, BPF_F_PSEUDO_HDR, BPF_F_RECOMPUTE_CSUM};
use lb_common::{Address, Tuple, sctp};

use super::{
    Headers, Scratch, flow,
    parse::{LATER_FRAGMENT, SCTP, TCP, UDP, WHOLE},
};
use crate::kernel::Skb;

const IPV4_CHECKSUM: u32 = 10;

/// The addresses and ports to replace in one IP header and what follows it.
#[repr(C)]
pub struct Edit {
    old: Tuple,
    new: Tuple,
    /// Offsets in the packet, or zero for what it does not have.
    ips: u32,
    ip_checksum: u32,
    ports: u32,
    checksum: u32,
    /// How a change of the addresses enters `checksum`: zero if it does not.
    ip_flags: u32,
    port_flags: u32,
}

/// Marks a change that enters a checksum directly, not through the pseudo-header.
const NOT_PSEUDO: u32 = 1 << 31;

#[inline(never)]
pub fn rewrite(skb: Skb, scratch: &mut Scratch) -> bool {
    describe(scratch, false);
    if !apply(skb, &scratch.edit) {
        return false;
    }
    if scratch.packet.is_error() {
        describe(scratch, true);
        return apply(skb, &scratch.edit);
    }
    let outer = &scratch.packet.outer;
    outer.tuple.source.protocol != SCTP || outer.fragment != WHOLE || mend_sctp(skb, scratch)
}

#[inline(never)]
fn describe(scratch: &mut Scratch, is_quoted: bool) {
    let Scratch { packet, flow, edit, role, .. } = scratch;
    let headers: &Headers = if is_quoted { &packet.quoted } else { &packet.outer };
    let (source, destination) = flow::new_ends(flow, *role);
    // The quoted packet went the other way.
    edit.new.source = *if is_quoted { destination } else { source };
    edit.new.destination = *if is_quoted { source } else { destination };
    edit.old = headers.tuple;
    let is_ipv4 = headers.is_ipv4;
    edit.ips = headers.network + if is_ipv4 { 12 } else { 8 };
    edit.ip_checksum = if is_ipv4 { headers.network + IPV4_CHECKSUM } else { 0 };
    edit.ports = headers.transport;
    (edit.ip_flags, edit.port_flags) = (BPF_F_PSEUDO_HDR, 4);

    if packet.is_error() {
        edit.checksum = packet.outer.transport + 2;
        if is_ipv4 {
            // ICMP has no pseudo-header, and a quoted IPv4 header's own checksum evens it out.
            edit.ip_flags = 0;
        } else if is_quoted {
            edit.ip_flags = NOT_PSEUDO;
        }
        if !is_quoted {
            edit.ports = 0;
            // A router's error keeps its sender where the flow's own source stays.
            if packet.key.source.ip_words() == source.ip_words() {
                edit.new.source = edit.old.source;
            }
        }
    } else if headers.fragment == LATER_FRAGMENT {
        (edit.ports, edit.checksum) = (0, 0);
    } else if edit.old.source.protocol == TCP {
        edit.checksum = headers.transport + 16;
    } else if edit.old.source.protocol == UDP {
        edit.checksum = headers.transport + 6;
        edit.ip_flags |= BPF_F_MARK_MANGLED_0;
        edit.port_flags |= BPF_F_MARK_MANGLED_0;
    } else {
        edit.checksum = 0;
    }
}

/// Keeps a device's sum over the whole packet right too: each store either cancels out against a
/// checksum field or is added to that sum.
#[inline(never)]
fn apply(skb: Skb, edit: &Edit) -> bool {
    let Edit { old, new, .. } = edit;
    let change = checksum_change(old, new);
    let mut worked = true;
    if edit.checksum != 0 && edit.ip_flags != 0 {
        worked &=
            skb.mend_transport_checksum(edit.checksum, 0, change, edit.ip_flags & !NOT_PSEUDO);
    }
    worked &= if edit.ip_checksum != 0 {
        let ips = [new.source.ip_words()[3], new.destination.ip_words()[3]];
        skb.mend_ip_checksum(edit.ip_checksum, 0, change, 0) & skb.store(edit.ips, &ips, 0)
    } else {
        let flags = if edit.ip_flags == NOT_PSEUDO { 0 } else { BPF_F_RECOMPUTE_CSUM };
        skb.store(edit.ips, &new.source.ip, flags)
            & skb.store(edit.ips + 16, &new.destination.ip, flags)
    };
    let [old, new] = [old, new].map(|Tuple { source, destination }| {
        (u32::from(source.port) << 16 | u32::from(destination.port)).to_be()
    });
    if edit.ports != 0 && old != new {
        worked &= match edit.checksum {
            0 => skb.store(edit.ports, &new, BPF_F_RECOMPUTE_CSUM),
            checksum => {
                skb.mend_transport_checksum(checksum, old, new, edit.port_flags)
                    & skb.store(edit.ports, &new, 0)
            }
        };
    }
    worked
}

/// What replacing the addresses adds to a checksum.
#[inline(always)]
fn checksum_change(old: &Tuple, new: &Tuple) -> u32 {
    let mut sum = 0;
    for (old, new) in [(&old.source, &new.source), (&old.destination, &new.destination)] {
        for (old, new) in old.ip_words().into_iter().zip(new.ip_words()) {
            sum += u64::from(!old) + u64::from(new);
        }
    }
    let fold = |sum: u64| (sum & 0xffff_ffff) + (sum >> 32);
    fold(fold(sum)) as u32
}

#[inline(never)]
fn mend_sctp(skb: Skb, scratch: &Scratch) -> bool {
    let outer = &scratch.packet.outer;
    let (source, destination) = flow::new_ends(&scratch.flow, scratch.role);
    let changed = |old: &Address, new: &Address| u32::from((old.port ^ new.port).swap_bytes());
    let change =
        changed(&outer.tuple.source, source) | changed(&outer.tuple.destination, destination) << 16;
    let mut crc = [0_u8; 4];
    // Zero is what a sender leaves for its device to fill in.
    if !skb.load(outer.transport + 8, &mut crc) || u32::from_le_bytes(crc) == 0 {
        return true;
    }
    let length = (outer.network + outer.length - outer.transport) as u16;
    let crc = u32::from_le_bytes(crc) ^ sctp::crc_change(change, length, black_box);
    skb.store(outer.transport + 8, &crc.to_le(), BPF_F_RECOMPUTE_CSUM)
}

/// For a packet that is sent on without the stack, which would do this.
#[inline(always)]
pub fn spend_hop(skb: Skb, headers: &Headers) -> bool {
    let (old, new) = (headers.hops_left, headers.hops_left - 1);
    if !headers.is_ipv4 {
        return skb.store(headers.network + 7, &new, 0);
    }
    let word = |hops: u8| u16::from_ne_bytes([hops, 0]).into();
    skb.mend_ip_checksum(headers.network + IPV4_CHECKSUM, word(old), word(new), 2)
        & skb.store(headers.network + 8, &new, 0)
}
