//! Builds one nftables transaction. The kernel applies all of it at one instant, or none of it.

use std::{collections::BTreeMap, io};

use libc::{
    NFT_MSG_DELSETELEM, NFT_MSG_NEWCHAIN, NFT_MSG_NEWOBJ, NFT_MSG_NEWRULE, NFT_MSG_NEWSET,
    NFT_MSG_NEWSETELEM, NFT_MSG_NEWTABLE,
};
use netlink_packet_core::{NLM_F_APPEND, NLM_F_CREATE};

use super::{
    fields::{Family, Field},
    rule::COUNTER_OBJECT,
    ruleset::{Chain, Hook},
    sets::{Encoded, Extra, Set, Words},
};
use crate::network::{
    NftablesListener,
    netlink::{Socket, Writer},
};

/// In every kind of message, attribute 1 names the table. Attribute 2 names the set or the object.
pub const TABLE: u16 = 1;
pub const NAME: u16 = 2;
pub const CHAIN_NAME: u16 = 3;
pub const OBJECT_TYPE: u16 = 3;
pub const OBJECT_DATA: u16 = 4;
pub const ELEMENTS: u16 = 3;
pub const LIST_ELEMENT: u16 = 1;
pub const ELEMENT_KEY: u16 = 1;
pub const ELEMENT_VALUE: u16 = 2;
pub const DATA_BYTES: u16 = 1;
const ELEMENT_FLAGS: u16 = 3;
const ELEMENT_LAST_KEY: u16 = 10;

/// Elements are split over messages at this size, which is well within the 64 KiB that one netlink
/// attribute can hold.
const MAX_ELEMENT_BYTES: usize = 48 << 10;
/// The agent stops listening for notifications during a transaction with more elements than this.
/// Listening to one of this size costs about 1 MiB of the kernel's memory.
const MAX_HEARD_ELEMENTS: usize = 256;
/// The size of each set of traced decisions. Any further decisions between two reads are only
/// counted as lost.
const MAX_DECISIONS: u32 = 1024;

pub const INET: u8 = libc::NFPROTO_INET as u8;

/// Adds one message about a table of the `inet` family.
pub fn message(
    to: &mut Writer,
    table: &str,
    command: i32,
    flags: u16,
    fill: impl FnOnce(&mut Writer),
) {
    message_of_family(to, (table, INET), command, flags, fill);
}

pub fn message_of_family(
    to: &mut Writer,
    (table, family): (&str, u8),
    command: i32,
    flags: u16,
    fill: impl FnOnce(&mut Writer),
) {
    let kind = (libc::NFNL_SUBSYS_NFTABLES << 8 | command) as u16;
    to.message(kind, flags, family, |message| fill(message.text(TABLE, table)));
}

pub fn write_key(element: &mut Writer, kind: u16, key: &Words) {
    element.nest(kind, |data| _ = data.bytes(DATA_BYTES, &key.0));
}

pub struct Batch {
    /// The table's name and netfilter's number for its family.
    table: (&'static str, u8),
    messages: Writer,
    elements: usize,
}

impl Batch {
    pub fn new(table: &'static str) -> Self {
        Self::of_family(table, INET)
    }

    pub fn of_family(table: &'static str, family: u8) -> Self {
        let mut messages = Writer::default();
        messages.message(libc::NFNL_MSG_BATCH_BEGIN as u16, 0, 0, |_| {});
        Self { table: (table, family), messages, elements: 0 }
    }

    pub fn commit(mut self, socket: &Socket) -> io::Result<()> {
        self.messages.message(libc::NFNL_MSG_BATCH_END as u16, 0, 0, |_| {});
        match self.elements {
            ..=MAX_HEARD_ELEMENTS => socket.execute(&self.messages),
            _ => NftablesListener::pause_all_for(socket, &self.messages),
        }
    }

    /// Has the kernel check the transaction without applying it. The kernel rolls back a batch that
    /// lacks its end message.
    pub fn dry_run(self, socket: &Socket) -> io::Result<()> {
        socket.execute(&self.messages)
    }

    pub fn delete(&mut self, command: i32, fill: impl FnOnce(&mut Writer)) {
        message_of_family(&mut self.messages, self.table, command, 0, fill);
    }

    /// Adds a message that creates something, and that succeeds if the thing exists already.
    fn create(&mut self, command: i32, fill: impl FnOnce(&mut Writer)) {
        let flags =
            if command == NFT_MSG_NEWRULE { NLM_F_CREATE | NLM_F_APPEND } else { NLM_F_CREATE };
        message_of_family(&mut self.messages, self.table, command, flags, fill);
    }

    /// Creates the table with no flags. That also reactivates the table if someone has made it
    /// dormant.
    pub fn add_table(&mut self) {
        self.create(NFT_MSG_NEWTABLE, |table| _ = table.number(2, 0));
    }

    pub fn add_counter(&mut self, name: &str) {
        self.create(NFT_MSG_NEWOBJ, |object| {
            object.text(NAME, name).number(OBJECT_TYPE, COUNTER_OBJECT).nest(OBJECT_DATA, |_| {});
        });
    }

    // The bare numbers below are the attribute numbers of each message in
    // `linux/netfilter/nf_tables.h`.

