//! Waits for conditions by polling, so that scenarios need no fixed sleeps.

use std::{
    fmt::Debug,
    thread,
    time::{Duration, Instant},
};

/// Only a failing run waits this long, so the limit is generous enough for an emulated machine
/// under load. The ARM VMs are several times slower still.
pub const WAIT_TIMEOUT: Duration =
    Duration::from_secs(if cfg!(any(target_arch = "aarch64", target_arch = "arm")) {
        360
    } else {
        90
    });
const POLL_INTERVAL: Duration = Duration::from_millis(10);

/// Polls until `probe` succeeds, or panics with its last error.
#[track_caller]
pub fn eventually<T, E: Debug>(what: &str, probe: impl FnMut() -> Result<T, E>) -> T {
    poll(what, WAIT_TIMEOUT, |_| POLL_INTERVAL, probe)
}

/// Like [`eventually`], but with backoff and a longer timeout, for Kubernetes' own programs, which
/// take minutes under emulation.
#[track_caller]
pub fn eventually_with_backoff<T, E: Debug>(what: &str, probe: impl FnMut() -> Result<T, E>) -> T {
    poll(
        what,
        5 * WAIT_TIMEOUT,
        |waited| (waited / 20).clamp(POLL_INTERVAL, Duration::from_secs(3)),
        probe,
    )
}

#[track_caller]
fn poll<T, E: Debug>(
    what: &str,
    limit: Duration,
    pause: impl Fn(Duration) -> Duration,
    mut probe: impl FnMut() -> Result<T, E>,
) -> T {
    let start = Instant::now();
    loop {
        match probe() {
            Ok(value) => return value,
            Err(last) => assert!(start.elapsed() < limit, "never saw {what}; last: {last:?}"),
        }
        thread::sleep(pause(start.elapsed()));
    }
}

#[track_caller]
pub fn eventually_eq<T: PartialEq<U> + Debug, U: Debug>(mut probe: impl FnMut() -> T, wanted: U) {
    eventually(&format!("{wanted:?}"), || {
        let seen = probe();
        if seen == wanted { Ok(()) } else { Err(seen) }
    });
}
