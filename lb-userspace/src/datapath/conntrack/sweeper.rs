//! Deletes the conntrack entries that keep a flow from its Service.
//!
//! A UDP flow never ends while its client sends, so its entry would keep it on a backend that has
//! gone, or untranslated if it began before its frontend. Repeated SYNs keep such an entry alive too.

use std::{
    collections::{BTreeSet, HashSet},
    io,
    sync::mpsc::{self, Receiver, RecvTimeoutError, Sender},
    thread,
    time::Duration,
};

use lb_common::{Address, Frontend, MemberKey, Protocol, SetId};

use super::{Conntrack, Entry, Family, Progress};
use crate::datapath::{Connections, flow_cache::Entries};

/// A second sweep catches the entries whose first packet was in the stack during the first.
const SECOND_SWEEP_AFTER: Duration = Duration::from_secs(1);
/// Keeps a Service that flaps from costing a whole core.
const REST: Duration = Duration::from_millis(50);

/// Where stale entries may be.
#[derive(Clone, Default)]
pub struct Stale {
    /// The frontends that are new, and those of UDP that have gone or have lost a backend.
    pub frontends: HashSet<Address>,
    /// At any frontend and of any protocol, as after a time with no agent or no table.
    pub is_anywhere: bool,
}

impl Stale {
    pub fn is_empty(&self) -> bool {
        self.frontends.is_empty() && !self.is_anywhere
    }

    pub fn has_udp(&self) -> bool {
        self.is_anywhere || self.frontends.iter().any(|f| f.has_protocol(Protocol::Udp))
    }

    fn add(&mut self, more: Self) {
        self.frontends.extend(more.frontends);
        self.is_anywhere |= more.is_anywhere;
    }
}

/// A handle on the thread that does the work. Dropping it ends the thread.
pub struct Sweeper(Sender<Stale>);

struct Worker {
    conntrack: Conntrack,
    services: Connections,
    cache: Entries,
}

impl Sweeper {
    pub(in crate::datapath) fn start(services: Connections, cache: Entries) -> io::Result<Self> {
        let (sender, news) = mpsc::channel();
        let mut worker = Worker { conntrack: Conntrack::open()?, services, cache };
        thread::Builder::new().name("conntrack".into()).spawn(move || worker.run(&news))?;
        Ok(Self(sender))
    }

    pub fn sweep(&self, stale: Stale) {
        // The thread ends only after this handle.
        let _ = self.0.send(stale);
    }
}

impl Worker {
    fn run(&mut self, news: &Receiver<Stale>) {
        let mut again = Stale::default();
        loop {
            let patience = if again.is_empty() { Duration::MAX } else { SECOND_SWEEP_AFTER };
            let mut fresh = match news.recv_timeout(patience) {
                Err(RecvTimeoutError::Disconnected) => return,
                outcome => outcome.unwrap_or_default(),
            };
            news.try_iter().for_each(|more| fresh.add(more));
            again.add(fresh.clone());
            match self.sweep(&again) {
                Ok(()) => again = fresh,
                Err(error) => tracing::warn!("cannot delete stale conntrack entries: {error}"),
            }
            thread::sleep(REST);
        }
    }

    fn sweep(&mut self, stale: &Stale) -> io::Result<()> {
        let mut doomed = Vec::new();
        let mut judge = |entry: Entry| match self.is_stale(&entry, stale) {
            Ok(false) => {}
            outcome => doomed.push(outcome.map(|_| entry)),
        };
        if stale.is_anywhere {
            self.conntrack.each(judge)?;
        } else {
            let kinds = stale.frontends.iter().map(|f| (Family::of(f.ip_addr()), f.protocol));
            for (family, protocol) in BTreeSet::from_iter(kinds) {
                self.conntrack.each_of(family, protocol, &mut judge)?;
            }
        }
        doomed.into_iter().try_for_each(|entry| {
            let entry = entry?;
            self.conntrack.delete(&entry)?;
            self.cache.erase(&entry.original, &entry.reply)
        })
    }

    fn is_stale(&self, entry: &Entry, stale: &Stale) -> io::Result<bool> {
        let (dialled, is_udp) = (entry.original.destination, entry.has_protocol(Protocol::Udp));
        let has_changed = stale.frontends.contains(&dialled);
        // A connection that is open is never cut, wherever it leads.
        let is_movable = is_udp || !entry.is_dnat() && entry.progress() == Progress::Unreplied;
        if !is_movable || !has_changed && !stale.is_anywhere {
            return Ok(false);
        }
        let Some(frontend) = self.services.frontend(&dialled)? else {
            return Ok(has_changed && entry.is_dnat());
        };
        let backend = entry.reply.source;
        let is_in = |frontend, Frontend { generation, .. }| {
            self.services.is_member(&MemberKey { set: SetId { frontend, generation }, backend })
        };
        let outside = Address { scope: Address::OUTSIDE, ..dialled };
        let is_for_outside = self.services.frontend(&outside)?.map(|entry| is_in(outside, entry));
        Ok(!is_in(dialled, frontend)? && !is_for_outside.transpose()?.unwrap_or(false))
    }
}
