//! Deletes the conntrack entries that keep a flow away from its Service's current backends.
//!
//! A UDP entry never expires while its client keeps sending. So it would keep the flow on a backend
//! that has gone, or keep it untranslated if the flow began before its frontend existed. The entry
//! of an unanswered SYN does the same to the SYN's retransmissions, and to the next connection from
//! the same port.

use std::{
    collections::{BTreeSet, HashMap, HashSet, hash_map},
    io,
    sync::mpsc::{self, Receiver, RecvTimeoutError, Sender},
    thread,
    time::Duration,
};

use lb_common::{Address, MemberKey, Protocol, Scope, SetId};

use super::{Conntrack, Entry, Family, Progress};
use crate::datapath::maps::{CachedFlows, Connections};

/// A second sweep catches the flows whose first packet was still in the network stack during the
/// first sweep.
const SECOND_SWEEP_AFTER: Duration = Duration::from_secs(1);
/// This pause between sweeps keeps a flapping Service from using up a whole core.
const MIN_SWEEP_INTERVAL: Duration = Duration::from_millis(50);

/// The longest that the agent waits for a sweep of everything. Even a full conntrack table takes
/// far less.
const FULL_SWEEP_TIMEOUT: Duration = Duration::from_secs(5);

/// Describes which conntrack entries and connected UDP sockets may be stale.
#[derive(Default)]
pub struct Stale {
    /// The frontends that are new, have been removed, or have lost a backend.
    pub frontends: HashSet<Address>,
    /// The frontends in `frontends` that take traffic that they did not take before. An
    /// untranslated flow can be stale only at one of these.
    pub with_new_use: HashSet<Address>,
    /// This is set if flows of any frontend and protocol may be stale, as they can be after a time
    /// with no agent or no nftables table.
    pub covers_everything: bool,
}

impl Stale {
    pub fn is_empty(&self) -> bool {
        self.frontends.is_empty() && !self.covers_everything
    }

    pub fn has_udp(&self) -> bool {
        self.covers_everything || self.frontends.iter().any(|f| f.has_protocol(Protocol::Udp))
    }

    fn add(&mut self, more: Self) {
        self.frontends.extend(more.frontends);
        self.with_new_use.extend(more.with_new_use);
        self.covers_everything |= more.covers_everything;
    }
}

/// A handle on the thread that sweeps conntrack. Dropping the handle ends the thread.
pub struct Sweeper(Sender<Request>);

/// A request to the thread, which drops the sender to signal that the request's first sweep is
/// over.
type Request = (Stale, Sender<()>);

struct Worker {
    conntrack: Conntrack,
    services: Connections,
    cache: CachedFlows,
}

impl Sweeper {
    pub(in crate::datapath) fn start(
        services: Connections,
        cache: CachedFlows,
    ) -> io::Result<Self> {
        let (sender, requests) = mpsc::channel();
        let mut worker = Worker { conntrack: Conntrack::open()?, services, cache };
        thread::Builder::new().name("conntrack".into()).spawn(move || worker.run(&requests))?;
        Ok(Self(sender))
    }

    /// Requests a sweep, and waits for it only if it covers everything. Without that wait, an agent
    /// that is repeatedly killed soon after it starts might never finish one.
    pub fn sweep(&self, stale: Stale) {
        let timeout = if stale.covers_everything { FULL_SWEEP_TIMEOUT } else { Duration::ZERO };
        let (pending, done) = mpsc::channel();
        // The send cannot fail while this handle exists. The receive ends when the thread drops the
        // sender.
        let _ = self.0.send((stale, pending));
        let _ = done.recv_timeout(timeout);
    }
}

