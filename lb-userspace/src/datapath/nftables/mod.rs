//! The nftables table `inet nearside`, which turns the tags that TC puts on packets into DNAT and
//! SNAT.
//!
//! `ruleset` lists the chains, built with `rule`, and `sets` defines the sets and their elements.
//! Both are made of `fields`. `batch` encodes a transaction, `read` reads the table back, and
//! `watch` notices when another tool changes it. `passing` has the tables that send a packet to
//! another node, and `untracked` one that exists only during an upgrade. Everything goes over
//! netlink, because the container image has no `nft`.

mod batch;
mod fields;
mod passing;
mod read;
mod rule;
mod ruleset;
mod sets;
mod untracked;
mod watch;

use std::io;

use batch::{Batch, CHAIN_NAME, NAME};
pub use fields::Family;
use lb_common::Address;
use libc::{NFT_MSG_GETCHAIN, NFT_MSG_GETOBJ, NFT_MSG_GETRULE, NFT_MSG_GETSET};
pub use passing::{KERNEL_OPTIONS as PASSING_OPTIONS, Neighbour, Passing};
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

/// The operations that the reconciler needs on the table. Each call changes the elements in one
/// transaction.
pub trait Elements: Send {
    fn update(&mut self, removed: &[Element], added: &[Element]) -> io::Result<()>;
    /// Writes all rules and elements again, whatever the kernel currently has.
    fn rewrite(&mut self, elements: &mut dyn Iterator<Item = Element>) -> io::Result<()>;
    /// Whether the packet path has opened a connection to a frontend since its count was last
    /// taken.
    fn has_connections(&self, frontend: &Address) -> io::Result<bool>;
    /// Returns and resets the number of connections that the packet path has opened to a frontend.
    fn take_connections(&mut self, frontend: &Address) -> io::Result<u64>;
}

pub struct Table {
    socket: Socket,
    variant: Variant,
    is_written: bool,
    /// `None` until this agent knows the pool's nodes. A previous agent's rules stay until then.
    passing: Option<Passing>,
}

impl Table {
    /// Opens a netlink socket, and changes nothing in the kernel.
    pub fn open() -> io::Result<Self> {
        Ok(Self {
            socket: Socket::netfilter(0)?,
            variant: Variant::default(),
            is_written: false,
            passing: None,
        })
    }

    /// Adds or removes the rules that record each decision for [`Self::take_decisions`].
    pub fn set_tracing(&mut self, is_on: bool) -> io::Result<()> {
        self.variant.is_tracing = is_on;
        self.replace_rules()
    }

    /// Keeps new masqueraded connections off the source ports below `port`. `None` lifts that
    /// limit.
    pub fn set_lowest_masquerade_port(&mut self, port: Option<u16>) -> io::Result<()> {
        self.variant.lowest_masquerade_port = port;
        self.replace_rules()
    }

    /// Sets the nodes that a tag can send a packet to. Returns false if the kernel cannot do that.
    pub fn set_passing(&mut self, passing: Passing) -> io::Result<bool> {
        if self.passing.as_ref() != Some(&passing) {
            let lacks_support =
                |n: &Neighbour| !Passing::is_supported(&self.socket, Family::of(n.ip));
            match passing.write(&self.socket) {
                Ok(()) => self.passing = Some(passing),
                Err(_) if passing.neighbours.iter().any(lacks_support) => return Ok(false),
                Err(error) => return Err(error),
            }
        }
        Ok(true)
    }

    /// Whether the kernel has [`PASSING_OPTIONS`].
    pub fn can_pass_on(&self) -> bool {
        Family::BOTH.into_iter().all(|family| Passing::is_supported(&self.socket, family))
    }

    fn replace_rules(&self) -> io::Result<()> {
        if self.is_written { self.replacement(None)?.commit(&self.socket) } else { Ok(()) }
    }

    /// Removes nearside's tables. Conntrack keeps translating the open connections for as long as
    /// any other NAT rule keeps it active.
    pub fn remove() -> io::Result<()> {
        Untracked::remove()?;
        Socket::netfilter(0).map_or(Ok(()), |socket| Passing::default().write(&socket))?;
        remove_table(TABLE)
    }

    pub fn exists(&self) -> bool {
        has_table(&self.socket, TABLE, batch::INET)
    }

    /// Compares only the number of rules. This is a quick check for when notifications of changes
    /// have been lost.
    pub fn has_all_rules(&self) -> bool {
        let wanted: usize =
            ruleset::chains(self.variant).into_iter().map(|chain| chain.rules.len()).sum();
        self.names(NFT_MSG_GETRULE, NAME).is_ok_and(|rules| rules.len() == wanted)
    }

