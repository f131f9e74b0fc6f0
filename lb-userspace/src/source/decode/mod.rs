//! Shrinks Kubernetes objects to the cluster state's types, the same way for both sources.

mod annotations;
mod external;
mod fields;
mod import;
mod node;
mod service;
mod service_cidr;
mod slice;

use std::{fmt::Display, path::Path, sync::Arc};

pub use fields::{api_server_ip, identifier};
use jiff::Timestamp;
use serde::Deserialize;
use serde_json::Value;

use crate::cluster::{Kind, Name, Object, Problem, Severity};

#[derive(Clone, Debug)]
pub struct Decoded {
    /// `None` if even the name is unreadable.
    pub name: Option<Name>,
    /// `None` if the object is broken, or is none of nearside's business.
    pub object: Option<Object>,
    pub problems: Vec<Problem>,
    /// A headless Service, or a slice of one.
    pub is_headless: bool,
    /// Only of an object with problems, for Events about it.
    pub uid: Option<Box<str>>,
    /// When the change of a pod or Service happened that a slice's controller has now written down.
    pub triggered_at: Option<Timestamp>,
}

const TRIGGER_TIME: &str = "endpoints.kubernetes.io/last-change-trigger-time";

pub fn decode(kind: Kind, value: &Value, file: Option<&Arc<Path>>) -> Decoded {
    let mut report = Problems { kind, name: None, file, problems: Vec::new() };
    report.name = fields::object_name(kind, value, &mut report);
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
    let is_headless = match kind {
        Kind::Service => service::is_headless(value),
        Kind::Slice => slice::is_headless(value),
        Kind::Import | Kind::ServiceCidr | Kind::Node => false,
    };
    Decoded { name: report.name, object, problems: report.problems, is_headless, uid, triggered_at }
}

/// Collects one object's problems.
struct Problems<'a> {
    kind: Kind,
    name: Option<Name>,
    file: Option<&'a Arc<Path>>,
    problems: Vec<Problem>,
}

impl Problems<'_> {
    fn add(&mut self, severity: Severity, field: impl Display, message: impl Display) {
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

    /// Reads a part of the object, whose own path is `field`.
    fn read_at<'v, T: Deserialize<'v>>(
        &mut self,
        field: impl Display,
        value: &'v Value,
    ) -> Option<T> {
        let error = match serde_path_to_error::deserialize(value) {
            Ok(fields) => return Some(fields),
            Err(error) => error,
        };
        // The reader is an operator, who has not heard of Rust's types.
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
