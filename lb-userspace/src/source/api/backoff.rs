//! Exponential backoff between failed requests to the API server.

use std::time::Duration;

pub struct Backoff {
    next: Duration,
    max: Duration,
}

impl Backoff {
    /// Starts at one second and grows to 30. Even with the timeout of a lost request added, the
    /// agent then retries within a minute.
    pub fn new() -> Self {
        Self { next: Duration::from_secs(1), max: Duration::from_secs(30) }
    }

    /// Starts at ten seconds and grows to an hour. It suits a request that the server may refuse
    /// for ever, where frequent retries would waste a metered link.
    pub fn slow() -> Self {
        Self { next: Duration::from_secs(10), max: Duration::from_secs(3600) }
    }

    /// Returns the next delay. The delay is jittered, so that agents that lost their server at the
    /// same moment do not all reconnect at the same moment.
    pub fn next_delay(&mut self) -> Duration {
        let limit = self.next;
        self.next = self.max.min(limit * 2);
        limit.mul_f64(0.5 + fastrand::f64() / 2.0)
    }
}
