//! How long a silent peer's last word, or its silence, counts for more than the cluster's word.

use std::time::{Duration, Instant};

use crate::{
    cluster::Word,
    peers::{PeerView, Presence},
};

/// How long the cluster needs, once it is in touch, to learn a rebooted node's addresses.
const UNHEARD_GRACE: Duration = Duration::from_secs(30);
/// And to give up a node, or to learn that it has merely lost its agent.
const LOST_GRACE: Duration = Duration::from_secs(120);
/// Longer without a sign, and the cluster has been away. Behind a proxy, only a change is a sign, and
/// the rarest is a kubelet's report.
const LONGEST_GAP: Duration = Duration::from_secs(60);
const LONGEST_GAP_BEHIND_A_PROXY: Duration = Duration::from_secs(360);

/// That the cluster is in touch.
#[derive(Clone, Copy)]
pub struct Sign {
    pub at: Instant,
    pub is_firsthand: bool,
    /// A proxy that is cut off itself could not have given it.
    pub is_proven: bool,
}

#[derive(Default)]
pub struct Mate {
    /// It has spoken at some time, in this boot or another.
    pub is_acquainted: bool,
    /// It may have rebooted along with this node.
    is_doubted: bool,
    /// The first and the last sign of the cluster's present spell, while this one is not alive.
    spell: Option<(Instant, Instant)>,
    pub has_lapsed: bool,
}

impl Mate {
    pub fn note_reboot(&mut self) {
        self.is_doubted |= self.is_acquainted;
    }

    pub fn note_new_presence(&mut self) {
        *self = Self { is_acquainted: true, ..Self::default() };
    }

    pub fn note_sign(&mut self, presence: Presence, Sign { at, is_firsthand, is_proven }: Sign) {
        let grace = match presence {
            Presence::Alive => return,
            // That this node's own doubt has ended is proof enough.
            Presence::Unheard if is_proven || self.is_doubted => UNHEARD_GRACE,
            Presence::Agentless | Presence::Dead if is_proven => LOST_GRACE,
            _ => return,
        };
        let gap = if is_firsthand { LONGEST_GAP } else { LONGEST_GAP_BEHIND_A_PROXY };
        let first = self.spell.filter(|&(_, last)| at <= last + gap).map_or(at, |(first, _)| first);
        self.spell = Some((first, at));
        self.has_lapsed |= first + grace <= at;
    }

    pub fn word(&self, peer: Option<&PeerView>) -> Option<Word> {
        Some(match peer.map(|peer| (peer.presence, &peer.report)) {
            _ if self.has_lapsed => return None,
            None | Some((Presence::Unheard, _)) => Word::Awaited { is_doubted: self.is_doubted },
            Some((Presence::Alive, report)) => Word::Reports(report.clone()),
            Some((Presence::Agentless, report)) => {
                Word::Awaited { is_doubted: report.has_rebooted }
            }
            Some((Presence::Dead, _)) => Word::Dead,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The second of the first sign at which it lapses.
    fn lapse(
        mut mate: Mate,
        presence: Presence,
        [is_firsthand, is_proven]: [bool; 2],
        seconds: &[u64],
    ) -> Option<u64> {
        let start = Instant::now();
        seconds.iter().copied().find(|&second| {
            mate.note_sign(
                presence,
                Sign { at: start + Duration::from_secs(second), is_firsthand, is_proven },
            );
            mate.has_lapsed
        })
    }

    #[test]
    fn only_an_unbroken_spell_with_the_cluster_ends_a_peers_word() {
        let signs = [0, 900, 945, 990, 1035, 1335];
        let (direct, changes, cut_off_proxy) = ([true; 2], [false, true], [false; 2]);
        for (presence, source, second) in [
            (Presence::Alive, direct, None),
            (Presence::Unheard, direct, Some(945)),
            (Presence::Dead, direct, Some(1035)),
            (Presence::Agentless, changes, Some(1035)),
            (Presence::Dead, cut_off_proxy, None),
            (Presence::Unheard, cut_off_proxy, None),
        ] {
            assert_eq!(lapse(Mate::default(), presence, source, &signs), second, "{presence:?}");
        }
        assert_eq!(lapse(Mate::default(), Presence::Dead, changes, &[0, 300]), Some(300));
    }

    #[test]
    fn a_reboot_casts_doubt_only_on_a_node_that_has_had_an_agent() {
        for is_acquainted in [false, true] {
            let mut mate = Mate { is_acquainted, ..Mate::default() };
            mate.note_reboot();
            assert_eq!(mate.word(None), Some(Word::Awaited { is_doubted: is_acquainted }));
        }
    }
}
