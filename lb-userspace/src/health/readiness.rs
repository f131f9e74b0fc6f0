//! Tells whether anything reports the readiness of this node's pods. If nothing does, the agent
//! probes them itself.

use std::time::Duration;

use tokio::time::Instant;

use crate::source::Update;

/// How long a new agent waits for its first list before it treats the API server as unreachable.
const FIRST_LIST_TIMEOUT: Duration = Duration::from_secs(5);
/// On a working link, the source confirms its data at least every 48 s.
const MAX_DATA_AGE: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Readiness {
    /// The kubelet's verdicts arrive in the EndpointSlices.
    Reported,
    /// They may never arrive: the source is a folder of manifests, or an API proxy's cache.
    Unconfirmed,
    /// The API server cannot be reached.
    Interrupted,
}

pub enum Source {
    Manifests,
    Api {
        /// When the source is taken to have failed, unless it confirms its data again.
        trusted_until: Instant,
        failed_at: Option<Instant>,
        from_api_server: bool,
    },
}

impl Source {
    pub fn new(is_api: bool, now: Instant) -> Self {
        match is_api {
            true => Self::Api {
                trusted_until: now + FIRST_LIST_TIMEOUT,
                failed_at: None,
                from_api_server: true,
            },
            false => Self::Manifests,
        }
    }

    pub fn note(&mut self, update: &Update, now: Instant) {
        let Self::Api { trusted_until, failed_at, from_api_server } = self else { return };
        match *update {
            Update::Failure(_) => *failed_at = Some(now),
            Update::Current { moment, from_api_server: is_first_hand } => {
                let moment = Instant::from(moment);
                (*trusted_until, *from_api_server) = (moment + MAX_DATA_AGE, is_first_hand);
                failed_at.take_if(|failed_at| *failed_at <= moment);
            }
            _ => {}
        }
    }

    /// Returns the readiness, and when it changes if no update comes.
    pub fn readiness(&self, now: Instant) -> (Readiness, Option<Instant>) {
        match *self {
            Self::Api { failed_at: Some(_), .. } => (Readiness::Interrupted, None),
            Self::Manifests | Self::Api { from_api_server: false, .. } => {
                (Readiness::Unconfirmed, None)
            }
            Self::Api { trusted_until, .. } if trusted_until <= now => {
                (Readiness::Interrupted, None)
            }
            Self::Api { trusted_until, .. } => (Readiness::Reported, Some(trusted_until)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::{Readiness::*, *};

    #[test]
    fn only_fresh_word_from_an_api_server_counts_as_reported() {
        let start = Instant::now();
        let at = |seconds| start + Duration::from_secs(seconds);
        let current = |seconds, from_api_server| {
            Some(Update::Current { moment: at(seconds).into_std(), from_api_server })
        };
        let mut source = Source::new(true, start);
        for (seconds, update, readiness) in [
            (4, None, Reported),
            (5, None, Interrupted),
            (6, current(6, true), Reported),
            (20, Some(Update::Failure(anyhow::anyhow!("refused"))), Interrupted),
            (21, current(19, true), Interrupted),
            (30, current(30, true), Reported),
            (90, None, Interrupted),
            (91, current(91, false), Unconfirmed),
            (500, None, Unconfirmed),
            (501, current(501, true), Reported),
        ] {
            update.inspect(|update| source.note(update, at(seconds)));
            assert_eq!(source.readiness(at(seconds)).0, readiness, "after {seconds} s");
        }
        assert_eq!(Source::new(false, start).readiness(start), (Unconfirmed, None));
    }
}