    /// Builds a transaction that replaces the rules and the sets. The counters, the base chains and
    /// the sets that the kernel fills are kept, so no packet or count is missed. The maps are kept
    /// too, because the kernel empties a deleted map while packets are still following the old
    /// rules. If `elements` is `None`, all sets are kept.
    fn replacement(&self, elements: Option<Vec<Element>>) -> io::Result<Batch> {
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

    /// Adds the elements to a transaction. The plain sets are new and get all of theirs, while the
    /// maps have been kept and get only the differences.
    fn replace_elements(&self, batch: &mut Batch, mut elements: Vec<Element>) -> io::Result<()> {
        let mut surplus = self.map_elements()?;
        let is_missing = |element: &Element| {
            let Encoded { set, family, key, extra: Extra::Value(value) } = element.encode() else {
                return true;
            };
            !surplus.remove(&MapElement { set, family, key, value })
        };
        elements.retain(is_missing);
        batch.delete_elements(surplus.into_iter().map(
            |MapElement { set, family, key, .. }| Encoded { set, family, key, extra: Extra::None },
        ));
        batch.add_elements(elements.iter().map(Element::encode));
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

/// Any error counts as no table, which is also right for a kernel without nftables.
fn has_table(socket: &Socket, name: &str, family: u8) -> bool {
    let mut request = Writer::default();
    batch::message_of_family(&mut request, (name, family), libc::NFT_MSG_GETTABLE, 0, |_| {});
    socket.execute(&request).is_ok()
}

/// Whether the kernel has `CONFIG_NFT_SOCKET`.
fn can_find_sockets(socket: &Socket) -> bool {
    let mut batch = Batch::new("nearside_probe");
    batch.add_table();
    batch.add_chains(&[ruleset::socket_probe()]);
    batch.dry_run(socket).is_ok()
}

fn remove_table(name: &'static str) -> io::Result<()> {
    let Some(socket) =
        Socket::netfilter(0).ok().filter(|socket| has_table(socket, name, batch::INET))
    else {
        return Ok(());
    };
    let mut batch = Batch::new(name);
    batch.delete(libc::NFT_MSG_DELTABLE, |_| {});
    batch.commit(&socket)
}

fn is_a_held_address(element: &Element) -> bool {
    matches!(element, Element::HeldAddress(_))
}

impl Elements for Table {
    fn update(&mut self, removed: &[Element], added: &[Element]) -> io::Result<()> {
        if !self.variant.holds_addresses && added.iter().any(is_a_held_address) {
            self.variant.holds_addresses = true;
            self.replace_rules()?;
        }
        let mut batch = Batch::new(TABLE);
        batch.delete_elements(removed.iter().map(Element::encode));
        batch.add_elements(added.iter().map(Element::encode));
        batch.commit(&self.socket)
    }

    fn rewrite(&mut self, elements: &mut dyn Iterator<Item = Element>) -> io::Result<()> {
        let elements = Vec::from_iter(elements);
        self.variant.holds_addresses = elements.iter().any(is_a_held_address);
        self.variant.refuses_ahead_of_others = has_kube_proxy_rules();
        self.variant.finds_sockets = self.variant.finds_sockets || can_find_sockets(&self.socket);
        self.passing.iter().try_for_each(|passing| passing.write(&self.socket))?;
        let outcome = self.replacement(Some(elements))?.commit(&self.socket);
        self.is_written = outcome.is_ok();
        // Another release or an operator may have left a chain or a set of a different shape. The
        // table is then removed, so that the next attempt starts from nothing. After any other
        // failure the table keeps serving.
        let clashes = [libc::EEXIST, libc::EBUSY, libc::EOPNOTSUPP, libc::EINVAL];
        let is_clash = |error: io::Error| clashes.map(Some).contains(&error.raw_os_error());
        if outcome.is_err()
            && self.replacement(Some(Vec::new()))?.dry_run(&self.socket).is_err_and(is_clash)
        {
            remove_table(TABLE)?;
        }
        outcome
    }

    fn has_connections(&self, frontend: &Address) -> io::Result<bool> {
        Ok(self.connections_of(frontend)?.is_some())
    }

    fn take_connections(&mut self, frontend: &Address) -> io::Result<u64> {
        let Some(count) = self.connections_of(frontend)? else { return Ok(0) };
        let key = std::iter::once(Words::of(frontend));
        self.delete_keys(Set::counting(frontend), Family::of(frontend.ip_addr()), key)
            .map(|()| count)
    }
}
