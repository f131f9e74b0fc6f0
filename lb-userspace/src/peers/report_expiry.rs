//! How long a silent peer's last word, or its silence, counts for more than the cluster's word.

use std::time::{Duration, Instant};

use crate::{
    cluster::PeerReport,
    peers::{PeerState, PeerView},
};

/// How long the cluster needs, once it is in touch, to learn a rebooted node's addresses.
const UNHEARD_GRACE: Duration = Duration::from_secs(30);
/// And to give up a node, or to learn that it has merely lost its agent.
const LOST_GRACE: Duration = Duration::from_secs(120);
/// Longer without a contact, and the cluster has been away. Behind a proxy, only a change is a contact, and
/// the rarest is a kubelet's report.
const LONGEST_GAP: Duration = Duration::from_secs(60);
const LONGEST_GAP_BEHIND_A_PROXY: Duration = Duration::from_secs(360);

/// That the cluster is in touch.
#[derive(Clone, Copy)]
pub struct Contact {
    pub at: Instant,
    pub from_api_server: bool,
    /// A proxy that is cut off itself could not have given it.
    pub is_proven: bool,
}

#[derive(Default)]
pub struct ReportExpiry {
    /// It has spoken at some time, in this boot or another.
    pub is_known: bool,
    /// It may have rebooted along with this node.
    is_doubted: bool,
    /// The first and the last contact of the cluster's present connected_since, while this one is not alive.
    connected_since: Option<(Instant, Instant)>,
    pub has_lapsed: bool,
}

impl ReportExpiry {
    pub fn note_reboot(&mut self) {
        self.is_doubted |= self.is_known;
    }

    pub fn note_new_state(&mut self) {
        *self = Self { is_known: true, ..Self::default() };
    }

    pub fn note_contact(
        &mut self,
        state: PeerState,
        Contact { at, from_api_server, is_proven }: Contact,
    ) {
        let grace = match state {
            PeerState::Alive => return,
            // That this node's own doubt has ended is proof enough.
            PeerState::Unheard if is_proven || self.is_doubted => UNHEARD_GRACE,
            PeerState::Agentless | PeerState::Dead if is_proven => LOST_GRACE,
            _ => return,
        };
        let gap = if from_api_server { LONGEST_GAP } else { LONGEST_GAP_BEHIND_A_PROXY };
        let first = self
            .connected_since
            .filter(|&(_, last)| at <= last + gap)
            .map_or(at, |(first, _)| first);
        self.connected_since = Some((first, at));
        self.has_lapsed |= first + grace <= at;
    }

    pub fn word(&self, peer: Option<&PeerView>) -> Option<PeerReport> {
        Some(match peer.map(|peer| (peer.state, &peer.report)) {
            _ if self.has_lapsed => return None,
            None | Some((PeerState::Unheard, _)) => {
                PeerReport::Awaited { is_doubted: self.is_doubted }
            }
            Some((PeerState::Alive, report)) => PeerReport::Received(report.clone()),
            Some((PeerState::Agentless, report)) => {
                PeerReport::Awaited { is_doubted: report.excludes_unlisted_pods }
            }
            Some((PeerState::Dead, _)) => PeerReport::Dead,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The second of the first contact at which it lapses.
    fn lapse(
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
            expiry.has_lapsed
        })
    }

    #[test]
    fn only_an_unbroken_spell_with_the_cluster_ends_a_peers_word() {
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
                lapse(ReportExpiry::default(), state, source, &contacts),
                second,
                "{state:?}"
            );
        }
        assert_eq!(lapse(ReportExpiry::default(), PeerState::Dead, changes, &[0, 300]), Some(300));
    }

    #[test]
    fn a_reboot_casts_doubt_only_on_a_node_that_has_had_an_agent() {
        for is_known in [false, true] {
            let mut expiry = ReportExpiry { is_known, ..ReportExpiry::default() };
            expiry.note_reboot();
            assert_eq!(expiry.word(None), Some(PeerReport::Awaited { is_doubted: is_known }));
        }
    }
}
