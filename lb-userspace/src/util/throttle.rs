//! Keeps a thread that reacts to outside events from taking more than a fifth of a core.

use std::time::{Duration, Instant};

use rustix::time::{ClockId, clock_gettime};

const TIME_PER_WORK: u32 = 5;
/// A thread may save up this much of its unused time, so that a short burst of work, as when a pod
/// starts, causes no pause.
const MAX_SAVED_TIME: Duration = Duration::from_secs(5);

/// Only CPU time counts as work. The kernel's network locks are busiest while pods start, and a
/// thread that has waited for them must not then pause and miss those pods.
pub struct Throttle {
    saved: Duration,
    saves_from: Instant,
    work_paid_for: Duration,
}

impl Throttle {
    /// Call it on the thread that is to be throttled.
    pub fn for_this_thread() -> Self {
        Self { saved: MAX_SAVED_TIME, saves_from: Instant::now(), work_paid_for: cpu_time() }
    }

    /// Returns how long the thread must pause to stay within its share of a core, given the CPU
    /// time that it has used since the last call.
    pub fn next_pause(&mut self) -> Duration {
        self.pause_for(cpu_time(), Instant::now())
    }

    fn pause_for(&mut self, all_work: Duration, now: Instant) -> Duration {
        let cost = TIME_PER_WORK * all_work.saturating_sub(self.work_paid_for);
        let saved = MAX_SAVED_TIME.min(self.saved + now.saturating_duration_since(self.saves_from));
        let pause = cost.saturating_sub(saved);
        *self = Self {
            saved: saved.saturating_sub(cost),
            saves_from: now + pause,
            work_paid_for: all_work,
        };
        pause
    }
}

fn cpu_time() -> Duration {
    clock_gettime(ClockId::ThreadCPUTime).try_into().unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    const STEP: Duration = Duration::from_millis(100);

    /// Returns the pauses after 50 steps of work, each of which also waits for `wait`.
    fn pauses(wait: Duration) -> Vec<Duration> {
        let mut throttle = Throttle::for_this_thread();
        let (mut all_work, mut now) = (throttle.work_paid_for, throttle.saves_from);
        let step = |_| {
            (all_work, now) = (all_work + STEP, now + STEP + wait);
            let pause = throttle.pause_for(all_work, now);
            now += pause;
            pause
        };
        (0..50).map(step).collect()
    }

    #[test]
    fn a_burst_of_work_sees_no_pause_and_constant_work_gets_a_fifth_of_the_time() {
        let pauses = pauses(Duration::ZERO);
        assert_eq!(pauses[..10], [Duration::ZERO; 10]);
        assert_eq!(pauses[20..], [4 * STEP; 30]);
    }

    #[test]
    fn time_spent_waiting_causes_no_pause() {
        assert_eq!(pauses(Duration::from_secs(10)), [Duration::ZERO; 50]);
    }
}
