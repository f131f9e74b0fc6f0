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
            record.degradation.clients_got_no_answer(now);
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
