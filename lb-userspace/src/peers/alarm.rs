//! The timer of the peers' thread, whose wake-ups are most of what an idle agent costs.
//!
//! tokio's own timers wake the thread twice for a delay of over 64 ms, because they first move to a
//! finer level of its timer wheel. A `timerfd` wakes it once.

use std::{
    io,
    os::fd::OwnedFd,
    time::{Duration, Instant},
};

use rustix::time::{
    Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec, timerfd_create,
    timerfd_settime,
};
use tokio::io::{Interest, unix::AsyncFd};

pub struct Alarm(AsyncFd<OwnedFd>);

impl Alarm {
    #[expect(unsafe_code, reason = "tokio cannot check who owns a descriptor")]
    pub fn new() -> io::Result<Self> {
        let timer = timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC)?;
        // SAFETY: the timer owns its descriptor, and is never swapped for another.
        Ok(Self(unsafe { AsyncFd::register_with_interest(timer, Interest::READABLE) }?))
    }

    /// It is safe to cancel, since each call replaces the timer's earlier setting.
    pub async fn sleep_until(&mut self, due: Instant) -> io::Result<()> {
        // A delay of zero would stop the timer.
        let delay = due.saturating_duration_since(Instant::now()).max(Duration::from_nanos(1));
        let it_value = delay.try_into().map_err(io::Error::other)?;
        let setting = Itimerspec { it_value, it_interval: Timespec::default() };
        timerfd_settime(&self.0, TimerfdTimerFlags::empty(), &setting)?;
        loop {
            // The readiness may be left from an earlier setting, so the clock decides.
            self.0.readable().await?.clear_ready();
            if Instant::now() >= due {
                return Ok(());
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;
    use tokio::time::{sleep, timeout};

    use super::*;

    #[tokio::test]
    async fn an_alarm_rings_for_any_time_and_never_early_after_a_cancelled_sleep() {
        let (mut alarm, delay) = (Alarm::new().unwrap(), Duration::from_millis(5));
        for due in [Instant::now() - delay, Instant::now(), Instant::now() + 4 * delay] {
            _ = alarm.sleep_until(Instant::now() + delay / 5).now_or_never();
            sleep(delay).await;
            timeout(Duration::from_secs(60), alarm.sleep_until(due)).await.unwrap().unwrap();
            assert!(Instant::now() >= due);
        }
    }
}
