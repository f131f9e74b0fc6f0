//! Builds a rule out of the kernel's expressions. It uses only forms that `nft` can list and load
//! again, so that saving and restoring the ruleset keeps working.

use std::net::IpAddr;

use libc::{NFT_CMP_EQ, NFT_CMP_NEQ, NFT_REG_VERDICT, NFT_REG32_00};

use super::{
    fields::{Family, Field},
    sets::Set,
};
use crate::network::netlink::Writer;

const LIST_ELEMENT: u16 = 1;
const FIRST_REGISTER: u32 = NFT_REG32_00 as u32;
pub const COUNTER_OBJECT: u32 = 1;

/// A rule under construction, to which each method adds a match or an action. A match that fails
/// ends the rule for that packet.
#[derive(Clone)]
pub struct Rule {
    pub expressions: Writer,
    family: Family,
}

impl Rule {
    /// Starts a rule for packets of either family. Such a rule must not read IP addresses.
    pub fn any() -> Self {
        Self { expressions: Writer::default(), family: Family::V4 }
    }

    pub fn of(family: Family) -> Self {
        Self { family, ..Self::any() }.is(Field::Family, &[family.number()])
    }

    /// Starts a rule for a table that sees only one family.
    pub fn in_table_of(family: Family) -> Self {
        Self { family, ..Self::any() }
    }

    pub fn is(self, field: Field, value: &[u8]) -> Self {
        self.load(&[field]).compare(NFT_CMP_EQ, value)
    }

    pub fn masked_is(self, field: Field, mask: &[u8], value: &[u8]) -> Self {
        self.load(&[field]).bitwise(mask, &vec![0; mask.len()]).compare(NFT_CMP_EQ, value)
    }

    pub fn masked_is_not(self, field: Field, mask: &[u8], value: &[u8]) -> Self {
        self.load(&[field]).bitwise(mask, &vec![0; mask.len()]).compare(NFT_CMP_NEQ, value)
    }

    pub fn has(self, field: Field, bits: u32) -> Self {
        self.masked_is_not(field, &bits.to_ne_bytes(), &[0; 4])
    }

    pub fn lacks(self, field: Field, bits: u32) -> Self {
        self.masked_is(field, &bits.to_ne_bytes(), &[0; 4])
    }

    pub fn found_in(self, set: Set) -> Self {
        self.has_key_in(set.key(), set)
    }

    /// Works like [`Self::found_in`], but builds the key from other fields than the set's usual
    /// ones.
    pub fn has_key_in(self, key: &[Field], set: Set) -> Self {
        self.load(key).look_up(set, |_| {})
    }

    pub fn missing_from(self, set: Set) -> Self {
        self.load(set.key())
            .look_up(set, |lookup| _ = lookup.number(5, libc::NFT_LOOKUP_F_INV as u32))
    }

    pub fn set(self, field: Field, value: u32) -> Self {
        self.immediate(FIRST_REGISTER, &value.to_ne_bytes()).store(field)
    }

    /// Replaces the field's bits in `mask` with `bits`.
    pub fn set_bits(self, field: Field, mask: u32, bits: u32) -> Self {
        self.load(&[field]).bitwise(&(!mask).to_ne_bytes(), &bits.to_ne_bytes()).store(field)
    }

    /// Sets the field to the value that the map has for the packet, or ends the rule if the map has
    /// none.
    pub fn set_from(self, field: Field, map: Set) -> Self {
        self.load(map.key()).map(map).store(field)
    }

    /// Counts the packet in its element of the set, and adds that element if necessary.
    pub fn count_in(self, set: Set) -> Self {
        let name = set.name(self.family);
        self.load(set.key()).add("dynset", |dynset| {
            dynset
                .text(1, &name)
                .number(3, libc::NFT_DYNSET_OP_ADD as u32)
                .number(4, FIRST_REGISTER);
            dynset.nest(7, |expression| _ = expression.text(1, "counter").nest(2, |_| {}));
        })
    }

    pub fn count(self, counter: &str) -> Self {
        self.add("objref", |reference| _ = reference.number(1, COUNTER_OBJECT).text(2, counter))
    }

    /// Applies DNAT. The key is the packet's priority masked with `mask`, and the map gives the
    /// address and port.
    pub fn dnat(self, mask: u32, map: Set) -> Self {
        let found = self.load(&[Field::Priority]).bitwise(&mask.to_ne_bytes(), &[0; 4]).map(map);
        found.dnat_to_registers()
    }

    /// Applies DNAT to the address that the map has for the packet.
    pub fn dnat_to_address_in(self, map: Set) -> Self {
        self.load(map.key()).map(map).nat(libc::NFT_NAT_DNAT, |_| {})
    }

