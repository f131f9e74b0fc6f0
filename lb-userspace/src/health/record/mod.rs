//! The state machine that ejects and restores one backend. It does no I/O and reads no clock.
//!
//! A failed probe may be the probe's own fault: a network policy may block it, or the server may
//! ignore it. So a client's success overrules a failure of its own [`Layer`], and an ejection that
//! no probe could ever end expires.

mod findings;
mod probing;
#[cfg(test)]
mod tests;
mod timing;
mod vetoes;

use std::time::Duration;

use lb_common::verdict::{EJECTED, PROVEN, VOUCHED};
pub use timing::{EJECTION_TIME, EJECTION_TIME_IF_PROBE_ALLOWED, MAX_EJECTION_TIME};
use tokio::time::Instant;
use vetoes::Vetoes;

use super::{
    degradation::Degradation,
    dial::{Depth, Finding, Layer, Probe, Reply, Request},
    silence::Silence,
};
use crate::{
    cluster::Name,
    plan::{Check, Target},
};

const PROBE_INTERVAL: Duration = Duration::from_secs(1);
/// The longest pause between the probes that clients' failures cause, while those probes are
/// inconclusive.
const MAX_COOLDOWN: Duration = Duration::from_secs(30);
/// A backend that has been probed within this time is not probed again for a neighbour's failure.
const SWEEP_INTERVAL: Duration = Duration::from_secs(5);
/// The timeout doubles up to this while a server does not answer, in case it is only slow.
const MAX_PROBE_TIMEOUT: Duration = Duration::from_secs(6);
/// What has put a backend under suspicion.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Cause {
    Client(Layer),
    /// A probe that was sent because nothing reports the pod's readiness.
    Routine,
    /// A probe that was sent because another backend of the Service is unreachable.
    SameService,
    /// A probe that was sent because another backend on the node is unreachable.
    SameNode,
    PreviousAgent,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
enum Phase {
    /// The backend is in use, and no failure is being investigated.
    #[default]
    Healthy,
    /// The backend stays in use until a probe has failed and the veto window has passed.
    Suspected { since: Instant, cause: Cause },
    /// The backend is out of use until a probe passes, a client overrules the probe, or the
    /// ejection expires. See [`Health::is_set_aside`] for the case in which the backend is only
    /// degraded.
    Ejected { since: Instant, cause: Cause },
}

/// A reason to send a probe other than a suspicion, an ejection or the routine interval.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Errand {
    /// A client has just reached the backend, so a probe now shows whether a network policy blocks
    /// this node.
    PolicyCheck,
    /// A client has just reached a UDP port of the pod, whose probes will rely on this TCP port.
    Introduction,
    Sweep(Cause),
    /// Something suggests that the last probe's result no longer holds.
    Recheck,
}

#[derive(Clone, Copy, Debug)]
struct Running {
    since: Instant,
    depth: Depth,
    errand: Option<Errand>,
    is_for_a_suspect: bool,
    /// The highest layer at which a client has reached the backend since the probe became due.
    reached: Option<Layer>,
}

#[derive(Debug, Default)]
pub struct Health {
    pub target: Target,
    /// The Services that list the backend.
    pub listed_by: Vec<Name>,
    /// Whether the endpoint is kept in use although the cluster calls it not ready. Its ejection
    /// never expires, because no client should have to try it.
    pub is_kept: bool,
    /// Whether the endpoint is kept on a lost node that only probes can show to be alive.
    pub is_in_doubt: bool,
    /// Whether the TCP port of this UDP backend's pod has ever answered a probe. Until then, its
    /// silence may be due to a network policy alone.
    pub has_tcp_port_answered: bool,
    /// Whether the endpoint is on a node that the control plane has lost, so that it stays in use
    /// only while it passes probes.
    pub requires_probe: bool,
    /// Whether the endpoint meets that requirement now.
    pub has_passed_probe: bool,
    /// How often to probe a pod of this node while nothing reports its readiness.
    pub routine_interval: Option<Duration>,
    /// When something last showed that the backend's node can be reached.
    pub node_seen_at: Option<Instant>,
    /// How many backends of the Service are unreachable.
    pub outage_size: usize,
    /// Whether the server has ever sent something to a client.
    pub has_answered: bool,
    pub silence: Silence,
    pub degradation: Degradation,
    /// How many ejections have expired since the last probe that passed.
    pub expiries: u32,
    phase: Phase,
    /// When a client failed on a backend that had failed only an inferred probe, if no client has
    /// succeeded since.
    stalled_at: Option<Instant>,
    errand: Option<Errand>,
    running: Option<Running>,
    last_probe_ended_at: Option<Instant>,
    /// A client's failure starts no probe before this time, which limits the rate of probes.
    cooldown_until: Option<Instant>,
    /// The latest probe, if it has failed and no client has overruled it since.
    failure: Option<Finding>,
    /// The highest layer at which probes are known to get an answer.
    proven: Option<Layer>,
    /// How long the server may take to answer a probe, if that is more than usual.
    slow_timeout: Option<Duration>,
    vetoes: Vetoes,
    is_unwatched: bool,
    /// How many probes have been started. The count identifies the running probe, so that the
    /// result of an abandoned one is ignored.
    probes: u32,
    /// How many empty datagrams in a row have had neither an answer nor an error.
    unanswered_datagrams: u32,
}

