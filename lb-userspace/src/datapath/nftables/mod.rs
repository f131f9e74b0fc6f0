//! The nftables table `inet nearside`, which acts on the tags that TC gives packets.
//!
//! It is written over netlink, since the image has no `nft`.

mod batch;
mod fields;
mod read;
mod rule;
mod ruleset;
mod sets;
mod untracked;
mod watch;

use std::{io, iter::empty};

use batch::{Batch, CHAIN_NAME, NAME};
pub use fields::Family;
use lb_common::Address;
use libc::{NFT_MSG_GETCHAIN, NFT_MSG_GETOBJ, NFT_MSG_GETRULE, NFT_MSG_GETSET};
use read::MapElement;
pub use read::TraceEvent;
use ruleset::{LOST_DECISIONS, Variant};
pub use sets::Element;
use sets::{Encoded, Extra, Set, Words};
pub use untracked::Untracked;
pub use watch::{Notice, Watch};

use crate::network::{
    has_kube_proxy_rules,
    netlink::{Socket, Writer},
};

const TABLE: &str = "nearside";
pub const KERNEL_OPTIONS: &str = "CONFIG_NF_TABLES, CONFIG_NF_TABLES_INET, CONFIG_NF_NAT, \
    CONFIG_NFT_NAT, CONFIG_NFT_MASQ, CONFIG_NFT_CT, CONFIG_NFT_REJECT, CONFIG_NFT_FIB_INET, and \
    before Linux 6.2 CONFIG_NFT_COUNTER and CONFIG_NFT_OBJREF";

/// What the reconciler needs of the table. Each call is one transaction.
pub trait Elements: Send {
    fn update(&mut self, removed: &[Element], added: &[Element]) -> io::Result<()>;
    /// Writes the rules and all elements anew, whatever the kernel has.
    fn rewrite(&mut self, elements: &mut dyn Iterator<Item = Element>) -> io::Result<()>;
    /// The connections that the packet path has opened to a frontend since the last call.
    fn take_connections(&mut self, frontend: &Address) -> io::Result<u64>;
}

pub struct Table {
    socket: Socket,
    variant: Variant,
    is_written: bool,
}

impl Table {
    /// Changes nothing.
    pub fn open() -> io::Result<Self> {
        Ok(Self { socket: Socket::netfilter(0)?, variant: Variant::default(), is_written: false })
    }

    /// Has the rules note each decision for [`Self::take_decisions`], or stop that.
    pub fn set_tracing(&mut self, is_on: bool) -> io::Result<()> {
        self.variant.is_tracing = is_on;
        if self.is_written { self.replacement(None)?.commit(&self.socket) } else { Ok(()) }
    }

    /// Conntrack goes on translating the open connections, for as long as any NAT rule keeps it on.
    pub fn remove() -> io::Result<()> {
        Untracked::remove().and_then(|()| remove_table(TABLE))
    }

    pub fn exists(&self) -> bool {
        has_table(&self.socket, TABLE)
    }

    /// A quick check, for when notices of changes have been lost.
    pub fn has_all_rules(&self) -> bool {
        let wanted: usize =
            ruleset::chains(self.variant).into_iter().map(|chain| chain.rules.len()).sum();
        self.names(NFT_MSG_GETRULE, NAME).is_ok_and(|rules| rules.len() == wanted)
    }

    /// The counters, the chains' hooks and the kernel's own sets stay, so nothing is missed meanwhile.
    /// So do the maps: the kernel empties a deleted map while packets still follow the old rules.
    /// With no `elements`, all sets stay.
    fn replacement(
        &self,
        elements: Option<&mut dyn Iterator<Item = Element>>,
    ) -> io::Result<Batch> {
        let objects = self.names(NFT_MSG_GETOBJ, NAME)?;
        let lacks = |name: &str| objects.iter().all(|object| object != name);
        let chains = ruleset::chains(self.variant);
        let mut batch = Batch::new(TABLE);
        batch.add_table();
        batch.delete(libc::NFT_MSG_DELRULE, |_| {});
        for name in self.names(NFT_MSG_GETCHAIN, CHAIN_NAME)? {
            if chains.iter().all(|chain| chain.name != name) {
                batch.delete(libc::NFT_MSG_DELCHAIN, |chain| _ = chain.text(CHAIN_NAME, &name));
            }
        }
        let wanted =
            Set::all().filter(|&(set, _)| !set.holds_decisions() || self.variant.is_tracing);
        let mut missing = Vec::from_iter(wanted);
        for name in self.names(NFT_MSG_GETSET, NAME)? {
            let stays = |&(set, family): &(Set, Family)| {
                let is_kept = set.is_filled_by_the_kernel() || set.is_map() || elements.is_none();
                is_kept && set.name(family) == name
            };
            match missing.iter().position(stays) {
                Some(position) => drop(missing.remove(position)),
                None => batch.delete(libc::NFT_MSG_DELSET, |set| _ = set.text(NAME, &name)),
            }
        }
        missing.into_iter().for_each(|(set, family)| batch.add_set(set, family));
        for name in ruleset::counters().chain([LOST_DECISIONS]).filter(|name| lacks(name)) {
            batch.add_counter(name);
        }
        if let Some(elements) = elements {
            self.replace_elements(&mut batch, elements)?;
        }
        batch.add_chains(&chains);
        Ok(batch)
    }