    /// Applies DNAT to port 0 of loopback, where nothing can listen, so that the kernel refuses the
    /// packet.
    pub fn dnat_to_a_closed_port(self) -> Self {
        let (loopback, port) = (self.family.loopback(), self.register_after_an_address());
        self.address(loopback).immediate(port, &[0; 2]).dnat_to_registers()
    }

    /// Sends a copy of the packet to a neighbour on the device that the packet came in on. The copy
    /// has the same addresses, and a hop limit that is one lower.
    pub fn duplicate_to(self, neighbour: IpAddr) -> Self {
        let device = self.register_after_an_address();
        let loaded = self.address(neighbour).meta(Field::InputDevice, 1, device);
        loaded.add("dup", |dup| _ = dup.number(1, FIRST_REGISTER).number(2, device))
    }

    pub fn lower_hop_limit_to(self, limit: u8) -> Self {
        const IPV4_CHECKSUM_OFFSET: u32 = 10;
        let (offset, is_ipv4) = (self.hop_limit_offset(), self.family == Family::V4);
        let is_higher = self.load(&[Field::HopLimit]).compare(libc::NFT_CMP_GT, &[limit]);
        is_higher.immediate(FIRST_REGISTER, &[limit]).add("payload", |payload| {
            payload.number(5, FIRST_REGISTER).number(2, libc::NFT_PAYLOAD_NETWORK_HEADER as u32);
            payload.number(3, offset).number(4, 1);
            if is_ipv4 {
                payload
                    .number(6, libc::NFT_PAYLOAD_CSUM_INET as u32)
                    .number(7, IPV4_CHECKSUM_OFFSET);
            }
        })
    }

    fn hop_limit_offset(&self) -> u32 {
        if self.family == Family::V4 { 8 } else { 7 }
    }

    fn address(self, ip: IpAddr) -> Self {
        match ip {
            IpAddr::V4(ip) => self.immediate(FIRST_REGISTER, &ip.octets()),
            IpAddr::V6(ip) => self.immediate(FIRST_REGISTER, &ip.octets()),
        }
    }

    fn register_after_an_address(&self) -> u32 {
        FIRST_REGISTER + self.family.address_length() / 4
    }

    fn dnat_to_registers(self) -> Self {
        let port = self.register_after_an_address();
        self.nat(libc::NFT_NAT_DNAT, |nat| _ = nat.number(5, port))
    }

    pub fn snat(self, address: Field) -> Self {
        self.load(&[address]).nat(libc::NFT_NAT_SNAT, |_| {})
    }

    /// Masquerades with a random source port. If two CPUs each tried to keep the client's port,
    /// both could take the same one.
    pub fn masquerade(self, lowest_port: Option<u16>) -> Self {
        const PORTS_GIVEN: u32 = 1 << 1;
        const FULLY_RANDOM: u32 = 1 << 4;
        let Some(lowest_port) = lowest_port else {
            return self.add("masq", |masquerade| _ = masquerade.number(1, FULLY_RANDOM));
        };
        let [min, max] = [FIRST_REGISTER, FIRST_REGISTER + 1];
        let with_ports =
            self.immediate(min, &lowest_port.to_be_bytes()).immediate(max, &u16::MAX.to_be_bytes());
        with_ports.add("masq", |masquerade| {
            masquerade.number(1, FULLY_RANDOM | PORTS_GIVEN).number(2, min).number(3, max);
        })
    }

    pub fn leave_untracked(self) -> Self {
        self.add("notrack", |_| {})
    }

    pub fn reset(self) -> Self {
        self.add("reject", |reject| _ = reject.number(1, libc::NFT_REJECT_TCP_RST as u32))
    }

    pub fn port_unreachable(self) -> Self {
        self.add("reject", |reject| {
            reject.number(1, libc::NFT_REJECT_ICMPX_UNREACH as u32);
            reject.bytes(2, &[libc::NFT_REJECT_ICMPX_PORT_UNREACH as u8]);
        })
    }

    /// Accepts the packet in this chain. Other tables' chains still see it.
    pub fn accept(self) -> Self {
        self.verdict(libc::NF_ACCEPT, None)
    }

    pub fn drop(self) -> Self {
        self.verdict(libc::NF_DROP, None)
    }

    pub fn return_to_caller(self) -> Self {
        self.verdict(libc::NFT_RETURN, None)
    }

    pub fn jump(self, chain: &str) -> Self {
        self.verdict(libc::NFT_JUMP, Some(chain))
    }

    pub fn goto(self, chain: &str) -> Self {
        self.verdict(libc::NFT_GOTO, Some(chain))
    }

    // The bare numbers below are the attribute numbers of each expression in
    // `linux/netfilter/nf_tables.h`.

    fn add(mut self, name: &str, fill: impl FnOnce(&mut Writer)) -> Self {
        self.expressions
            .nest(LIST_ELEMENT, |expression| _ = expression.text(1, name).nest(2, fill));
        self
    }

