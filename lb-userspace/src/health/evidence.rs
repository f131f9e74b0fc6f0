//! Decides what each of the kernel's reports proves about a backend.

use lb_common::HealthEventKind;
use tokio::time::Instant;

use super::{dial::Layer, record::Health};
use crate::plan::Check;

/// Applies a report to the backend's record. Returns true if a client has overruled a probe.
pub fn weigh(record: &mut Health, kind: HealthEventKind, now: Instant) -> bool {
    use HealthEventKind::{
        Answered, Lossy, Refused, Requested, Served, ServerError, Shedding, Silent, Stalled,
    };
    let target = &record.target;
    match kind {
        Answered if target.is_tcp() => return record.client_succeeded(Layer::Transport),
        Answered | Served => {
            record.has_answered = true;
            record.silence.end_with_an_answer();
            record.degradation.client_got_an_answer(now);
            return record.client_succeeded(Layer::Application);
        }
        Refused => record.client_failed(Layer::Transport, now),
        Silent if target.is_tcp() => record.client_failed(Layer::Transport, now),
        Silent | Stalled if target.check != Check::Plain => {
            record.client_failed(Layer::Application, now)
        }
        // Some servers, such as collectors of logs or metrics, never answer. Their silence is no
        // failure, and must not cause a stream of probes.
        Silent | Stalled if !record.has_answered => {}
        Silent | Stalled => {
            // A handshake would only repeat what the stalled clients have shown.
            let needs_a_probe = match kind {
                Silent => record.silence.needs_a_probe(),
                _ => target.health_page().is_some(),
            };
            if needs_a_probe {
                record.client_failed(Layer::Application, now);
            }
            if !record.is_ejected() {
                record.degradation.clients_got_no_answer(now);
            }
        }
        ServerError | Shedding => {
            if target.health_page().is_some() || target.is_strict() && target.check == Check::Http {
                record.client_failed(Layer::Status, now);
            }
            if kind == Shedding {
                record.degradation.clients_were_turned_away(now);
            }
        }
        Lossy if !record.is_ejected() => record.degradation.clients_lost_requests(now),
        Lossy | Requested => {}
    }
    false
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use lb_common::{Address, Protocol};

    use super::*;
    use crate::{
        health::dial::{Reply, Request},
        plan::Target,
    };

    #[test]
    fn a_silence_that_ends_in_an_ejection_leaves_no_degradation_and_no_probation() {
        let address = Address::new([10, 0, 0, 1].into(), 514, Protocol::Udp);
        let mut record = Health::new(Target { address, is_local: true, ..Target::default() });
        let now = Instant::now();
        let stay_silent = |record: &mut Health| {
            (0..5).for_each(|_| _ = weigh(record, HealthEventKind::Silent, now));
        };
        weigh(&mut record, HealthEventKind::Answered, now);
        stay_silent(&mut record);
        assert!(record.is_degraded());

        let probe = record.advance(now).unwrap();
        record.probe_ended(probe.number, Request::Datagram.ended(Reply::Unreachable), now);
        record.advance(now);
        assert!(record.is_ejected());
        // An ejected backend still has clients if all others are ejected too.
        stay_silent(&mut record);

        let later = now + Duration::from_secs(1);
        let probe = record.advance(later).unwrap();
        record.probe_ended(probe.number, Request::Datagram.ended(Reply::Answers), later);
        assert!(!record.is_ejected() && !record.is_degraded());
        weigh(&mut record, HealthEventKind::Answered, later);
        assert!(!record.is_on_probation());
    }
}
