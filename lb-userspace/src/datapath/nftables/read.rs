//! Reads the table's contents and counters. A table that does not exist reads as empty.

use std::{
    collections::{BTreeSet, HashMap},
    io,
};

use lb_common::{Address, Scope, Tag};
use libc::NFT_MSG_GETSETELEM;
use netlink_packet_core::NLM_F_DUMP;

use super::{
    TABLE, Table,
    batch::{
        self, DATA_BYTES, ELEMENT_KEY, ELEMENT_VALUE, ELEMENTS, LIST_ELEMENT, NAME, OBJECT_DATA,
    },
    fields::Family,
    ruleset::{self, LOST_DECISIONS, VERDICTS},
    sets::{Reader, Set, Words},
};
use crate::network::netlink::{Attribute, Writer, none_if_missing};

const COUNTER_PACKETS: u16 = 2;
/// The path of attributes from an element through its expression and that expression's data to the
/// packet count.
const ELEMENT_PACKETS: [u16; 3] = [7, 2, COUNTER_PACKETS];

/// A decision that the table has recorded for the first packets of a flow.
pub struct TraceEvent {
    pub client: Address,
    pub frontend: Address,
    pub tag: Tag,
    pub packets: u64,
}

impl TraceEvent {
    /// Returns the name of the failure's counter, or `None` if the packet got a backend.
    pub fn failure(&self) -> Option<&'static str> {
        VERDICTS
            .iter()
            .find(|&&(verdict, _)| verdict as u32 == self.tag.target())
            .map(|&(_, name)| name)
    }
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub struct MapElement {
    pub set: Set,
    pub family: Family,
    pub key: Words,
    pub value: Words,
}

struct Listed<'a> {
    key: Reader<'a>,
    value: &'a [u8],
    packets: u64,
}

impl Table {
    pub(super) fn query(
        &self,
        command: i32,
        flags: u16,
        fill: impl FnOnce(&mut Writer),
        visit: impl FnMut(Attribute),
    ) -> io::Result<()> {
        let mut request = Writer::default();
        batch::message(&mut request, TABLE, command, flags, fill);
        self.socket.query(&request, visit)
    }

    /// Visits the table's chains, rules, sets or objects, depending on the command.
    fn each(&self, command: i32, mut visit: impl FnMut(Attribute)) -> io::Result<()> {
        // Some dumps ignore the table name in the request, and list every table's contents.
        let visit_ours = |found: Attribute| {
            if found.text(batch::TABLE) == Some(TABLE) {
                visit(found);
            }
        };
        none_if_missing(self.query(command, NLM_F_DUMP, |_| {}, visit_ours)).map(drop)
    }

    pub(super) fn names(&self, command: i32, attribute: u16) -> io::Result<Vec<String>> {
        let mut names = Vec::new();
        self.each(command, |found| names.extend(found.text(attribute).map(String::from)))?;
        Ok(names)
    }

    /// Visits all of a set's elements, or only the one with `key`.
    fn each_element(
        &self,
        (set, family): (Set, Family),
        key: Option<&Words>,
        mut visit: impl FnMut(Listed) -> Option<()>,
    ) -> io::Result<()> {
        let request = |request: &mut Writer| {
            request.text(NAME, &set.name(family));
            if let Some(key) = key {
                let element = |element: &mut Writer| batch::write_key(element, ELEMENT_KEY, key);
                request.nest(ELEMENTS, |list| _ = list.nest(LIST_ELEMENT, element));
            }
        };
        let flags = if key.is_some() { 0 } else { NLM_F_DUMP };
        let outcome = self.query(NFT_MSG_GETSETELEM, flags, request, |answer| {
            for element in answer.all(ELEMENTS).flat_map(|list| list.all(LIST_ELEMENT)) {
                let [key, value] = [ELEMENT_KEY, ELEMENT_VALUE]
                    .map(|part| element.at(&[part, DATA_BYTES]).map_or(&[][..], |data| data.0));
                let packets = element.number(&ELEMENT_PACKETS).unwrap_or(0);
                visit(Listed { key: Reader(key, family), value, packets });
            }
        });
        none_if_missing(outcome).map(drop)
    }

    pub(super) fn map_elements(&self) -> io::Result<BTreeSet<MapElement>> {
        let mut all = BTreeSet::new();
        for (set, family) in Set::all().filter(|(set, _)| set.is_map()) {
            self.each_element((set, family), None, |Listed { key, value, .. }| {
                let (key, value) = (Words(key.0.into()), Words(value.into()));
                all.insert(MapElement { set, family, key, value });
                Some(())
            })?;
        }
        Ok(all)
    }

    pub(super) fn connections_of(&self, frontend: &Address) -> io::Result<Option<u64>> {
        let (set, mut count) = ((Set::counting(frontend), Family::of(frontend.ip_addr())), None);
        self.each_element(set, Some(&Words::of(frontend)), |found| {
            count.replace(found.packets).map(drop)
        })?;
        Ok(count)
    }

    /// Returns the number of connections to each frontend since its count was last reset.
    pub fn connections(&self) -> io::Result<HashMap<Address, u64>> {
        let mut counts = HashMap::new();
        for scope in [Scope::Inside, Scope::Outside] {
            for family in Family::BOTH {
                let set = Set::counting(&Address::default().with_scope(scope));
                self.each_element((set, family), None, |mut element| {
                    counts
                        .insert(element.key.address()?.with_scope(scope), element.packets)
                        .map(drop)
                })?;
            }
        }
        Ok(counts)
    }

    fn all_counters(&self) -> io::Result<HashMap<String, u64>> {
        let mut counters = HashMap::new();
        self.each(libc::NFT_MSG_GETOBJ, |object| {
            let name = object.text(NAME).map(String::from);
            counters.extend(name.zip(object.number(&[OBJECT_DATA, COUNTER_PACKETS])));
        })?;
        Ok(counters)
    }

    pub fn counters(&self) -> io::Result<impl Iterator<Item = (&'static str, u64)>> {
        let counters = self.all_counters()?;
        Ok(ruleset::counters().map(move |name| (name, counters.get(name).copied().unwrap_or(0))))
    }

    /// Returns the total number of decisions that could not be recorded because their set was full.
    pub fn lost_decisions(&self) -> io::Result<u64> {
        Ok(self.all_counters()?.get(LOST_DECISIONS).copied().unwrap_or(0))
    }

    pub fn take_decisions(&self) -> io::Result<Vec<TraceEvent>> {
        let mut decisions = Vec::new();
        let sets = Set::DECISIONS.into_iter().flat_map(|set| Family::BOTH.map(|f| (set, f)));
        for ((set, protocol), family) in sets {
            // The results are deduplicated by key, because a dump can list an element twice while
            // the kernel adds others.
            let mut found = HashMap::new();
            self.each_element((set, family), None, |Listed { mut key, packets, .. }| {
                let bytes = key.0.to_vec();
                let mut end = || Some(Address { protocol: protocol as u8, ..key.ip_and_port()? });
                let (frontend, client) = (end()?, end()?);
                found
                    .insert(bytes, TraceEvent { client, frontend, tag: key.tag()?, packets })
                    .map(drop)
            })?;
            if !found.is_empty() {
                self.delete_keys(set, family, found.keys().cloned().map(Words))?;
            }
            decisions.extend(found.into_values());
        }
        Ok(decisions)
    }
}