impl Health {
    pub fn new(target: Target) -> Self {
        Self { target, ..Self::default() }
    }

    pub fn set_target(&mut self, target: Target) {
        if (target.check, &target.declared) != (self.target.check, &self.target.declared) {
            self.proven = self.proven.min(Some(Layer::Transport));
            self.vetoes = Vetoes::default();
        }
        self.target = target;
    }

    /// Returns the bits that the next agent needs to restore this record, or zero if there is
    /// nothing to restore.
    pub fn verdict(&self) -> u32 {
        let bit = |is_set, bit| if is_set { bit } else { 0 };
        let is_proven = self.is_probe_allowed() || self.has_tcp_port_answered;
        bit(self.is_ejected(), EJECTED | bit(is_proven, PROVEN))
            | bit(self.has_passed_probe, VOUCHED)
    }

    /// Restores the previous agent's [`Self::verdict`].
    pub fn resume(&mut self, verdict: u32, now: Instant) {
        if verdict & EJECTED != 0 {
            self.phase = Phase::Ejected { since: now, cause: Cause::PreviousAgent };
        }
        self.proven = (verdict & PROVEN != 0).then_some(Layer::Transport);
        self.has_tcp_port_answered = verdict & PROVEN != 0;
        self.has_passed_probe = verdict & VOUCHED != 0;
    }

    pub fn client_failed(&mut self, layer: Layer, now: Instant) {
        if self.has_failed_only_a_guess() {
            self.stalled_at.get_or_insert(now);
        }
        if layer == Layer::Transport && !self.is_ejected() {
            self.make_way_for_a_handshake();
        } else if layer == Layer::Application {
            self.give_up_overruled_probe();
        }
        let cause = Cause::Client(layer);
        match &mut self.phase {
            Phase::Healthy => {
                (self.phase, self.failure) = (Phase::Suspected { since: now, cause }, None)
            }
            Phase::Suspected { cause: Cause::Client(earlier), .. } => {
                *earlier = layer.max(*earlier)
            }
            Phase::Suspected { cause: earlier, .. } if self.failure.is_none() => *earlier = cause,
            Phase::Suspected { .. } | Phase::Ejected { .. } => {}
        }
    }

    /// Returns true if the success overrules a probe.
    pub fn client_succeeded(&mut self, layer: Layer) -> bool {
        self.unanswered_datagrams = 0;
        self.stalled_at.take_if(|_| layer == Layer::Application);
        if let Some(running) = &mut self.running {
            running.reached = running.reached.max(Some(layer));
        }
        // While a probe runs, the success may be the probe's own, so the decision waits for its
        // result.
        let overruled =
            self.failure.take_if(|failure| self.running.is_none() && failure.layer() <= layer);
        overruled.inspect(|&failure| self.veto(failure));
        if let Phase::Suspected { cause: Cause::Client(failed), .. } = self.phase
            && failed <= layer
            && self.failure.is_none()
        {
            self.phase = Phase::Healthy;
        }
        let is_policy_unknown = !self.target.is_local
            && self.target.must_answer()
            && self.proven.is_none()
            && self.vetoes.total() == 0;
        if is_policy_unknown && self.running.is_none() && self.phase == Phase::Healthy {
            self.errand = Some(Errand::PolicyCheck);
        }
        overruled.is_some()
    }

    fn veto(&mut self, failure: Finding) {
        // A probe with a longer timeout shows whether the server is slow, or ignores probes.
        if failure.layer() == Layer::Application && self.vetoes.total() == 0 {
            self.double_timeout();
            self.errand = Some(Errand::Recheck);
        }
        self.proven = (failure.reply == Reply::Hangs).then_some(Layer::Transport);
        self.vetoes.add(failure);
        (self.phase, self.expiries) = (Phase::Healthy, 0);
    }

