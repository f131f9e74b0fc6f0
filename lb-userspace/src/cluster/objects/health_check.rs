//! What a Service says about probing its endpoints: `nearside/health-check`, and its ports'
//! protocols.

use lb_common::Protocol;
use serde::{Deserialize, Serialize};

use super::Port;

const MAX_PATH_LENGTH: usize = 256;
/// The words in a port's name that stand for a protocol which no probe speaks. They are checked
/// first, so that `dns-tls` and `http-grpc` get no probe that their servers would log as an error.
const OTHER_PROTOCOLS: [&str; 10] =
    ["https", "tls", "ssl", "grpc", "h2", "h2c", "http2", "quic", "doh", "dot"];

/// The protocol that a port speaks on top of TCP or UDP.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
pub enum AppProtocol {
    Http,
    Dns,
    Other,
}

impl AppProtocol {
    /// Reads the field `appProtocol`.
    pub fn read(text: &str) -> Option<Self> {
        match text.trim().to_ascii_lowercase().as_str() {
            "" => None,
            "http" | "http/1.1" | "ws" | "kubernetes.io/ws" => Some(Self::Http),
            // IANA's name for DNS is `domain`.
            "dns" | "domain" => Some(Self::Dns),
            _ => Some(Self::Other),
        }
    }
}

impl Port {
    /// The protocol that a word of the name gives, as in `http-metrics` or `udp-dns`.
    pub fn protocol_by_name(&self) -> Option<AppProtocol> {
        let has = |word: &str| self.name.split('-').any(|own| own.eq_ignore_ascii_case(word));
        let known = [("http", AppProtocol::Http), ("dns", AppProtocol::Dns)];
        let mut words =
            OTHER_PROTOCOLS.map(|word| (word, AppProtocol::Other)).into_iter().chain(known);
        words.find(|(word, _)| has(word)).map(|(_, protocol)| protocol)
    }

    /// The protocol that is usual at the port's number.
    pub fn protocol_by_number(&self) -> Option<AppProtocol> {
        match self.number {
            53 => Some(AppProtocol::Dns),
            80 | 8080 => Some(AppProtocol::Http),
            443 | 853 | 8443 => Some(AppProtocol::Other),
            _ => None,
        }
    }

    pub fn likely_protocol(&self) -> Option<AppProtocol> {
        self.app_protocol.or_else(|| self.protocol_by_name()).or(self.protocol_by_number())
    }
}

/// The value of `nearside/health-check`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize)]
pub enum HealthCheck {
    Tcp,
    Dns,
    Http {
        /// The pod's port that answers for all of its ports. Without one, each port is probed
        /// directly.
        port: Option<u16>,
        path: Box<str>,
    },
}

impl HealthCheck {
    pub fn read(text: &str) -> Result<Self, String> {
        let text = text.trim().trim_end_matches(',').trim_end();
        let (kind, rest) = text.split_once(':').unwrap_or((text, ""));
        match (kind.trim_end().to_ascii_lowercase().as_str(), rest.trim_start()) {
            ("tcp", "") => Ok(Self::Tcp),
            ("dns", "") => Ok(Self::Dns),
            ("http", rest) => Self::read_http(rest).map_err(|why| format!("{text:?} {why}")),
            _ => Err(format!("{text:?} is not one of tcp, dns, http:/path, http:PORT/path")),
        }
    }

    fn read_http(text: &str) -> Result<Self, String> {
        if text.starts_with("//") {
            return Err("is a URL; write http:/path or http:PORT/path, with no host".into());
        }
        let (port, path) = text.find('/').map_or((text, "/"), |at| text.split_at(at));
        let port = Some(port.trim_end()).filter(|port| !port.is_empty()).map(|port| {
            let number = port.parse().ok().filter(|&number| number != 0);
            number.ok_or("needs a path that starts with /, after an optional port from 1 to 65535")
        });
        // The path goes into the request line as it is, so it must not be able to end that line.
        if path.len() > MAX_PATH_LENGTH || !path.bytes().all(|byte| byte.is_ascii_graphic()) {
            return Err(format!(
                "needs a path of up to {MAX_PATH_LENGTH} ASCII characters with no spaces; percent-encode the others"
            ));
        }
        Ok(Self::Http { port: port.transpose()?, path: path.into() })
    }

    /// The protocol that the check speaks to the port itself, if it speaks any.
    pub fn protocol(&self) -> Option<AppProtocol> {
        match self {
            Self::Dns => Some(AppProtocol::Dns),
            Self::Http { port: None, .. } => Some(AppProtocol::Http),
            Self::Tcp | Self::Http { .. } => None,
        }
    }

    /// Whether the check could judge this port of the Service.
    pub fn fits(&self, port: &Port) -> bool {
        let is_carried = match self {
            Self::Tcp | Self::Http { port: None, .. } => port.protocol == Protocol::Tcp,
            Self::Dns | Self::Http { .. } => port.protocol != Protocol::Sctp,
        };
        is_carried && self.protocol().zip(port.likely_protocol()).is_none_or(|(a, b)| a == b)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn loosely_typed_checks_are_read_like_clean_ones() {
        let http = |port, path: &str| HealthCheck::Http { port, path: path.into() };
        for (text, check) in [
            (" TCP ", HealthCheck::Tcp),
            ("dns,", HealthCheck::Dns),
            ("http", http(None, "/")),
            ("HTTP : /Ready?full=1", http(None, "/Ready?full=1")),
            ("http:8181", http(Some(8181), "/")),
            ("http: 8181 /a:b", http(Some(8181), "/a:b")),
        ] {
            assert_eq!(HealthCheck::read(text), Ok(check));
        }
    }

    #[test]
    fn a_bad_check_is_quoted_with_its_fault() {
        let long = format!("http:/{}", "a".repeat(MAX_PATH_LENGTH));
        for (text, fault) in [
            ("https:/ready", "is not one of"),
            ("tcp:80", "is not one of"),
            ("http://web/ready", "is a URL"),
            ("http:ready", "starts with /"),
            ("http:0/ready", "1 to 65535"),
            ("http:65536/ready", "1 to 65535"),
            ("http:/a b", "no spaces"),
            ("http:/a\r\nHost:b", "no spaces"),
            ("http:/ü", "ASCII"),
            (&long, "up to 256"),
        ] {
            let message = HealthCheck::read(text).unwrap_err();
            assert!(
                message.starts_with(&format!("{text:?}")) && message.contains(fault),
                "{message}"
            );
        }
    }
}
