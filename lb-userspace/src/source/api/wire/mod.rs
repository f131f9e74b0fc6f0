//! The API server's two encodings. Protobuf is the smaller; some proxies speak only JSON.

mod json;
mod protobuf;
mod schema;
#[cfg(test)]
mod tests;

use serde_json::Value;

use super::fault::Fault;
use crate::{cluster::Kind, source::decode::Decoded};

#[derive(Clone, Copy)]
pub enum Format {
    Json,
    Protobuf,
}

pub struct Page {
    /// Shrunk one by one. An unreadable object is among them as a problem, and fails no other.
    pub objects: Vec<Decoded>,
    pub version: String,
    /// The token for the next page.
    pub next: Option<String>,
    /// Only a list from MetaServer's own store has one, as Kubernetes 1.24 has dropped the field.
    pub has_self_link: bool,
}

pub struct WatchEvent {
    pub version: Option<String>,
    pub action: Action,
    pub object: Value,
}

pub enum Action {
    Add,
    Change,
    Delete,
    /// A bookmark.
    None,
}

impl Format {
    pub fn page(self, kind: Kind, bytes: &[u8]) -> Result<Page, Fault> {
        let (metadata, objects) = match self {
            Self::Json => json::list(kind, bytes).map_err(Fault::unreadable)?,
            Self::Protobuf => protobuf::list(kind, bytes).map_err(Fault::unreadable)?,
        };
        let version = text(&metadata["resourceVersion"]).unwrap_or_default();
        let has_self_link = text(&metadata["selfLink"]).is_some();
        Ok(Page { objects, version, has_self_link, next: text(&metadata["continue"]) })
    }

    /// The first event in `bytes` and its length, or `None` if it has not all arrived.
    pub fn event(self, kind: Kind, bytes: &[u8]) -> Result<Option<(WatchEvent, usize)>, Fault> {
        let found = match self {
            Self::Json => json::event(bytes).map_err(Fault::unreadable)?,
            Self::Protobuf => protobuf::event(kind, bytes).map_err(Fault::unreadable)?,
        };
        let Some((r#type, object, length)) = found else { return Ok(None) };
        let action = match r#type.as_str() {
            "ADDED" => Action::Add,
            "MODIFIED" => Action::Change,
            "DELETED" => Action::Delete,
            "BOOKMARK" => Action::None,
            "ERROR" => return Err(Fault::refused(&object, None, None)),
            _ => return Err(Fault::unreadable("an event of no known type")),
        };
        let version = text(&object["metadata"]["resourceVersion"]);
        Ok(Some((WatchEvent { version, action, object }, length)))
    }

    /// The body of a refusal, or null if it is no `Status`.
    pub fn status(self, bytes: &[u8]) -> Value {
        match self {
            Self::Json => serde_json::from_slice(bytes).unwrap_or_default(),
            Self::Protobuf => protobuf::object(schema::STATUS, bytes).unwrap_or_default(),
        }
    }
}

fn text(value: &Value) -> Option<String> {
    value.as_str().filter(|text| !text.is_empty()).map(String::from)
}