    /// Whether a neighbour's failure is a reason to probe this backend now.
    pub fn can_be_swept(&self, now: Instant) -> bool {
        self.phase == Phase::Healthy
            && self.running.is_none()
            && !self.is_probe_blocked()
            && self.last_probe_ended_at.is_none_or(|ended| ended + SWEEP_INTERVAL <= now)
    }

    pub fn sweep(&mut self, cause: Cause) {
        self.errand.get_or_insert(Errand::Sweep(cause));
    }

    /// Asks for a probe to learn whether probes get through, unless one has been sent before.
    pub fn introduce(&mut self) {
        if self.running.is_none() && self.last_probe_ended_at.is_none() {
            self.errand.get_or_insert(Errand::Introduction);
        }
    }

    /// Cuts the pause before the next probe short.
    pub fn recheck(&mut self) {
        self.errand = self.running.is_none().then_some(Errand::Recheck);
    }

    /// Ends an ejection although no probe has passed, so that clients can try the backend.
    pub fn expire(&mut self) {
        if self.ejection().is_some() && !self.is_kept {
            (self.phase, self.expiries) = (Phase::Healthy, self.expiries.saturating_add(1));
        }
    }

    /// Whether a healthy server could have left this probe unanswered, as far as is known.
    fn may_be_ignored(&self, failure: Finding) -> bool {
        matches!(failure.reply, Reply::Silent | Reply::Hangs | Reply::Unreachable)
            && self.target.declared.is_none()
            && self.proven < Some(failure.layer())
    }

    fn is_shallow(&self) -> bool {
        self.target.check == Check::Plain && self.target.health_page().is_none()
    }

    pub fn is_probe_allowed(&self) -> bool {
        self.proven.is_some()
    }

    /// Whether clients reach the backend, but no probe does.
    pub fn is_probe_blocked(&self) -> bool {
        self.vetoes.total() > 0 && self.proven.is_none()
    }

    pub fn is_suspected(&self) -> bool {
        matches!(self.phase, Phase::Suspected { .. })
    }

    pub fn is_ejected(&self) -> bool {
        self.ejection().is_some() && !self.has_failed_only_a_guess()
    }

    /// Whether the backend would be ejected, but no client has failed. A server's `/` may hang
    /// while its real routes work, so until then it is only degraded.
    fn is_set_aside(&self) -> bool {
        self.ejection().is_some() && self.has_failed_only_a_guess()
    }

    fn has_failed_only_a_guess(&self) -> bool {
        let (Phase::Suspected { cause, .. } | Phase::Ejected { cause, .. }) = self.phase else {
            return false;
        };
        cause == Cause::Routine
            && self.target.declared.is_none()
            && self.failure == Some(Request::Http.ended(Reply::Hangs))
    }

    pub fn is_degraded(&self) -> bool {
        self.is_set_aside() || self.degradation.symptom().is_some()
    }

    /// Whether the backend has come back without proof that it has recovered.
    pub fn is_on_probation(&self) -> bool {
        self.expiries > 0 || self.degradation.probation_until.is_some()
    }

    /// The cause of the ejection and the latest probe, if the backend is ejected or set aside.
    pub fn ejection(&self) -> Option<(Cause, Option<Finding>)> {
        let Phase::Ejected { cause, .. } = self.phase else { return None };
        Some((cause, self.failure))
    }

    /// Whether the backend is on another node, and is ejected because nothing comes back from it.
    pub fn is_unreachable(&self) -> bool {
        !self.target.is_local
            && self.is_ejected()
            && self.failure.is_some_and(Finding::is_unreachable)
    }

    /// Makes the transitions that are due at `now`. Returns the probe that the caller must start.
    pub fn advance(&mut self, now: Instant) -> Option<Probe> {
        let is_due = |time: Option<Instant>| time.is_some_and(|time| time <= now);
        if let Phase::Suspected { cause, .. } = self.phase
            && is_due(self.ejection_starts_at())
        {
            self.phase = Phase::Ejected { since: now, cause };
            self.silence.forget();
            self.degradation.forget_silence();
        }
        if is_due(self.ejection_expires_at()) {
            self.expire();
        }
        if !self.has_failed_only_a_guess() {
            self.stalled_at = None;
        } else if is_due(self.stall_counts_at()) {
            let cause = Cause::Client(Layer::Application);
            (self.phase, self.stalled_at) = (Phase::Ejected { since: now, cause }, None);
        }
        is_due(self.next_probe(now)).then(|| self.start_probe(now))
    }
}
