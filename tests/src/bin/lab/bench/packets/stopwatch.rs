//! Times work on this thread, without the time for which others had its processor.

use std::{
    fs,
    time::{Duration, Instant},
};

/// The thread's CPU clock would be simpler, but some kernels leave soft interrupts out of it, and
/// those are where packets are forwarded.
pub fn time(work: impl FnOnce()) -> Duration {
    let started = Instant::now();
    let waited = time_on_the_run_queue();
    work();
    let waited = time_on_the_run_queue() - waited;
    started.elapsed().saturating_sub(waited)
}

/// Zero on a kernel that does not count it.
fn time_on_the_run_queue() -> Duration {
    let counts = fs::read_to_string("/proc/thread-self/schedstat").unwrap_or_default();
    Duration::from_nanos(counts.split(' ').nth(1).map_or(0, |count| count.parse().unwrap()))
}
