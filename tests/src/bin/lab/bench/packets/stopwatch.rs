//! Times work on this thread, leaving out the time that the thread waited for a CPU.

use std::{
    fs,
    time::{Duration, Instant},
};

/// Returns how long `work` ran. The thread's CPU clock would be simpler, but some kernels leave
/// softirqs out of it, and packets are forwarded in softirqs.
pub fn time(work: impl FnOnce()) -> Duration {
    let started = Instant::now();
    let waited = time_on_the_run_queue();
    work();
    let waited = time_on_the_run_queue() - waited;
    started.elapsed().saturating_sub(waited)
}

/// Returns how long this thread has waited for a CPU, or zero if the kernel does not count that.
fn time_on_the_run_queue() -> Duration {
    let counts = fs::read_to_string("/proc/thread-self/schedstat").unwrap_or_default();
    Duration::from_nanos(counts.split(' ').nth(1).map_or(0, |count| count.parse().unwrap()))
}