    /// Adds all chains before any rule, because a rule can jump to any chain.
    pub fn add_chains(&mut self, chains: &[Chain]) {
        for Chain { name, hook, .. } in chains {
            self.create(NFT_MSG_NEWCHAIN, |chain| {
                chain.text(CHAIN_NAME, name);
                if let Some(Hook { kind, number, priority }) = *hook {
                    chain.nest(4, |hook| {
                        _ = hook.number(1, number as u32).number(2, priority as u32)
                    });
                    chain.number(5, libc::NF_ACCEPT as u32).text(7, kind);
                }
            });
        }
        for Chain { name, rules, .. } in chains {
            for rule in rules {
                self.create(NFT_MSG_NEWRULE, |message| {
                    message.text(2, name).nest(4, |list| list.0.extend(&rule.expressions.0));
                });
            }
        }
    }

    pub fn add_set(&mut self, set: Set, family: Family) {
        const CONCATENATED_INTERVALS: i32 = 0x80;
        let (key, value) = (set.key(), set.value());
        let has_fields = set.has_intervals() && key.len() > 1;
        let flag = |is_set, flag: i32| if is_set { flag as u32 } else { 0 };
        let flags = flag(set.has_intervals(), libc::NFT_SET_INTERVAL)
            | flag(has_fields, CONCATENATED_INTERVALS)
            | flag(set.is_map(), libc::NFT_SET_MAP)
            | flag(set.is_filled_by_the_kernel(), libc::NFT_SET_EVAL);
        let id = self.messages.0.len() as u32;
        self.create(NFT_MSG_NEWSET, |message| {
            message.text(NAME, &set.name(family)).number(3, flags).number(10, id);
            for (fields, attribute) in
                [(key, 4), (value, 6)].into_iter().filter(|(f, _)| !f.is_empty())
            {
                let kind =
                    fields.iter().fold(0, |kind, &field| kind << 6 | nft_type(field, family));
                let length = fields.iter().map(|field| field.length(family).next_multiple_of(4));
                message.number(attribute, kind).number(attribute + 1, length.sum());
            }
            message.bytes(13, &byte_orders(key, value));
            if set.holds_decisions() {
                message.nest(9, |description| _ = description.number(1, MAX_DECISIONS));
            } else if has_fields {
                let lengths = |list: &mut Writer| {
                    key.iter().for_each(|f| {
                        _ = list.nest(LIST_ELEMENT, |l| _ = l.number(1, f.length(family)))
                    });
                };
                message.nest(9, |description| _ = description.nest(2, lengths));
            }
        });
    }

    pub fn add_elements(&mut self, elements: impl Iterator<Item = Encoded>) {
        self.change_elements(NFT_MSG_NEWSETELEM, elements);
    }

    pub fn delete_elements(&mut self, elements: impl Iterator<Item = Encoded>) {
        self.change_elements(NFT_MSG_DELSETELEM, elements);
    }

    fn change_elements(&mut self, command: i32, elements: impl Iterator<Item = Encoded>) {
        let mut send = |(set, family): (Set, Family), list: Writer| {
            let flags = if command == NFT_MSG_NEWSETELEM { NLM_F_CREATE } else { 0 };
            message_of_family(&mut self.messages, self.table, command, flags, |message| {
                message.text(NAME, &set.name(family)).nest(ELEMENTS, |all| all.0.extend(list.0));
            });
        };
        let mut lists = BTreeMap::<_, Writer>::new();
        for Encoded { set, family, key, extra } in elements {
            self.elements += 1;
            let list = lists.entry((set, family)).or_default();
            if list.0.len() > MAX_ELEMENT_BYTES {
                send((set, family), std::mem::take(list));
            }
            list.nest(LIST_ELEMENT, |element| {
                write_key(element, ELEMENT_KEY, &key);
                match &extra {
                    Extra::Value(value) if command == NFT_MSG_NEWSETELEM => {
                        write_key(element, ELEMENT_VALUE, value)
                    }
                    Extra::LastKey(last) => write_key(element, ELEMENT_LAST_KEY, last),
                    _ => {}
                }
            });
            if let Extra::EndsBefore(end) = &extra {
                list.nest(LIST_ELEMENT, |element| {
                    write_key(element, ELEMENT_KEY, end);
                    element.number(ELEMENT_FLAGS, libc::NFT_SET_ELEM_INTERVAL_END as u32);
                });
            }
        }
        lists.into_iter().for_each(|(set, list)| send(set, list));
    }
}

/// Returns the data type by which the `nft` tool knows how to print a field. The kernel only stores
/// the number.
fn nft_type(field: Field, family: Family) -> u32 {
    match field {
        Field::Source | Field::Destination if family == Family::V4 => 7,
        Field::Source | Field::Destination => 8,
        Field::Protocol | Field::ConnectionProtocol => 12,
        Field::SourcePort | Field::DestinationPort => 13,
        Field::InputDevice | Field::OutputDevice => 20,
        _ => 23,
    }
}

/// Returns the set's user data, which tells the `nft` tool that a single-field key or value is in
/// host byte order.
fn byte_orders(key: &[Field], value: &[Field]) -> Vec<u8> {
    const HOST_ORDER: u32 = 1;
    let in_host_order = (0..)
        .zip([key, value])
        .filter(|(_, f)| matches!(f, [Field::Priority | Field::InputDevice]));
    in_host_order
        .flat_map(|(kind, _)| [kind, 4].into_iter().chain(HOST_ORDER.to_ne_bytes()))
        .collect()
}