    /// Loads the fields into consecutive registers, which is how nftables forms a concatenated key.
    fn load(mut self, fields: &[Field]) -> Self {
        let mut register = FIRST_REGISTER;
        for &field in fields {
            let length = field.length(self.family);
            self = self.load_one(field, register, length);
            register += length.div_ceil(4);
        }
        self
    }

    fn load_one(self, field: Field, register: u32, length: u32) -> Self {
        use libc::{
            NFT_PAYLOAD_NETWORK_HEADER as NETWORK, NFT_PAYLOAD_TRANSPORT_HEADER as TRANSPORT,
        };
        const FIB_ADDRESS_TYPE: u32 = 3;
        const FIB_BY_DESTINATION: u32 = 2;
        let (source, original_destination) = match self.family {
            Family::V4 => (12, libc::NFT_CT_DST_IP),
            Family::V6 => (8, libc::NFT_CT_DST_IP6),
        };
        let payload = |rule: Self, base: i32, offset| {
            rule.add("payload", |payload| {
                payload
                    .number(1, register)
                    .number(2, base as u32)
                    .number(3, offset)
                    .number(4, length);
            })
        };
        let connection = |rule: Self, key: i32, is_original: bool| {
            rule.add("ct", |ct| {
                ct.number(1, register).number(2, key as u32);
                if is_original {
                    ct.bytes(3, &[0]);
                }
            })
        };
        match field {
            Field::Source => payload(self, NETWORK, source),
            Field::Destination => payload(self, NETWORK, source + length),
            Field::HopLimit => {
                let offset = self.hop_limit_offset();
                payload(self, NETWORK, offset)
            }
            Field::SourcePort => payload(self, TRANSPORT, 0),
            Field::DestinationPort => payload(self, TRANSPORT, 2),
            Field::TcpFlags => payload(self, TRANSPORT, 13),
            Field::ConnectionState => connection(self, libc::NFT_CT_STATE, false),
            Field::ConnectionStatus => connection(self, libc::NFT_CT_STATUS, false),
            Field::ConnectionProtocol => connection(self, libc::NFT_CT_PROTOCOL, false),
            Field::OriginalDestination => connection(self, original_destination, true),
            Field::OriginalPort => connection(self, libc::NFT_CT_PROTO_DST, true),
            Field::DestinationType => self.add("fib", |fib| {
                fib.number(1, register).number(2, FIB_ADDRESS_TYPE).number(3, FIB_BY_DESTINATION);
            }),
            Field::SocketIsTransparent => {
                self.add("socket", |socket| _ = socket.number(1, 0).number(2, register))
            }
            _ => self.meta(field, 1, register),
        }
    }

    fn immediate(self, register: u32, value: &[u8]) -> Self {
        self.add("immediate", |immediate| {
            immediate.number(1, register).nest(2, |data| _ = data.bytes(1, value));
        })
    }

    fn store(self, field: Field) -> Self {
        self.meta(field, 3, FIRST_REGISTER)
    }

    fn meta(self, field: Field, direction: u16, register: u32) -> Self {
        let key = field.meta_key().unwrap_or_default() as u32;
        self.add("meta", |meta| _ = meta.number(2, key).number(direction, register))
    }

    fn compare(self, operator: i32, value: &[u8]) -> Self {
        self.add("cmp", |cmp| {
            cmp.number(1, FIRST_REGISTER).number(2, operator as u32);
            cmp.nest(3, |data| _ = data.bytes(1, value));
        })
    }

    fn bitwise(self, and: &[u8], xor: &[u8]) -> Self {
        self.add("bitwise", |bitwise| {
            bitwise.number(1, FIRST_REGISTER).number(2, FIRST_REGISTER).number(3, and.len() as u32);
            bitwise.nest(4, |data| _ = data.bytes(1, and)).nest(5, |data| _ = data.bytes(1, xor));
        })
    }

    fn look_up(self, set: Set, more: impl FnOnce(&mut Writer)) -> Self {
        let name = set.name(self.family);
        self.add("lookup", |lookup| more(lookup.text(1, &name).number(2, FIRST_REGISTER)))
    }

    fn map(self, map: Set) -> Self {
        self.look_up(map, |lookup| _ = lookup.number(3, FIRST_REGISTER))
    }

    fn nat(self, kind: i32, more: impl FnOnce(&mut Writer)) -> Self {
        let family = self.family.number().into();
        self.add("nat", |nat| {
            more(nat.number(1, kind as u32).number(2, family).number(3, FIRST_REGISTER))
        })
    }

    fn verdict(self, code: i32, chain: Option<&str>) -> Self {
        self.add("immediate", |immediate| {
            immediate.number(1, NFT_REG_VERDICT as u32).nest(2, |data| {
                data.nest(2, |verdict| {
                    verdict.number(1, code as u32);
                    chain.into_iter().for_each(|chain| _ = verdict.text(2, chain));
                });
            });
        })
    }
}
