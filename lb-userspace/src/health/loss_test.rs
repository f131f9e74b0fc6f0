//! Finds out whether a backend loses requests, with a series of probes that are never resent.

use std::{
    collections::BTreeMap,
    sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed},
    time::Duration,
};

use futures::{StreamExt, stream::FuturesUnordered};
use tokio::time::{sleep, timeout};

use super::{
    dial::{PROBE_TIMEOUT, Reply, exchange, handshake},
    dns,
};
use crate::plan::{Check, Target};

pub const PROBES: u32 = 16;
/// An overloaded server drops requests in bursts, for as long as its queue is full. A series that
/// fitted inside one burst, or between two, would find the server silent or well.
const INTERVAL: Duration = Duration::from_millis(50);
/// This timeout ends before TCP would resend a lost SYN.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_millis(900);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Loss {
    None,
    /// One lost probe may be chance. Losses that only begin or only end during the test are an
    /// outage, which is a matter for an ejection.
    Unclear,
    Several,
    /// The backend is down, ignores probes or is behind a network policy.
    All,
}

/// Returns the result, and how many probes have been sent.
pub async fn run(target: &Target) -> (Loss, u64) {
    let (address, sent) = (target.address.socket_addr(), &AtomicU64::new(0));
    let loss = count(|| async move {
        sent.fetch_add(1, Relaxed);
        match (target.is_tcp(), target.check) {
            (true, _) => matches!(
                timeout(HANDSHAKE_TIMEOUT, handshake(address, false)).await,
                Ok(Ok(_) | Err(Reply::Unknown))
            ),
            (false, check) => {
                let request = if check == Check::Dns { dns::QUERIES[0] } else { &[] };
                let reply = exchange(address, request, PROBE_TIMEOUT).await;
                matches!(reply, Reply::Answers | Reply::Unknown)
            }
        }
    });
    (loss.await, sent.load(Relaxed))
}

/// Returns as soon as the result is certain. If the series has had both answers and losses, a
/// second one follows without a pause, to show whether the losses come and go.
async fn count<F: Future<Output = bool>>(is_answered: impl Fn() -> F) -> Loss {
    let (is_answered, answers) = (&is_answered, &AtomicU32::new(0));
    let mut probes = FuturesUnordered::from_iter((0..2 * PROBES).map(|number| async move {
        sleep(INTERVAL * number).await;
        let is_needed = number < PROBES || (1..PROBES).contains(&answers.load(Relaxed));
        (number, if is_needed { Some(is_answered().await) } else { None })
    }));
    let mut results = BTreeMap::new();
    while let Some((number, result)) = probes.next().await {
        results.extend(result.map(|has_answer| (number, has_answer)));
        let answered =
            results.range(..PROBES).filter(|(_, has_answer)| **has_answer).count() as u32;
        let lost = results.range(..PROBES).count() as u32 - answered;
        answers.store(answered, Relaxed);
        let turns = results.values().zip(results.values().skip(1)).filter(|(a, b)| a != b).count();
        match lost {
            0 if answered == PROBES => return Loss::None,
            PROBES => return Loss::All,
            2.. if turns >= 2 => return Loss::Several,
            _ => {}
        }
    }
    Loss::Unclear
}

#[cfg(test)]
mod tests {
    use tokio::time::Instant;

    use super::*;

    /// Tests a server that drops whatever arrives at certain milliseconds since the start.
    async fn test_against(drops: impl Fn(u128) -> bool) -> (Loss, Duration) {
        let start = Instant::now();
        let loss = count(|| async {
            let is_dropped = drops(start.elapsed().as_millis());
            sleep(if is_dropped { PROBE_TIMEOUT } else { Duration::ZERO }).await;
            !is_dropped
        });
        (loss.await, start.elapsed())
    }

    #[tokio::test(start_paused = true)]
    async fn a_server_that_drops_in_bursts_of_half_a_second_is_lossy_whenever_the_test_begins() {
        for phase in (0..1000).step_by(10) {
            let (loss, _) = test_against(|time| (time + phase) % 1000 < 500).await;
            assert_eq!(loss, Loss::Several, "{phase}");
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_test_tells_no_loss_from_chance_and_from_silence_and_ends_once_it_knows() {
        assert_eq!(test_against(|_| false).await.0, Loss::None);
        assert_eq!(test_against(|time| time == 0).await.0, Loss::Unclear);
        assert_eq!(test_against(|_| true).await.0, Loss::All);
        let early = test_against(|time| time != 100).await;
        assert_eq!(early, (Loss::Several, 3 * INTERVAL + PROBE_TIMEOUT));
    }

    #[tokio::test(start_paused = true)]
    async fn an_outage_that_begins_or_ends_during_a_test_is_no_loss() {
        for edge in (0..2000).step_by(10) {
            assert_ne!(test_against(|time| time < edge).await.0, Loss::Several, "{edge}");
            assert_ne!(test_against(|time| time > edge).await.0, Loss::Several, "{edge}");
        }
    }
}
