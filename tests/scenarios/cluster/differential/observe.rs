//! Opens a sample of flows from one client to one frontend, and records what happens to them.

use std::{
    collections::{BTreeMap, BTreeSet},
    io::{self, ErrorKind},
    thread,
    time::{Duration, Instant},
};

use super::{
    Case, Client, Probe, Side,
    busy::{BusyOutcome, keep_busy},
    flow::Flow,
    side::MAX_DELAY,
};

const SAMPLES: usize = 24;
/// The remaining flows count as silent once no flow of the sample has finished for this long.
const SILENCE_TIMEOUT: Duration = Duration::from_millis(150);
/// This is long enough for a lost SYN or SYN-ACK to be retransmitted.
const RETRANSMISSION_TIME: Duration = Duration::from_millis(1200);
/// How long to wait for the answer on an established connection, which must come.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(20);
const UDP_REPEAT_INTERVAL: Duration = Duration::from_millis(50);
const POLL_INTERVAL: Duration = Duration::from_millis(10);

#[derive(Debug, Default)]
pub struct Outcome {
    /// Maps each backend that answered to whether it saw the client's own address. Backends are
    /// named relative to the side, so that both sides use the same names.
    pub answers: BTreeMap<String, bool>,
    /// A sample can have both answers and failures, because a rule may drop only one backend's
    /// flows.
    pub failures: BTreeSet<Failure>,
    pub busy: Option<BusyOutcome>,
    pub was_cached: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Failure {
    Refused,
    Silent,
    /// `Reset` and `Stalled` apply only to connections that were established.
    Reset,
    Stalled,
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            ErrorKind::ConnectionRefused => Self::Refused,
            ErrorKind::ConnectionReset | ErrorKind::BrokenPipe => Self::Reset,
            _ => Self::Silent,
        }
    }
}

/// Probes one side. Each further `attempt` opens more flows and waits longer.
pub fn observe(side: &Side, case: &Case, (client, target): Probe, attempt: usize) -> Outcome {
    let (host, address) = (side.client(client), case.address(target, side));
    let flows = (0..SAMPLES * attempt).map(|_| Flow::open(host, address, case.is_udp));
    let (answered, failures) = await_answers(flows, client == Client::Distant, attempt);
    let mut outcome = Outcome { failures, ..Outcome::default() };
    for (_, answer) in &answered {
        let (name, seen) = answer.split_once(' ').unwrap();
        let name =
            name.replace(&side.node.name, "own").replace("theirs", "twin").replace("ours", "twin");
        *outcome.answers.entry(name).or_insert(true) &= seen == case.ip_of(host).to_string();
    }
    // A flow to the node itself is not forwarded, and so is never cached.
    let to_a_pod = answered.into_iter().max_by_key(|(_, answer)| answer.contains("backend"));
    if let Some((flow, answer)) = to_a_pod.filter(|_| case.busy == Some((client, target))) {
        let source = flow.source();
        let (busy, was_cached) = keep_busy(flow, &answer, || side.block(source, address));
        (outcome.busy, outcome.was_cached) = (Some(busy), was_cached);
    }
    outcome
}

/// Returns each answered flow with its answer, and the ways in which the other flows failed.
fn await_answers(
    flows: impl Iterator<Item = io::Result<Flow>>,
    is_distant: bool,
    attempt: usize,
) -> (Vec<(Flow, String)>, BTreeSet<Failure>) {
    let (mut waiting, mut answered, mut failures) = (Vec::new(), Vec::new(), BTreeSet::new());
    for flow in flows {
        match flow {
            Ok(flow) => waiting.push(flow),
            Err(error) => _ = failures.insert(error.into()),
        }
    }
    let (mut last_progress, mut next_repeat) = (Instant::now(), Instant::now());
    while !waiting.is_empty() {
        let (now, count) = (Instant::now(), waiting.len());
        let repeats = now >= next_repeat;
        if repeats {
            next_repeat = now + UDP_REPEAT_INTERVAL;
        }
        for mut flow in std::mem::take(&mut waiting) {
            let asks = if flow.is_udp { repeats } else { flow.asked == 0 };
            let asked = if asks { flow.ask() } else { Ok(()) };
            match asked.and_then(|()| flow.take_answers()).map(|mut answers| answers.pop()) {
                Ok(Some(answer)) => answered.push((flow, answer)),
                Ok(None) => waiting.push(flow),
                Err(error) => _ = failures.insert(error.into()),
            }
        }
        if waiting.len() < count {
            last_progress = Instant::now();
        }
        let is_open = |flow: &Flow| !flow.is_udp && flow.asked > 0;
        let mut timeout = if attempt == 1 { SILENCE_TIMEOUT } else { 5 * SILENCE_TIMEOUT };
        if is_distant {
            timeout += 2 * MAX_DELAY;
            // The link never loses a whole sample. If nothing at all has come back, the node
            // dropped the flows and there are no retransmissions to wait for.
            let has_progressed = !answered.is_empty() || !failures.is_empty();
            if has_progressed && waiting.iter().any(|flow| !flow.is_udp) {
                timeout += RETRANSMISSION_TIME * attempt as u32;
            }
        }
        if now > last_progress + if waiting.iter().any(is_open) { ANSWER_TIMEOUT } else { timeout }
        {
            let failure = |flow| if is_open(flow) { Failure::Stalled } else { Failure::Silent };
            failures.extend(waiting.iter().map(failure));
            break;
        }
        thread::sleep(POLL_INTERVAL);
    }
    (answered, failures)
}
