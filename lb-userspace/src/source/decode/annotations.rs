//! Decodes a Service's annotations, and the weights of slices and Nodes. A bad value is reported,
//! but the object is still used.

use std::{net::IpAddr, sync::Arc};

use serde_json::Value;

use super::{
    Problems,
    fields::{non_empty, one_of, unicast_ip},
};
use crate::{
    cluster::{
        Annotation, BackendHealth, Balance, External, HealthCheck, Indexed, Locality, MAX_TIERS,
        Name, Port, Presence, Severity, Tier, Weight,
    },
    util::names::{is_label_key, label_value},
};

const LOCALITY: &str = Annotation::Nearside.key();
const OPENYURT_TOPOLOGY: &str = Annotation::OpenYurt.key();
const KUBEEDGE_TOPOLOGY: &str = Annotation::KubeEdge.key();
const SUPEREDGE_TOPOLOGY: &str = Annotation::SuperEdge.key();
const BACKEND_HEALTH: &str = "nearside/backend-health";
const TRUST_LOCAL_HEALTH: &str = "nearside/trust-local-health";
const HEALTH_CHECK: &str = "nearside/health-check";
const NEARSIDE_KEYS: [&str; 6] =
    [LOCALITY, Balance::KEY, BACKEND_HEALTH, HEALTH_CHECK, TRUST_LOCAL_HEALTH, External::ADDRESSES];
const SOURCE_RANGES: &str = "service.beta.kubernetes.io/load-balancer-source-ranges";
const PLATFORM_KEYS: [&str; 5] =
    [OPENYURT_TOPOLOGY, KUBEEDGE_TOPOLOGY, SUPEREDGE_TOPOLOGY, Presence::LISTEN, Presence::DISCARD];

pub struct Annotations<'a>(&'a Value);

impl<'a> Annotations<'a> {
    /// Wraps the annotations in `metadata`, and reports those that are misspelt or were written as
    /// labels.
    pub fn of(metadata: &'a Value, report: &mut Problems) -> Self {
        let known = NEARSIDE_KEYS.iter().chain(&PLATFORM_KEYS);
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
        for key in keys.filter(|key| is_ours(key) && !NEARSIDE_KEYS.contains(key)) {
            let why = match key {
                Weight::KEY => "works only on an EndpointSlice, or as a label of a Node".into(),
                _ => format!("unknown; there are {}", NEARSIDE_KEYS.join(", ")),
            };
            report.add(Severity::Warning, field(key), why);
        }
        annotations
    }

    fn is_unreadable(&self) -> bool {
        !self.0.is_object() && !self.0.is_null()
    }

    fn text(&self, key: &str) -> Option<String> {
        match self.0.get(key)? {
            Value::Null => None,
            Value::String(text) => non_empty(Some(text.trim())).map(String::from),
            other => Some(other.to_string()),
        }
    }

