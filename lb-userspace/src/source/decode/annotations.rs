//! A Service's annotations. A bad one is reported, but does not unmake the Service.

use std::net::IpAddr;

use serde_json::Value;

use super::{
    Problems,
    fields::{given, label_value, one_of, unicast_ip},
};
use crate::cluster::{
    Annotation, BackendHealth, External, Locality, MAX_TIERS, Name, Presence, Severity, Tier,
};
use crate::util::names::is_label_key;

const LOCALITY: &str = Annotation::Nearside.key();
const OPENYURT_TOPOLOGY: &str = Annotation::OpenYurt.key();
const KUBEEDGE_TOPOLOGY: &str = Annotation::KubeEdge.key();
const SUPEREDGE_TOPOLOGY: &str = Annotation::SuperEdge.key();
const BACKEND_HEALTH: &str = "nearside/backend-health";
const TRUST: &str = "nearside/trust-local-health";
const OURS: [&str; 4] = [LOCALITY, BACKEND_HEALTH, TRUST, External::ADDRESSES];
const MAX_ADDRESSES: usize = 1000;
const PLATFORMS: [&str; 5] =
    [OPENYURT_TOPOLOGY, KUBEEDGE_TOPOLOGY, SUPEREDGE_TOPOLOGY, Presence::LISTEN, Presence::DISCARD];

pub struct Annotations<'a>(&'a Value);

impl<'a> Annotations<'a> {
    /// Received those that are misplaced or misspelt.
    pub fn of(metadata: &'a Value, report: &mut Problems) -> Self {
        let known = OURS.iter().chain(&PLATFORMS);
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

    /// A bad one of ours selects nothing. A platform's is passed over, as that platform does.
    pub fn locality(&self, report: &mut Problems) -> Option<(Annotation, Locality)> {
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
        let openyurt = [
            ("kubernetes.io/hostname", &Tier::Node),
            ("openyurt.io/nodepool", &Tier::Pool),
            ("kubernetes.io/zone", &Tier::Pool),
        ];
        let kubeedge = [("range-nodegroup", &Tier::NodeGroup)];
        [Annotation::OpenYurt, Annotation::KubeEdge, Annotation::SuperEdge].into_iter().find_map(
            |annotation| {
                let text = self.text(annotation.key())?;
                let named = |scopes: &[(&str, &Tier)]| {
                    one_of(Some(&text.to_lowercase()), scopes).cloned().map(Some)
                };
                let tier = match annotation {
                    Annotation::SuperEdge => any_label(&text),
                    Annotation::KubeEdge => named(&kubeedge),
                    _ => named(&openyurt),
                };
                let tier = tier.map_err(|why| format!("{why}, so it is ignored"));
                Some((annotation, Locality::only(report.check(field(annotation.key()), tier)??)))
            },
        )
    }

    /// As in OpenYurt, each is for some types of Service only, and an empty list of pools names none.
    pub fn presence(
        &self,
        name: &Name,
        r#type: &str,
        report: &mut Problems,
    ) -> Option<Box<Presence>> {
        let mut applies = |key, types: &[&str]| {
            let (is_set, is_for_it) = (self.0.get(key).is_some(), types.contains(&r#type));
            if is_set && !is_for_it {
                report.add(
                    Severity::Warning,
                    field(key),
                    format!("works only for the type {}", types.join(" or ")),
                );
            }
            is_set && is_for_it
        };
        let has_pools = applies(Presence::LISTEN, &["NodePort", "LoadBalancer"]);
        let is_cloud_only = applies(Presence::DISCARD, &["LoadBalancer"])
            && self.switch(Presence::DISCARD, report) == Some(true)
            || name.as_str() == Presence::TUNNEL_SERVICE;
        let pools = has_pools.then(|| {
            let text = self.text(Presence::LISTEN).unwrap_or_default();
            let entries = text.split(',').map(str::trim).filter(|entry| !entry.is_empty());
            let mut is_valid = |entry: &str| match entry.strip_prefix('-').unwrap_or(entry) {
                "*" => true,
                name => report.check(field(Presence::LISTEN), label_value(name)).is_some(),
            };
            // Any bad entry may have been meant to bar this pool.
            entries
                .map(|entry| is_valid(entry).then(|| entry.into()))
                .collect::<Option<_>>()
                .unwrap_or_default()
        });
        (has_pools || is_cloud_only).then(|| Presence { pools, is_cloud_only }.into())
    }

    /// A bad one is left out. Each must be in the family of one of `cluster_ips`.
    pub fn addresses(&self, cluster_ips: &[IpAddr], report: &mut Problems) -> Box<[IpAddr]> {
        let (text, field) =
            (self.text(External::ADDRESSES).unwrap_or_default(), field(External::ADDRESSES));
        let mut words =
            text.split(|c: char| c == ',' || c.is_whitespace()).filter(|word| !word.is_empty());
        let ips = words.by_ref().take(MAX_ADDRESSES).filter_map(|word| {
            let ip = unicast_ip(word).and_then(|ip| {
                let has_family = cluster_ips.iter().any(|own| own.is_ipv4() == ip.is_ipv4());
                has_family
                    .then_some(ip)
                    .ok_or(format!("the Service has no ClusterIP of the family of {ip}"))
            });
            report.check(&field, ip)
        });
        let ips = ips.collect();
        if words.next().is_some() {
            report.add(Severity::Error, field, format!("only the first {MAX_ADDRESSES} are used"));
        }
        ips
    }

    fn switch(&self, key: &str, report: &mut Problems) -> Option<bool> {
        let text = self.text(key)?.to_lowercase();
        report.check(field(key), one_of(Some(&text), &[("true", true), ("false", false)]))
    }

    /// A bad one counts as absent.
    pub fn health(&self, report: &mut Problems) -> BackendHealth {
        let [is_watched, is_trusted] = [BACKEND_HEALTH, TRUST].map(|key| self.switch(key, report));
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

/// `None` for an empty list, which asks for nothing.
fn any_label(text: &str) -> Result<Option<Tier>, String> {
    let keys = serde_json::from_str::<Box<[Box<str>]>>(text).ok();
    let keys =
        keys.filter(|keys| keys.len() <= MAX_TIERS && keys.iter().all(|key| is_label_key(key)));
    let keys = keys.ok_or(format!(
        "expected a JSON list of up to {MAX_TIERS} label keys, such as '[\"zone\"]'"
    ))?;
    Ok((!keys.is_empty()).then_some(Tier::AnyLabel(keys)))
}

fn field(key: &str) -> String {
    format!("metadata.annotations.{key}")
}
