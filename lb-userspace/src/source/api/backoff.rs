//! The pause between attempts.

use std::time::Duration;

pub struct Backoff {
    next: Duration,
    longest: Duration,
}

impl Backoff {
    /// With the time that a lost request takes to fail, the longest pause stays under a minute.
    pub fn new() -> Self {
        Self { next: Duration::from_secs(1), longest: Duration::from_secs(30) }
    }

    /// For a request that may be refused for ever, and must not fill a metered link.
    pub fn slow() -> Self {
        Self { next: Duration::from_secs(10), longest: Duration::from_secs(3600) }
    }

    /// Jittered, so that a fleet which lost its server together does not come back together.
    pub fn pause(&mut self) -> Duration {
        let most = self.next;
        self.next = self.longest.min(most * 2);
        most.mul_f64(0.5 + fastrand::f64() / 2.0)
    }
}
