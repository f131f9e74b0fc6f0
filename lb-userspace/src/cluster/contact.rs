//! Measures how long the cluster has been reachable without a break.
//!
//! A grace period that waits for the API server to catch up must not run out while the uplink is
//! down, so such periods are counted in contacts and not by a timer.

use std::time::{Duration, Instant};

/// A longer interval between two contacts means that the cluster was unreachable, and the count
/// starts again.
const MAX_CONTACT_INTERVAL: Duration = Duration::from_secs(60);
/// Behind an API proxy that does not show whether it can reach the API server, only a changed
/// object counts as a contact. In a quiet cluster, the only change is a kubelet's status report,
/// every five minutes by default.
const MAX_CONTACT_INTERVAL_BEHIND_A_PROXY: Duration = Duration::from_secs(360);

/// A moment at which the source delivered or confirmed the cluster state.
#[derive(Clone, Copy)]
pub struct Contact {
    pub at: Instant,
    pub from_api_server: bool,
    /// Whether the contact proves that the cluster is reachable, because an API proxy that is cut
    /// off could not have produced it.
    pub is_proven: bool,
}

/// The first and the last of a run of contacts with no break between them.
#[derive(Clone, Copy, Debug, Default)]
pub struct Connected(Option<(Instant, Instant)>);

impl Connected {
    /// Notes a contact, and returns for how long the cluster has been reachable without a break.
    pub fn note(&mut self, Contact { at, from_api_server, .. }: Contact) -> Duration {
        let interval = match from_api_server {
            true => MAX_CONTACT_INTERVAL,
            false => MAX_CONTACT_INTERVAL_BEHIND_A_PROXY,
        };
        let unbroken = self.0.filter(|&(_, last)| at <= last + interval);
        let first = unbroken.map_or(at, |(first, _)| first);
        self.0 = Some((first, at));
        at - first
    }
}
