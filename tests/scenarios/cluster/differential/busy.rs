//! Keeps a flow so busy that nearside caches it, and then blocks it with a new rule.

use std::{
    io::ErrorKind,
    thread,
    time::{Duration, Instant},
};

use super::flow::Flow;

const PACE: Duration = Duration::from_millis(4);
/// Several times what makes a flow busy, which leaves the agent time to approve it.
const ANSWERS_BEFORE_THE_RULE: usize = 150;
/// A flow has stopped once this many questions have gone out with no answer in between.
const UNANSWERED: usize = 80;
/// Bounds each half, and is only ever spent by a flow that fails.
const TIMEOUT: Duration = Duration::from_secs(15);

#[derive(Clone, Debug, PartialEq)]
pub enum BusyOutcome {
    StoppedByTheRule,
    IgnoredTheRule,
    Stalled,
    /// Another backend answered, or the same one saw another client.
    AnswerChanged(String),
    Failed(ErrorKind),
}

/// `answer` is the flow's first. Also returns whether a question that was sent after the rule was
/// still answered, which only a cache in front of the firewall can bring about.
pub fn keep_busy(mut flow: Flow, answer: &str, block: impl FnOnce()) -> (BusyOutcome, bool) {
    let is_warm = |flow: &Flow, _| flow.answered >= ANSWERS_BEFORE_THE_RULE;
    if let Err(failure) = ask_until(&mut flow, answer, is_warm, BusyOutcome::Stalled) {
        return (failure, false);
    }
    block();
    let asked_before = flow.asked;
    let has_stopped = |_: &Flow, unanswered| unanswered >= UNANSWERED;
    let failure = ask_until(&mut flow, answer, has_stopped, BusyOutcome::IgnoredTheRule).err();
    (failure.unwrap_or(BusyOutcome::StoppedByTheRule), flow.answered > asked_before)
}

/// Questions do not wait for answers, so that a flow is busy on a slow link too.
fn ask_until(
    flow: &mut Flow,
    answer: &str,
    is_done: impl Fn(&Flow, usize) -> bool,
    at_timeout: BusyOutcome,
) -> Result<(), BusyOutcome> {
    let (started, mut unanswered) = (Instant::now(), 0);
    while started.elapsed() < TIMEOUT {
        thread::sleep(PACE);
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
