//! Decides how long what was last known of an unreachable peer is trusted over the API server.
//!
//! The time counts only while the cluster is reachable, because only then can the API server's
//! endpoints for that peer become current. After that the report expires, and those endpoints are
//! used again.

use std::time::Duration;

use crate::{
    cluster::{Connected, Contact, PeerReport},
    peers::{PeerState, PeerView},
};

/// How long the cluster must be reachable before an unheard peer's report expires. That is enough
/// for the API server to learn a rebooted node's pod addresses.
const UNHEARD_GRACE: Duration = Duration::from_secs(30);
/// How long the cluster must be reachable before a dead or agentless peer's report expires. That is
/// enough for the control plane to notice a dead node.
const LOST_GRACE: Duration = Duration::from_secs(120);

/// The expiry of one peer's report.
#[derive(Default)]
pub struct ReportExpiry {
    /// Whether the peer has ever sent a record, before or after this node's last reboot.
    pub is_known: bool,
    /// Whether the peer may have rebooted together with this node, as after a power cut.
    may_have_rebooted: bool,
    /// How long the cluster has been reachable while the peer has not been alive.
    connected: Connected,
    /// Whether the report has expired. It stays expired until the peer's state changes.
    pub has_expired: bool,
}

impl ReportExpiry {
    /// Notes that this node's objects date from before its reboot.
    pub fn note_reboot(&mut self) {
        self.may_have_rebooted |= self.is_known;
    }

    /// Starts the count again, because the peer's state has changed.
    pub fn note_new_state(&mut self) {
        *self = Self { is_known: true, ..Self::default() };
    }

    pub fn note_contact(&mut self, state: PeerState, contact: Contact) {
        let is_proven = contact.is_proven;
        let grace = match state {
            PeerState::Alive => return,
            // After a reboot, contacts are noted only once the objects are from this boot, which
            // already proves that the cluster was reached.
            PeerState::Unheard if is_proven || self.may_have_rebooted => UNHEARD_GRACE,
            PeerState::Agentless | PeerState::Dead if is_proven => LOST_GRACE,
            _ => return,
        };
        self.has_expired |= self.connected.note(contact) >= grace;
    }

    /// Returns the report that the cluster state should use for the peer, or `None` if that report
    /// has expired.
    pub fn current_report(&self, peer: Option<&PeerView>) -> Option<PeerReport> {
        Some(match peer.map(|peer| (peer.state, &peer.report)) {
            _ if self.has_expired => return None,
            None | Some((PeerState::Unheard, _)) => {
                PeerReport::Awaited { may_have_rebooted: self.may_have_rebooted }
            }
            Some((PeerState::Alive, report)) => PeerReport::Received(report.clone()),
            Some((PeerState::Agentless, report)) => {
                PeerReport::Awaited { may_have_rebooted: report.excludes_unlisted_pods }
            }
            Some((PeerState::Dead, _)) => PeerReport::Dead,
        })
    }
}

#[cfg(test)]
mod tests {
    use std::time::Instant;

    use super::*;

    /// Notes a contact at each of `seconds`, and returns the first of them at which the report has
    /// expired.
    fn expires_at(
        mut expiry: ReportExpiry,
        state: PeerState,
        [from_api_server, is_proven]: [bool; 2],
        seconds: &[u64],
    ) -> Option<u64> {
        let start = Instant::now();
        seconds.iter().copied().find(|&second| {
            expiry.note_contact(
                state,
                Contact { at: start + Duration::from_secs(second), from_api_server, is_proven },
            );
            expiry.has_expired
        })
    }

    #[test]
    fn a_report_expires_only_after_unbroken_contact_with_the_cluster() {
        let contacts = [0, 900, 945, 990, 1035, 1335];
        let (direct, changes, cut_off_proxy) = ([true; 2], [false, true], [false; 2]);
        for (state, source, second) in [
            (PeerState::Alive, direct, None),
            (PeerState::Unheard, direct, Some(945)),
            (PeerState::Dead, direct, Some(1035)),
            (PeerState::Agentless, changes, Some(1035)),
            (PeerState::Dead, cut_off_proxy, None),
            (PeerState::Unheard, cut_off_proxy, None),
        ] {
            assert_eq!(
                expires_at(ReportExpiry::default(), state, source, &contacts),
                second,
                "{state:?}"
            );
        }
        assert_eq!(
            expires_at(ReportExpiry::default(), PeerState::Dead, changes, &[0, 300]),
            Some(300)
        );
    }

    #[test]
    fn after_a_reboot_only_known_peers_are_assumed_to_have_rebooted() {
        for is_known in [false, true] {
            let mut expiry = ReportExpiry { is_known, ..ReportExpiry::default() };
            expiry.note_reboot();
            assert_eq!(
                expiry.current_report(None),
                Some(PeerReport::Awaited { may_have_rebooted: is_known })
            );
        }
    }
}
