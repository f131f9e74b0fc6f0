//! What one client sees of one frontend, over a sample of flows that it opens at once.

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
/// Flows count as silent once none of the sample has had news for this long.
const SILENCE: Duration = Duration::from_millis(150);
/// Enough for a lost SYN or SYN-ACK to be sent again.
const RETRANSMISSION_TIME: Duration = Duration::from_millis(1200);
/// For the answer on a connection that is open, which must come.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(20);
const UDP_REPEAT_INTERVAL: Duration = Duration::from_millis(50);
const POLL_INTERVAL: Duration = Duration::from_millis(10);

#[derive(Debug, Default)]
pub struct Outcome {
    /// Each backend, named as seen from the side, and whether it saw the client's own address.
    pub answers: BTreeMap<String, bool>,
    /// A firewall can drop the flows to one backend and pass those to another.
    pub failures: BTreeSet<Failure>,
    pub busy: Option<BusyOutcome>,
    pub was_cached: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Failure {
    Refused,
    Silent,
    /// These two happen to connections that were open.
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

/// Further attempts take more samples and wait longer.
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

/// Returns each flow that was answered with its answer, and what became of the others.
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
    let (mut last_news, mut next_repeat) = (Instant::now(), Instant::now());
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
            last_news = Instant::now();
        }
        let is_open = |flow: &Flow| !flow.is_udp && flow.asked > 0;
        let mut patience = if attempt == 1 { SILENCE } else { 5 * SILENCE };
        if is_distant {
            patience += 2 * MAX_DELAY;
            // The link does not lose a whole sample, so silence from the start is the node's doing.
            let has_had_news = !answered.is_empty() || !failures.is_empty();
            if has_had_news && waiting.iter().any(|flow| !flow.is_udp) {
                patience += RETRANSMISSION_TIME * attempt as u32;
            }
        }
        if now > last_news + if waiting.iter().any(is_open) { ANSWER_TIMEOUT } else { patience } {
            let failure = |flow| if is_open(flow) { Failure::Stalled } else { Failure::Silent };
            failures.extend(waiting.iter().map(failure));
            break;
        }
        thread::sleep(POLL_INTERVAL);
    }
    (answered, failures)
}
