//! Keeps a flow busy until nearside caches it, and then blocks the flow with a new firewall rule.

use std::{
    io::ErrorKind,
    thread,
    time::{Duration, Instant},
};

use super::flow::Flow;

const REQUEST_INTERVAL: Duration = Duration::from_millis(4);
/// This is several times the count that makes a flow busy, so the agent has time to cache the flow.
const ANSWERS_BEFORE_THE_RULE: usize = 150;
/// A flow counts as stopped after this many requests in a row have gone unanswered.
const MAX_UNANSWERED: usize = 80;
/// The time limit before the rule is added, and again after. Only a failing flow reaches it.
const TIMEOUT: Duration = Duration::from_secs(15);

#[derive(Clone, Debug, PartialEq)]
pub enum BusyOutcome {
    StoppedByTheRule,
    IgnoredTheRule,
    Stalled,
    /// A different backend answered, or the same backend saw a different client address.
    AnswerChanged(String),
    Failed(ErrorKind),
}

/// Keeps `flow` busy, calls `block`, and reports whether the flow stopped. `answer` is the flow's
/// first answer. The flag is true if a request sent after `block` was still answered, which shows
/// that the flow cache bypassed the firewall.
pub fn keep_busy(mut flow: Flow, answer: &str, block: impl FnOnce()) -> (BusyOutcome, bool) {
    let is_warm = |flow: &Flow, _| flow.answered >= ANSWERS_BEFORE_THE_RULE;
    if let Err(failure) = ask_until(&mut flow, answer, is_warm, BusyOutcome::Stalled) {
        return (failure, false);
    }
    block();
    let asked_before = flow.asked;
    let has_stopped = |_: &Flow, unanswered| unanswered >= MAX_UNANSWERED;
    let failure = ask_until(&mut flow, answer, has_stopped, BusyOutcome::IgnoredTheRule).err();
    (failure.unwrap_or(BusyOutcome::StoppedByTheRule), flow.answered > asked_before)
}

/// Sends requests until `is_done`. It does not wait for answers, so a flow is busy on a slow link
/// too.
fn ask_until(
    flow: &mut Flow,
    answer: &str,
    is_done: impl Fn(&Flow, usize) -> bool,
    at_timeout: BusyOutcome,
) -> Result<(), BusyOutcome> {
    let (started, mut unanswered) = (Instant::now(), 0);
    while started.elapsed() < TIMEOUT {
        thread::sleep(REQUEST_INTERVAL);
        let answers = flow.ask().and_then(|()| flow.take_answers());
        let answers = answers.map_err(|error| BusyOutcome::Failed(error.kind()))?;
        unanswered = if answers.is_empty() { unanswered + 1 } else { 0 };
        if let Some(other) = answers.into_iter().find(|other| other != answer) {
            return Err(BusyOutcome::AnswerChanged(other));
        }
        if is_done(flow, unanswered) {
            return Ok(());
        }
    }
    Err(at_timeout)
}