    /// The sets are new and empty, and the maps get only what differs.
    fn replace_elements(
        &self,
        batch: &mut Batch,
        elements: &mut dyn Iterator<Item = Element>,
    ) -> io::Result<()> {
        let mut surplus = self.map_elements()?;
        let is_missing = |element: &Element| {
            let Encoded { set, family, key, extra: Extra::Value(value) } = element.encode() else {
                return true;
            };
            !surplus.remove(&MapElement { set, family, key, value })
        };
        let missing = Vec::from_iter(elements.filter(is_missing));
        batch.delete_elements(surplus.into_iter().map(
            |MapElement { set, family, key, .. }| Encoded { set, family, key, extra: Extra::None },
        ));
        batch.add_elements(missing.iter().map(Element::encode));
        Ok(())
    }

    fn delete_keys(
        &self,
        set: Set,
        family: Family,
        keys: impl Iterator<Item = Words>,
    ) -> io::Result<()> {
        let mut batch = Batch::new(TABLE);
        batch.delete_elements(keys.map(|key| Encoded { set, family, key, extra: Extra::None }));
        batch.commit(&self.socket)
    }
}

/// A kernel without nftables has no table.
fn has_table(socket: &Socket, name: &str) -> bool {
    let mut request = Writer::default();
    batch::message(&mut request, name, libc::NFT_MSG_GETTABLE, 0, |_| {});
    socket.execute(&request).is_ok()
}

fn remove_table(name: &'static str) -> io::Result<()> {
    let Some(socket) = Socket::netfilter(0).ok().filter(|socket| has_table(socket, name)) else {
        return Ok(());
    };
    let mut batch = Batch::new(name);
    batch.delete(libc::NFT_MSG_DELTABLE, |_| {});
    batch.commit(&socket)
}

impl Elements for Table {
    fn update(&mut self, removed: &[Element], added: &[Element]) -> io::Result<()> {
        let mut batch = Batch::new(TABLE);
        batch.delete_elements(removed.iter().map(Element::encode));
        batch.add_elements(added.iter().map(Element::encode));
        batch.commit(&self.socket)
    }

    fn rewrite(&mut self, elements: &mut dyn Iterator<Item = Element>) -> io::Result<()> {
        self.variant.refuses_ahead_of_others = has_kube_proxy_rules();
        let outcome = self.replacement(Some(elements))?.commit(&self.socket);
        self.is_written = outcome.is_ok();
        // Another release, or a hand, may have left a chain or a set of another shape. The next try
        // then starts from nothing. Any other failure leaves the table serving.
        let clashes = [libc::EEXIST, libc::EBUSY, libc::EOPNOTSUPP, libc::EINVAL];
        let is_clash = |error: io::Error| clashes.map(Some).contains(&error.raw_os_error());
        if outcome.is_err()
            && self.replacement(Some(&mut empty()))?.dry_run(&self.socket).is_err_and(is_clash)
        {
            remove_table(TABLE)?;
        }
        outcome
    }

    fn take_connections(&mut self, frontend: &Address) -> io::Result<u64> {
        let Some(count) = self.connections_of(frontend)? else { return Ok(0) };
        let key = std::iter::once(Words::of(frontend));
        self.delete_keys(Set::counting(frontend), Family::of(frontend.ip_addr()), key)
            .map(|()| count)
    }
}
