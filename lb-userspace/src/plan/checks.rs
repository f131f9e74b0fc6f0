//! Chooses the probe for a port: by the Service's annotation, or else by what the port seems to
//! speak.

use std::sync::Arc;

use lb_common::Protocol;

use crate::cluster::{AppProtocol, HealthCheck, Port, Service};

/// The probe of a backend's own port. The variants go from the mildest to the strictest.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Check {
    /// A TCP handshake, or an empty datagram.
    #[default]
    Plain,
    /// Only the port's number suggests HTTP, so a request is sent only once its clients have
    /// stalled.
    GuessedHttp,
    Dns,
    Http,
}

impl Check {
    /// Returns the probe for the Service's port `exposed`, which a slice has as `listed`, and the
    /// annotation if that applies to the port.
    pub(super) fn choose(
        service: &Service,
        exposed: &Port,
        listed: &Port,
    ) -> (Self, Option<Arc<HealthCheck>>) {
        let declared =
            service.health_check.clone().filter(|check| applies(check, service, exposed));
        let check = match (declared.as_deref(), Self::infer(exposed, listed)) {
            (None, inferred) => inferred,
            (Some(HealthCheck::Dns), _)
            | (Some(HealthCheck::Http { port: Some(_), .. }), Self::Dns) => Self::Dns,
            (Some(HealthCheck::Http { port: None, .. }), _) => Self::Http,
            (Some(HealthCheck::Tcp | HealthCheck::Http { .. }), _) => Self::Plain,
        };
        (check, declared)
    }

    fn infer(exposed: &Port, listed: &Port) -> Self {
        let stated =
            exposed.app_protocol.or(listed.app_protocol).or_else(|| exposed.protocol_by_name());
        match stated.or(exposed.protocol_by_number()).or(listed.protocol_by_number()) {
            Some(AppProtocol::Dns) => Self::Dns,
            Some(AppProtocol::Http) if exposed.protocol != Protocol::Tcp => Self::Plain,
            Some(AppProtocol::Http) if stated.is_some() => Self::Http,
            Some(AppProtocol::Http) => Self::GuessedHttp,
            Some(AppProtocol::Other) | None => Self::Plain,
        }
    }
}

/// A check of DNS or HTTP is meant for the ports that seem to speak that protocol, if there are
/// any. That keeps it away from a port for metrics beside them.
fn applies(check: &HealthCheck, service: &Service, port: &Port) -> bool {
    let speaks_it = |port: &Port| check.fits(port) && port.likely_protocol() == check.protocol();
    check.fits(port)
        && (check.protocol().is_none() || speaks_it(port) || !service.ports.iter().any(speaks_it))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{cluster::Object, plan::clusters::object};

    /// Reads a port such as `dns-tcp 53 TCP`, with an optional `appProtocol` at its end.
    fn port(text: &str) -> Port {
        let words = Vec::from_iter(text.split(' '));
        Port {
            name: words[0].into(),
            number: words[1].parse().unwrap(),
            protocol: Protocol::ALL.into_iter().find(|known| known.name() == words[2]).unwrap(),
            app_protocol: words.get(3).and_then(|text| AppProtocol::read(text)),
        }
    }

    #[test]
    fn app_protocol_counts_before_the_name_and_the_name_before_the_number() {
        for (exposed, target_port, check) in [
            ("web 81 TCP HTTP", 81, Check::Http),
            ("http 80 TCP kubernetes.io/h2c", 80, Check::Plain),
            ("http-metrics 53 TCP", 53, Check::Http),
            ("httpd 81 TCP", 81, Check::Plain),
            ("https 80 TCP", 80, Check::Plain),
            ("dns-tls 53 TCP", 53, Check::Plain),
            ("udp-dns 5353 UDP", 5353, Check::Dns),
            ("a 53 TCP", 8080, Check::Dns),
            ("a 5353 UDP", 53, Check::Dns),
            ("a 81 TCP", 8080, Check::GuessedHttp),
            ("a 443 TCP", 8080, Check::Plain),
            ("http 80 UDP", 80, Check::Plain),
        ] {
            let listed = Port { number: target_port, ..port(exposed) };
            assert_eq!(Check::infer(&port(exposed), &listed), check, "{exposed}");
        }
    }

    #[test]
    fn an_annotation_applies_to_the_ports_that_it_is_meant_for() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut service = loop {
            if let Object::Service(service) = object(&mut random) {
                break Service::clone(&service);
            }
        };
        let dns = ["dns 53 UDP", "dns-tcp 53 TCP", "metrics 9153 TCP"];
        for (annotation, ports, wanted) in [
            ("dns", dns, "Dns! Dns! Plain"),
            ("tcp", dns, "Dns Plain! Plain!"),
            ("http:/ready", dns, "Dns Dns Http!"),
            ("http:8181/ready", dns, "Dns! Dns! Plain!"),
            ("http:/", ["a 80 TCP", "b 81 TCP", "c 80 UDP"], "Http! Plain Plain"),
            ("http:/", ["a 81 TCP", "b 443 TCP", "c 80 UDP"], "Http! Plain Plain"),
            ("dns", ["a 1 UDP", "b 1 TCP", "c 1 SCTP"], "Dns! Dns! Plain"),
        ] {
            service.ports = ports.into_iter().map(port).collect();
            service.health_check = Some(HealthCheck::read(annotation).unwrap().into());
            let chosen = service.ports.iter().map(|port| {
                let (check, declared) = Check::choose(&service, port, port);
                format!("{check:?}{}", if declared.is_some() { "!" } else { "" })
            });
            assert_eq!(Vec::from_iter(chosen).join(" "), wanted, "{annotation}");
        }
    }
}
