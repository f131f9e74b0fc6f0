//! A Service's annotations. A bad one is reported, but does not unmake the Service.

use serde_json::Value;

use super::{
    Report,
    fields::{given, one_of},
};
use crate::cluster::{Annotation, BackendHealth, Locality, Severity, Tier};

const LOCALITY: &str = Annotation::Nearside.key();
const OPENYURT_TOPOLOGY: &str = Annotation::OpenYurt.key();
const BACKEND_HEALTH: &str = "nearside/backend-health";
const TRUST: &str = "nearside/trust-local-health";
const OURS: [&str; 3] = [LOCALITY, BACKEND_HEALTH, TRUST];

pub struct Annotations<'a>(&'a Value);

impl<'a> Annotations<'a> {
    /// Reports those that are misplaced or misspelt.
    pub fn of(metadata: &'a Value, report: &mut Report) -> Self {
        let known = OURS.iter().chain(&[OPENYURT_TOPOLOGY]);
        for key in known.filter(|&key| metadata["labels"].get(key).is_some()) {
            let field = format!("metadata.labels.{key}");
            report.add(Severity::Warning, field, "works only as an annotation");
        }
        let annotations = Self(&metadata["annotations"]);
        if annotations.is_unreadable() {
            report.add(Severity::Error, "metadata.annotations", "expected lines of `key: value`");
        }
        let is_ours = |key: &str| key.get(..8).is_some_and(|s| s.eq_ignore_ascii_case("nearside"));
        let keys = annotations.0.as_object().into_iter().flatten().map(|(key, _)| key.as_str());
        for key in keys.filter(|key| is_ours(key) && !OURS.contains(key)) {
            report.add(
                Severity::Warning,
                field(key),
                format!("unknown; there are {}", OURS.join(", ")),
            );
        }
        annotations
    }

    fn is_unreadable(&self) -> bool {
        !self.0.is_object() && !self.0.is_null()
    }

    fn text(&self, key: &str) -> Option<String> {
        match self.0.get(key)? {
            Value::Null => None,
            Value::String(text) => given(Some(text.trim())).map(String::from),
            other => Some(other.to_string()),
        }
    }

    /// A bad one selects nothing.
    pub fn locality(&self, report: &mut Report) -> Option<(Annotation, Locality)> {
        if self.is_unreadable() {
            return Some((
                Annotation::Nearside,
                Locality::only(Tier::Unknown("unreadable".into())),
            ));
        }
        if let Some(locality) = self.text(LOCALITY).and_then(|text| Locality::read(&text)) {
            if let Some(complaint) = locality.complaint() {
                report.add(Severity::Error, field(LOCALITY), complaint);
            }
            return Some((Annotation::Nearside, locality));
        }
        let key = self.text(OPENYURT_TOPOLOGY)?;
        let scopes = [
            ("kubernetes.io/hostname", &Tier::Node),
            ("openyurt.io/nodepool", &Tier::Pool),
            ("kubernetes.io/zone", &Tier::Pool),
        ];
        let tier =
            report.check(field(OPENYURT_TOPOLOGY), one_of(Some(&key.to_lowercase()), &scopes));
        let tier = tier.cloned().unwrap_or_else(|| Tier::Unknown(key.into()));
        Some((Annotation::OpenYurt, Locality::only(tier)))
    }

    /// A bad one counts as absent.
    pub fn health(&self, report: &mut Report) -> BackendHealth {
        let [is_watched, is_trusted] = [BACKEND_HEALTH, TRUST].map(|key| {
            let text = self.text(key)?.to_lowercase();
            report.check(field(key), one_of(Some(&text), &[("true", true), ("false", false)]))
        });
        match (is_watched, is_trusted) {
            (Some(false), Some(true)) => {
                report.add(
                    Severity::Warning,
                    field(TRUST),
                    format!("has no effect while {BACKEND_HEALTH} is false"),
                );
                BackendHealth::Ignored
            }
            (Some(false), _) => BackendHealth::Ignored,
            (_, Some(true)) => BackendHealth::Trusted,
            _ => BackendHealth::Watched,
        }
    }
}

fn field(key: &str) -> String {
    format!("metadata.annotations.{key}")
}
