//! Decodes Kubernetes objects into the cluster state's compact types. Objects from the API server
//! and from manifests take the same path.
//!
//! [`decode`] calls one file for each kind of object. `annotations` and `external` decode parts of
//! a Service, `pool` decodes what concerns a pool's addresses, and `fields` has what several kinds
//! share. Each of them records what is wrong in [`Problems`], with the path of the field.

mod annotations;
mod external;
mod fields;
mod import;
mod node;
mod pool;
mod service;
mod service_cidr;
mod slice;

use std::{fmt::Display, path::Path, sync::Arc};

pub use fields::api_server_ip;
use jiff::Timestamp;
use serde::Deserialize;
use serde_json::Value;

use crate::cluster::{Kind, Name, Object, Problem, Severity};

#[derive(Clone, Debug)]
pub struct Decoded {
    /// The object's name, or `None` if even the name is unreadable.
    pub name: Option<Name>,
    /// The decoded object, or `None` if it is invalid or is one that nearside does not serve, such
    /// as an ExternalName Service.
    pub object: Option<Object>,
    pub problems: Vec<Problem>,
    /// The object's `resourceVersion`, if that is a number.
    pub version: Option<u64>,
    /// Whether the object is a headless Service or a slice of one.
    pub is_headless: bool,
    /// Whether the object is a headless Service with a `targetPort` that differs from its port.
    pub maps_a_port: bool,
    /// The object's UID, which an Event about it needs. It is kept only if there are problems.
    pub uid: Option<Box<str>>,
    /// The time of the pod or Service change that caused this version of a slice, from the
    /// annotation that the EndpointSlice controller sets.
    pub triggered_at: Option<Timestamp>,
}

const TRIGGER_TIME: &str = "endpoints.kubernetes.io/last-change-trigger-time";
/// An object can have a problem in each of thousands of items, and only the first few are listed.
const MAX_PROBLEMS: usize = 64;

/// Decodes one object. `file` is the manifest that it came from, or `None` if it came from the API
/// server.
pub fn decode(kind: Kind, value: &Value, file: Option<&Arc<Path>>) -> Decoded {
    let mut report = Problems { kind, name: None, file, problems: Vec::new() };
    report.name = fields::qualified_name(kind, value, &mut report);
    let object = report.name.clone().and_then(|name| match kind {
        Kind::Service => service::decode(name, value, &mut report),
        Kind::Import => import::decode(name, value, &mut report),
        Kind::ServiceCidr => service_cidr::decode(name, value, &mut report),
        Kind::Slice => slice::decode(name, value, &mut report),
        Kind::Node => node::decode(name, value, &mut report),
    });
    let metadata = &value["metadata"];
    let uid = metadata["uid"].as_str().filter(|_| !report.problems.is_empty()).map(Box::from);
    let triggered_at = metadata["annotations"][TRIGGER_TIME].as_str().and_then(|t| t.parse().ok());
    let version = metadata["resourceVersion"].as_str().and_then(|text| text.parse().ok());
    let is_headless = match kind {
        Kind::Service => service::is_headless(value),
        Kind::Slice => slice::is_headless(value),
        Kind::Import | Kind::ServiceCidr | Kind::Node => false,
    };
    let maps_a_port = is_headless && service::maps_a_port(value);
    let Problems { name, problems, .. } = report;
    Decoded { name, object, problems, version, is_headless, maps_a_port, uid, triggered_at }
}

/// Collects the problems that are found while one object is decoded.
struct Problems<'a> {
    kind: Kind,
    name: Option<Name>,
    file: Option<&'a Arc<Path>>,
    problems: Vec<Problem>,
}

impl Problems<'_> {
    fn add(&mut self, severity: Severity, field: impl Display, message: impl Display) {
        if let Some(last) = self.problems.get_mut(MAX_PROBLEMS) {
            (last.field, last.message) = (None, "has more problems, which are not listed".into());
            if severity == Severity::Error {
                last.severity = severity;
            }
            return;
        }
        let object = match &self.name {
            Some(name) => format!("{} {name}", self.kind.name()),
            None => self.kind.name().into(),
        };
        self.problems.push(Problem {
            severity,
            file: self.file.cloned(),
            object: Some(object),
            field: Some(field.to_string()),
            message: message.to_string(),
        });
    }

    fn fail<T>(&mut self, field: impl Display, message: impl Display) -> Option<T> {
        self.add(Severity::Error, field, message);
        None
    }

    fn check<T>(&mut self, field: impl Display, result: Result<T, String>) -> Option<T> {
        result.map_or_else(|message| self.fail(field, message), Some)
    }

    fn read<'v, T: Deserialize<'v>>(&mut self, value: &'v Value) -> Option<T> {
        self.read_at("", value)
    }

    /// Deserializes the part of the object that is at the path `field`, and reports an error with
    /// the full path of the bad value.
    fn read_at<'v, T: Deserialize<'v>>(
        &mut self,
        field: impl Display,
        value: &'v Value,
    ) -> Option<T> {
        let error = match serde_path_to_error::deserialize(value) {
            Ok(fields) => return Some(fields),
            Err(error) => error,
        };
        // serde's messages name Rust types, which mean nothing to an operator.
        let message = error.inner().to_string();
        let message = match message.split_once(", expected ") {
            Some((found, "a borrowed string")) => format!("{found}, expected text in quotes"),
            Some((found, "i64")) => format!("{found}, expected a whole number"),
            Some((found, rest)) if rest.starts_with("struct ") => {
                format!("{found}, expected a map")
            }
            _ => message,
        };
        self.fail(format!("{field}.{}", error.path()).trim_matches('.'), message)
    }
}