    /// Returns the Service's locality and the annotation that set it.
    ///
    /// A bad value of nearside's own annotation selects no endpoints. A bad value of an edge
    /// platform's annotation is ignored, as that platform itself would ignore it.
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
            } else if let Some(remark) = locality.remark() {
                report.add(Severity::Warning, field(LOCALITY), remark);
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

    /// Decodes `nearside/balance`. A bad value counts as absent.
    pub fn balance(&self, report: &mut Problems) -> Balance {
        let text = self.text(Balance::KEY).map(|text| text.to_lowercase());
        let choices = Balance::ALL.map(|balance| (balance.name(), balance));
        report.check(field(Balance::KEY), one_of(text.as_deref(), &choices)).unwrap_or_default()
    }

    /// Decodes OpenYurt's annotations that limit where a Service is served. As in OpenYurt, each
    /// applies only to some types of Service, and an empty list of pools matches no pool.
    pub fn presence(
        &self,
        name: &Name,
        r#type: &str,
        report: &mut Problems,
    ) -> Option<Box<Presence>> {
        let mut applies = |key, types: &[&str]| {
            let (is_set, is_for_type) = (self.0.get(key).is_some(), types.contains(&r#type));
            if is_set && !is_for_type {
                report.add(
                    Severity::Warning,
                    field(key),
                    format!("works only for the type {}", types.join(" or ")),
                );
            }
            is_set && is_for_type
        };
        let has_pools = applies(Presence::LISTEN, &["NodePort", "LoadBalancer"]);
        let is_cloud_only = applies(Presence::DISCARD, &["LoadBalancer"])
            && self.boolean(Presence::DISCARD, report) == Some(true)
            || name.as_str() == Presence::TUNNEL_SERVICE;
        let pools = has_pools.then(|| {
            let text = self.text(Presence::LISTEN).unwrap_or_default();
            let entries = text.split(',').map(str::trim).filter(|entry| !entry.is_empty());
            let mut is_valid = |entry: &str| match entry.strip_prefix('-').unwrap_or(entry) {
                "*" => true,
                name => report.check(field(Presence::LISTEN), label_value(name)).is_some(),
            };
            // One bad entry empties the whole list, because that entry may have been meant to
            // exclude this node's pool.
            entries
                .map(|entry| is_valid(entry).then(|| entry.into()))
                .collect::<Option<_>>()
                .unwrap_or_default()
        });
        (has_pools || is_cloud_only).then(|| Presence { pools, is_cloud_only }.into())
    }

    /// Decodes `nearside/addresses`. An address is reported and left out if it is invalid, or if
    /// none of `cluster_ips` is of its IP family.
    pub fn addresses(&self, cluster_ips: &[IpAddr], report: &mut Problems) -> Indexed<IpAddr> {
        let (text, field) =
            (self.text(External::ADDRESSES).unwrap_or_default(), field(External::ADDRESSES));
        let items =
            text.split(|c: char| c == ',' || c.is_whitespace()).filter(|item| !item.is_empty());
        let ips = items.filter_map(|item| {
            let ip = unicast_ip(item).and_then(|ip| {
                let has_family = cluster_ips.iter().any(|own| own.is_ipv4() == ip.is_ipv4());
                has_family
                    .then_some(ip)
                    .ok_or(format!("the Service has no ClusterIP of the family of {ip}"))
            });
            report.check(&field, ip)
        });
        ips.collect()
    }

    /// The path and the text of the annotation that preceded `loadBalancerSourceRanges`.
    pub fn source_ranges(&self) -> Option<(String, String)> {
        Some((field(SOURCE_RANGES), self.text(SOURCE_RANGES)?))
    }

    fn boolean(&self, key: &str, report: &mut Problems) -> Option<bool> {
        let text = self.text(key)?.to_lowercase();
        report.check(field(key), one_of(Some(&text), &[("true", true), ("false", false)]))
    }

    /// Decodes `nearside/health-check`. A bad value counts as absent, so the probes are inferred.
    pub fn health_check(&self, ports: &[Port], report: &mut Problems) -> Option<Arc<HealthCheck>> {
        let check = HealthCheck::read(&self.text(HEALTH_CHECK)?);
        let check = report.check(field(HEALTH_CHECK), check)?;
        if self.text(BACKEND_HEALTH).is_some_and(|text| text.eq_ignore_ascii_case("false")) {
            let why = format!("has no effect while {BACKEND_HEALTH} is false");
            report.add(Severity::Warning, field(HEALTH_CHECK), why);
        } else if !ports.iter().any(|port| check.fits(port)) {
            let why = "has no effect, since it fits none of the Service's ports";
            report.add(Severity::Warning, field(HEALTH_CHECK), why);
        }
        Some(check.into())
    }

    /// Decodes the two annotations about backend health. A bad value counts as absent.
    pub fn health(&self, report: &mut Problems) -> BackendHealth {
        let [is_watched, is_trusted] =
            [BACKEND_HEALTH, TRUST_LOCAL_HEALTH].map(|key| self.boolean(key, report));
        match (is_watched, is_trusted) {
            (Some(false), Some(true)) => {
                report.add(
                    Severity::Warning,
                    field(TRUST_LOCAL_HEALTH),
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

/// Decodes the weight in a slice's `metadata`. A bad value counts as absent.
pub fn slice_weight(metadata: &Value, report: &mut Problems) -> Weight {
    check_weight_keys(metadata, ("annotations", "an annotation"), report);
    let text = Annotations(&metadata["annotations"]).text(Weight::KEY);
    text.and_then(|text| report.check(field(Weight::KEY), text.parse())).unwrap_or_default()
}

/// Reports what is wrong with the weight in a Node's `metadata`. The label itself is kept with the
/// others.
pub fn check_node_weight(metadata: &Value, report: &mut Problems) {
    check_weight_keys(metadata, ("labels", "a label"), report);
    // Text that is no label value at all has been reported already.
    let text = non_empty(metadata["labels"][Weight::KEY].as_str());
    if let Some(text) = text.filter(|text| label_value(text).is_ok()) {
        report.check(format_args!("metadata.labels.{}", Weight::KEY), text.parse::<Weight>());
    }
}

/// Warns of a weight that is not in the right `place`, or whose key is in the wrong case.
fn check_weight_keys(metadata: &Value, (place, noun): (&str, &str), report: &mut Problems) {
    for part in ["labels", "annotations"] {
        let keys = metadata[part].as_object().into_iter().flat_map(|map| map.keys());
        for key in keys.filter(|key| key.eq_ignore_ascii_case(Weight::KEY)) {
            if part != place || key != Weight::KEY {
                let why = format!("works only as {noun} named {}", Weight::KEY);
                report.add(Severity::Warning, format_args!("metadata.{part}.{key}"), why);
            }
        }
    }
}

/// Parses SuperEdge's JSON list of label keys. An empty list sets no locality, and gives `None`.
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