impl Worker {
    fn run(&mut self, requests: &Receiver<Request>) {
        let mut to_sweep = Stale::default();
        loop {
            let timeout = if to_sweep.is_empty() { Duration::MAX } else { SECOND_SWEEP_AFTER };
            let first = match requests.recv_timeout(timeout) {
                Err(RecvTimeoutError::Disconnected) => return,
                outcome => outcome.ok(),
            };
            let (mut fresh, mut pending) = (Stale::default(), Vec::new());
            for (stale, waiter) in first.into_iter().chain(requests.try_iter()) {
                fresh.add(stale);
                pending.push(waiter);
            }
            // Only UDP frontends are swept at once. TCP and SCTP wait for the second sweep, so that
            // a handshake in progress can finish. Another request brings that sweep forward. If it
            // cuts a handshake, the client's next attempt goes to a current backend.
            let udp = fresh.frontends.iter().filter(|f| f.has_protocol(Protocol::Udp));
            to_sweep.add(Stale {
                frontends: udp.copied().collect(),
                with_new_use: fresh.with_new_use.clone(),
                ..fresh
            });
            match self.sweep(&to_sweep) {
                Ok(()) => to_sweep = fresh,
                Err(error) => {
                    tracing::warn!("cannot delete stale conntrack entries: {error}");
                    to_sweep.add(fresh);
                }
            }
            drop(pending);
            thread::sleep(MIN_SWEEP_INTERVAL);
        }
    }

    fn sweep(&mut self, stale: &Stale) -> io::Result<()> {
        let (mut to_delete, mut known_backends) = (Vec::new(), BackendCache::new());
        let mut check = |entry: Entry| match self.is_stale(&entry, stale, &mut known_backends) {
            Ok(false) => {}
            outcome => to_delete.push(outcome.map(|_| entry)),
        };
        if stale.covers_everything {
            self.conntrack.each(check)?;
        } else {
            let kinds = stale.frontends.iter().map(|f| (Family::of(f.ip_addr()), f.protocol));
            for (family, protocol) in BTreeSet::from_iter(kinds) {
                self.conntrack.each_of(family, protocol, &mut check)?;
            }
        }
        to_delete.into_iter().try_for_each(|entry| {
            let entry = entry?;
            self.conntrack.delete(&entry)?;
            self.cache.delete_flow(&entry.original, &entry.reply)
        })
    }

    fn is_stale(
        &self,
        entry: &Entry,
        stale: &Stale,
        known_backends: &mut BackendCache,
    ) -> io::Result<bool> {
        let (dialled, backend) = (entry.original.destination, entry.reply.source);
        let has_changed = stale.frontends.contains(&dialled);
        // An established TCP or SCTP connection is never cut, whichever backend it leads to.
        let is_movable =
            entry.has_protocol(Protocol::Udp) || entry.progress() == Progress::Unreplied;
        if !is_movable || !has_changed && !stale.covers_everything {
            return Ok(false);
        }
        // An untranslated flow may belong to a client that the frontend leaves alone on purpose.
        if !entry.is_dnat() && !stale.covers_everything && !stale.with_new_use.contains(&dialled) {
            return Ok(false);
        }
        if self.services.frontend(&dialled)?.is_none() {
            return Ok(has_changed && entry.is_dnat());
        }
        for frontend in [dialled, dialled.with_scope(Scope::Outside)] {
            let Some(found) = self.services.frontend(&frontend)? else { continue };
            let is_current = match entry.has_protocol(Protocol::Udp) {
                true => self.services.is_member(&MemberKey { set: found.set, backend })?,
                // A wrong answer here only makes the client's next SYN pick again.
                false => match known_backends.entry(found.set) {
                    hash_map::Entry::Occupied(known) => known.into_mut(),
                    hash_map::Entry::Vacant(unknown) => {
                        unknown.insert(self.services.backends(&found).collect::<io::Result<_>>()?)
                    }
                }
                .contains(&backend),
            };
            if is_current {
                return Ok(false);
            }
        }
        Ok(true)
    }
}

/// The backends that one sweep has already read from the maps.
type BackendCache = HashMap<SetId, HashSet<Address>>;
