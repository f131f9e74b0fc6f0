//! Gives a packet its flow's addresses and ports, and mends its checksums.

use core::hint::black_box;

use aya_ebpf::bindings::{BPF_F_MARK_MANGLED_0, BPF_F_PSEUDO_HDR, BPF_F_RECOMPUTE_CSUM};
use lb_common::{Address, sctp};

use super::{
    Headers, Scratch, flow,
    parse::{LATER_FRAGMENT, SCTP, TCP, UDP, WHOLE},
};
use crate::kernel::{Skb, checksum_change};

const IPV4_CHECKSUM: u32 = 10;

/// One address and port to replace.
#[repr(C)]
pub struct Edit {
    old: Address,
    new: Address,
    /// Offsets in the packet, or zero for what it does not have.
    ip: u32,
    ip_checksum: u32,
    port: u32,
    checksum: u32,
    /// How a change of the address enters `checksum`: zero if it does not.
    ip_flags: u32,
    port_flags: u32,
}

/// Marks a change that enters a checksum directly, not through the pseudo-header.
const DIRECT: u32 = 1 << 31;

#[inline(never)]
pub fn rewrite(skb: Skb, scratch: &mut Scratch) -> bool {
    // The source and destination of the packet, and then of the one that an error quotes.
    for step in 0..4 {
        if step == 2 && !scratch.packet.is_error() {
            break;
        }
        describe(scratch, black_box(step));
        if !apply(skb, &scratch.edit) {
            return false;
        }
    }
    let outer = &scratch.packet.outer;
    outer.tuple.source.protocol != SCTP || outer.fragment != WHOLE || mend_sctp(skb, scratch)
}

#[inline(never)]
fn describe(scratch: &mut Scratch, step: u32) {
    let Scratch { packet, flow, edit, role, .. } = scratch;
    let (is_quoted, is_destination) = (step >= 2, step % 2);
    let headers: &Headers = if is_quoted { &packet.quoted } else { &packet.outer };
    let (source, destination) = flow::new_ends(flow, *role);
    // The quoted packet went the other way.
    edit.new = *if (is_destination == 1) == is_quoted { source } else { destination };
    edit.old =
        *if is_destination == 1 { &headers.tuple.destination } else { &headers.tuple.source };
    let is_ipv4 = headers.is_ipv4;
    edit.ip =
        headers.network + if is_ipv4 { 12 + 4 * is_destination } else { 8 + 16 * is_destination };
    edit.ip_checksum = if is_ipv4 { headers.network + IPV4_CHECKSUM } else { 0 };
    edit.port = headers.transport + 2 * is_destination;
    (edit.ip_flags, edit.port_flags) = (BPF_F_PSEUDO_HDR, 2);

    if packet.is_error() {
        edit.checksum = packet.outer.transport + 2;
        if is_ipv4 {
            // ICMP has no pseudo-header, and a quoted IPv4 header's own checksum evens it out.
            edit.ip_flags = 0;
        } else if is_quoted {
            edit.ip_flags = DIRECT;
        }
        if !is_quoted {
            edit.port = 0;
            // A router's error keeps its sender where the flow's own source stays.
            if is_destination == 0 && packet.key.source.ip_words() == source.ip_words() {
                edit.new = edit.old;
            }
        }
    } else if headers.fragment == LATER_FRAGMENT {
        (edit.port, edit.checksum) = (0, 0);
    } else if edit.old.protocol == TCP {
        edit.checksum = headers.transport + 16;
    } else if edit.old.protocol == UDP {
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
    let ([a, b, c, d], [e, f, g, h]) = (old.ip_words(), new.ip_words());
    let mut worked = true;
    if (a ^ e) | (b ^ f) | (c ^ g) | (d ^ h) != 0 {
        let change = checksum_change(&old.ip, &new.ip);
        if edit.checksum != 0 && edit.ip_flags != 0 {
            worked &=
                skb.mend_transport_checksum(edit.checksum, 0, change, edit.ip_flags & !DIRECT);
        }
        worked &= if edit.ip_checksum != 0 {
            skb.mend_ip_checksum(edit.ip_checksum, 0, change, 0) & skb.store(edit.ip, &h, 0)
        } else {
            skb.store(
                edit.ip,
                &new.ip,
                if edit.ip_flags == DIRECT { 0 } else { BPF_F_RECOMPUTE_CSUM },
            )
        };
    }
    if edit.port != 0 && old.port != new.port {
        let (old, new) = (old.port.to_be(), new.port.to_be());
        worked &= match edit.checksum {
            0 => skb.store(edit.port, &new, BPF_F_RECOMPUTE_CSUM),
            checksum => {
                skb.mend_transport_checksum(checksum, old.into(), new.into(), edit.port_flags)
                    & skb.store(edit.port, &new, 0)
            }
        };
    }
    worked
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
