//! Chooses what a backend's next probe asks, and how long it waits.

use std::time::Duration;

use tokio::time::Instant;

use super::{Cause, Errand, Health, MAX_PROBE_TIMEOUT, Phase, Running};
use crate::{
    health::dial::{Depth, Layer, PROBE_TIMEOUT, Probe, Reply, Request},
    plan::Check,
};

impl Health {
    pub(super) fn start_probe(&mut self, now: Instant) -> Probe {
        let (errand, cause) = match self.phase {
            Phase::Healthy => {
                let sweep = self.is_in_doubt.then_some(Errand::Sweep(Cause::SameNode));
                (self.errand.take().or(sweep.filter(|_| !self.requires_probe)), None)
            }
            Phase::Suspected { cause, .. } | Phase::Ejected { cause, .. } => {
                self.errand = None;
                (None, Some(cause))
            }
        };
        let depth = self.depth_for(cause, errand);
        let reached = (errand == Some(Errand::PolicyCheck)).then_some(Layer::Transport);
        // UDP has no handshake, so every success is an answer from the application.
        let reached =
            reached.map(|layer| if self.target.is_tcp() { layer } else { Layer::Application });
        self.running =
            Some(Running { since: now, depth, errand, is_for_a_suspect: cause.is_some(), reached });
        let is_urgent = self.is_suspected() || self.target.is_local && cause.is_none();
        let mut target = self.target.clone();
        target.tcp_port.take_if(|_| !self.target.is_local && !self.has_tcp_port_answered);
        self.probes = self.probes.wrapping_add(1);
        let timeout = self.timeout().max(PROBE_TIMEOUT * if self.is_unwatched { 2 } else { 1 });
        Probe { number: self.probes, target, depth, timeout, is_urgent }
    }

    /// Notes whether this is a suspect whose replies to clients go unseen. No client can then show
    /// that the server is only slow, so a probe with a longer timeout replaces the last one.
    pub fn set_unwatched(&mut self, is_unwatched: bool) {
        if !std::mem::replace(&mut self.is_unwatched, is_unwatched) && is_unwatched {
            self.running.take_if(|running| running.depth != Depth::Reach);
            self.failure.take_if(|failure| failure.layer() == Layer::Application);
        }
    }

    /// Gives up a DNS query that may only be waiting for a server that ignores it, or that has
    /// failed for that reason. A client could not connect, and a handshake confirms such a failure
    /// much sooner than a query does.
    pub(super) fn make_way_for_a_handshake(&mut self) {
        let is_dns_by_tcp = self.target.is_tcp() && self.target.check == Check::Dns;
        if !is_dns_by_tcp || !self.may_be_ignored(Request::Dns.ended(Reply::Hangs)) {
            return;
        }
        let is_known_to_ignore = self.vetoes.of_requests > 0;
        self.running.take_if(|running| {
            running.depth == Depth::Full && (is_known_to_ignore || !running.is_for_a_suspect)
        });
        let is_about_a_request = match self.failure {
            Some(failure) => failure.reply == Reply::Hangs,
            None => self.running.is_none(),
        };
        if is_known_to_ignore && is_about_a_request {
            (self.phase, self.failure) = (Phase::Healthy, None);
        }
    }

    /// Gives up a probe that began before the suspicion, if a client has already overruled it. That
    /// success is older than the stall, so it must not clear the backend when the probe fails.
    pub(super) fn give_up_overruled_probe(&mut self) {
        self.running.take_if(|running| {
            !running.is_for_a_suspect
                && running.depth != Depth::Reach
                && running.reached >= Some(Layer::Application)
        });
    }

    fn timeout(&self) -> Duration {
        self.slow_timeout.unwrap_or(PROBE_TIMEOUT)
    }

    pub(super) fn double_timeout(&mut self) {
        self.slow_timeout = Some((2 * self.timeout()).min(MAX_PROBE_TIMEOUT));
    }

    pub(super) fn depth_for(&self, cause: Option<Cause>, errand: Option<Errand>) -> Depth {
        let has_stalled =
            matches!(cause, Some(Cause::Client(Layer::Application) | Cause::PreviousAgent));
        let was_down = match cause {
            Some(Cause::Client(Layer::Transport) | Cause::SameService | Cause::SameNode) => true,
            Some(_) => self.failure.is_some_and(|failure| failure.layer() == Layer::Transport),
            None => false,
        };
        match (errand, cause) {
            (Some(Errand::PolicyCheck | Errand::Introduction | Errand::Sweep(_)), _) => {
                Depth::Reach
            }
            (Some(Errand::Recheck), _) if self.target.must_answer() => Depth::Full,
            _ if self.target.check == Check::GuessedHttp && !has_stalled => Depth::Reach,
            // A server that was down must not be kept out by a request that it may never answer.
            _ if was_down
                && self.may_be_ignored(Request::Dns.ended(Reply::Hangs))
                && (self.target.check == Check::Dns || self.vetoes.of_requests > 0)
                && self.target.is_tcp() =>
            {
                Depth::Reach
            }
            (_, None | Some(Cause::Routine)) if !self.target.must_answer() => Depth::HealthPage,
            _ if self.is_shallow() => Depth::Reach,
            _ => Depth::Full,
        }
    }
}
