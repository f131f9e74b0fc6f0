//! The pause between attempts.

use std::time::Duration;

const FIRST: Duration = Duration::from_secs(1);
/// With the time that a lost request takes to fail, this stays under a minute.
const LONGEST: Duration = Duration::from_secs(30);

pub struct Backoff(Duration);

impl Backoff {
    pub fn new() -> Self {
        Self(FIRST)
    }

    /// Jittered, so that a fleet which lost its server together does not come back together.
    pub fn pause(&mut self) -> Duration {
        let most = self.0;
        self.0 = LONGEST.min(most * 2);
        most.mul_f64(0.5 + fastrand::f64() / 2.0)
    }
}
