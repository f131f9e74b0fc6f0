//! Finds out whether a backend loses requests, with a series of probes of which none is sent twice.

use std::time::Duration;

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
/// This ends before TCP would resend a lost SYN.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_millis(900);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Loss {
    None,
    /// One lost probe may be chance.
    OneProbe,
    Several,
    /// The backend is down, ignores probes or is behind a network policy.
    All,
}

pub async fn run(target: &Target) -> Loss {
    let address = target.address.socket_addr();
    count(|| async move {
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
    })
    .await
}

/// Returns as soon as the result is certain.
async fn count<F: Future<Output = bool>>(is_answered: impl Fn() -> F) -> Loss {
    let is_answered = &is_answered;
    let mut probes = FuturesUnordered::from_iter((0..PROBES).map(|number| async move {
        sleep(INTERVAL * number).await;
        is_answered().await
    }));
    let (mut answered, mut lost) = (0, 0);
    while (answered == 0 || lost < 2)
        && let Some(has_answer) = probes.next().await
    {
        *if has_answer { &mut answered } else { &mut lost } += 1;
    }
    match lost {
        0 => Loss::None,
        1 => Loss::OneProbe,
        PROBES => Loss::All,
        _ => Loss::Several,
    }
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
        assert_eq!(test_against(|time| time == 0).await.0, Loss::OneProbe);
        assert_eq!(test_against(|_| true).await.0, Loss::All);
        let early = test_against(|time| time != 100).await;
        assert_eq!(early, (Loss::Several, INTERVAL + PROBE_TIMEOUT));
    }
}
