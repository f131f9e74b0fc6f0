//! Turns the changes in this node's view of its pool into incidents: lost peers, moves of an
//! address, and other devices that answer for one.

use std::{collections::BTreeMap, net::IpAddr};

use jiff::Timestamp;

use crate::{
    admin::history::{History, IncidentKind},
    cluster::Name,
    peers::{Mac, PeerState, View, show_mac},
};

#[derive(Default)]
pub struct PoolHistory {
    /// Each peer's state, and when it began.
    states: BTreeMap<Name, (PeerState, Timestamp)>,
    /// The last holder of each address, which is kept while the next one is elected.
    holders: BTreeMap<IpAddr, Name>,
    conflicts: BTreeMap<IpAddr, Mac>,
}

impl PoolHistory {
    pub fn state_since(&self, peer: &Name) -> Option<Timestamp> {
        self.states.get(peer).map(|&(_, since)| since)
    }

    pub fn follow(&mut self, view: &View, history: &mut History, now: Timestamp) {
        self.follow_peers(view, history, now);
        self.follow_holders(view, history, now);
        for ip in self.conflicts.keys().filter(|ip| !view.conflicts.contains_key(ip)) {
            history.end(IncidentKind::AddressConflict, &ip.to_string(), now);
        }
        for (ip, mac) in &view.conflicts {
            history.begin(IncidentKind::AddressConflict, ip.to_string(), show_mac(mac), now);
        }
        self.conflicts.clone_from(&view.conflicts);
    }

    fn follow_peers(&mut self, view: &View, history: &mut History, now: Timestamp) {
        let end_losses_but = |history: &mut History, name: &Name, lasting: Option<IncidentKind>| {
            let kinds = [IncidentKind::PeerLost, IncidentKind::AgentLost].into_iter();
            let ended = kinds.filter(|&kind| Some(kind) != lasting);
            ended.for_each(|kind| history.end(kind, name.as_str(), now));
        };
        for (name, _) in self.states.extract_if(.., |name, _| !view.peers.contains_key(name)) {
            end_losses_but(history, &name, None);
        }
        for (name, peer) in &view.peers {
            if self.states.get(name).is_some_and(|&(state, _)| state == peer.state) {
                continue;
            }
            self.states.insert(name.clone(), (peer.state, now));
            let kind = match peer.state {
                PeerState::Dead => Some(IncidentKind::PeerLost),
                PeerState::Agentless => Some(IncidentKind::AgentLost),
                PeerState::Alive => None,
                // A peer that the previous agent had lost stays lost until it is heard.
                PeerState::Unheard => {
                    history.resume(name.as_str());
                    continue;
                }
            };
            history.interrupted.remove(name.as_str());
            end_losses_but(history, name, kind);
            if let Some(kind) = kind {
                let address = peer.address.map(|ip| ip.to_string()).unwrap_or_default();
                history.begin(kind, name.to_string(), address, now);
            }
        }
    }

    fn follow_holders(&mut self, view: &View, history: &mut History, now: Timestamp) {
        self.holders.retain(|ip, _| view.holders.contains_key(ip));
        for (&ip, holder) in &view.holders {
            if let Some(holder) = holder
                && let Some(last) = self.holders.insert(ip, holder.clone())
                && last != *holder
            {
                let detail = format!("from {last} to {holder}");
                history.begin(IncidentKind::AddressMoved, ip.to_string(), detail, now);
                history.end(IncidentKind::AddressMoved, &ip.to_string(), now);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::peers::PeerView;

    fn view(state: PeerState, holder: Option<&str>) -> View {
        let (report, held, offers, assignments) = Default::default();
        let (address, has_extension) = (None, true);
        let peer = PeerView { address, state, report, held, offers, assignments, has_extension };
        let holders = [([10, 0, 0, 240].into(), holder.map(Name::from))].into();
        View { peers: [("n2".into(), peer)].into(), holders, ..View::default() }
    }

    /// Follows one view a second from `start`, and lists the history.
    fn follow(history: &mut History, start: i64, views: &[View]) -> Vec<String> {
        let mut pool = PoolHistory::default();
        for (second, view) in (start..).zip(views) {
            pool.follow(view, history, Timestamp::from_second(second).unwrap());
        }
        let lines = history.incidents().iter().map(|incident| {
            let (since, until) = (incident.since.as_second(), incident.until);
            let until = until.map_or("now".into(), |time| time.as_second().to_string());
            format!("{since}-{until} x{} {incident}", incident.times)
        });
        lines.collect()
    }

    #[test]
    fn a_failover_is_one_loss_and_one_move_and_a_first_election_is_nothing() {
        let views = [
            view(PeerState::Unheard, None),
            view(PeerState::Alive, Some("n2")),
            view(PeerState::Agentless, Some("n2")),
            view(PeerState::Dead, None),
            view(PeerState::Dead, Some("n1")),
            view(PeerState::Alive, Some("n1")),
        ];
        assert_eq!(
            follow(&mut History::load("/nowhere".as_ref()), 0, &views),
            [
                "2-3 x1 the agent on n2 was silent",
                "3-5 x1 node n2 was down",
                "4-4 x1 10.0.0.240 moved from n2 to n1"
            ]
        );
    }

    #[test]
    fn an_address_that_moves_and_returns_has_moved_twice() {
        let views = ["n1", "n2", "n1"].map(|holder| view(PeerState::Alive, Some(holder)));
        assert_eq!(
            follow(&mut History::load("/nowhere".as_ref()), 0, &views),
            ["1-1 x1 10.0.0.240 moved from n1 to n2", "2-2 x1 10.0.0.240 moved from n2 to n1"]
        );
    }

    #[tokio::test]
    async fn a_loss_outlasts_a_restart_and_ends_when_the_peer_leaves_the_pool() {
        let folder = tempfile::tempdir().unwrap();
        let mut history = History::load(folder.path());
        follow(&mut history, 0, &[view(PeerState::Dead, None)]);
        history.save().await.unwrap();
        let after_a_restart = |views: &[View]| follow(&mut History::load(folder.path()), 7, views);
        let views = [view(PeerState::Unheard, None), View::default()];
        assert_eq!(after_a_restart(&views[..1]), ["0-now x1 node n2 was down"]);
        let found_dead_again = [view(PeerState::Unheard, None), view(PeerState::Dead, None)];
        assert_eq!(after_a_restart(&found_dead_again), ["0-now x1 node n2 was down"]);
        assert_eq!(after_a_restart(&views), ["0-8 x1 node n2 was down"]);
    }
}
