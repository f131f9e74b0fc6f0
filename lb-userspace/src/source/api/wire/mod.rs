//! Decodes the API server's two encodings. The agent prefers protobuf, which is smaller, but some
//! API proxies speak only JSON.
//!
//! `json` and `protobuf` both turn each object into a JSON value for `source::decode`. `schema`
//! tells `protobuf` which fields to read.

mod json;
mod protobuf;
mod schema;
#[cfg(test)]
mod tests;

use serde_json::Value;

use super::error::ApiError;
use crate::{cluster::Kind, source::decode::Decoded};

#[derive(Clone, Copy)]
pub enum Format {
    Json,
    Protobuf,
}

pub struct Page {
    /// The page's objects, each decoded on its own. An unreadable object appears here with its
    /// problems, and does not fail the others.
    pub objects: Vec<Decoded>,
    pub version: String,
    /// The `continue` token for the next page, or `None` on the last page.
    pub next: Option<String>,
    /// Whether the list has a `selfLink`. Kubernetes stopped setting that field in 1.24, so it
    /// marks a list from MetaServer's cache.
    pub has_self_link: bool,
    /// The length of the uncompressed response.
    pub bytes: usize,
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
    /// The event only advances the `resourceVersion`.
    Bookmark,
}

impl Format {
    pub fn page(self, kind: Kind, bytes: &[u8]) -> Result<Page, ApiError> {
        let (metadata, objects) = match self {
            Self::Json => json::list(kind, bytes).map_err(ApiError::unreadable)?,
            Self::Protobuf => protobuf::list(kind, bytes).map_err(ApiError::unreadable)?,
        };
        let version = text(&metadata["resourceVersion"]).unwrap_or_default();
        let has_self_link = text(&metadata["selfLink"]).is_some();
        let next = text(&metadata["continue"]);
        Ok(Page { objects, version, has_self_link, next, bytes: bytes.len() })
    }

    /// Returns the first event in `bytes` and its length, or `None` if that event has not fully
    /// arrived.
    pub fn event(self, kind: Kind, bytes: &[u8]) -> Result<Option<(WatchEvent, usize)>, ApiError> {
        let found = match self {
            Self::Json => json::event(bytes).map_err(ApiError::unreadable)?,
            Self::Protobuf => protobuf::event(kind, bytes).map_err(ApiError::unreadable)?,
        };
        let Some((r#type, object, length)) = found else { return Ok(None) };
        let action = match r#type.as_str() {
            "ADDED" => Action::Add,
            "MODIFIED" => Action::Change,
            "DELETED" => Action::Delete,
            "BOOKMARK" => Action::Bookmark,
            "ERROR" => return Err(ApiError::refused(&object, None, None)),
            _ => return Err(ApiError::unreadable("an event of an unknown type")),
        };
        let version = text(&object["metadata"]["resourceVersion"]);
        Ok(Some((WatchEvent { version, action, object }, length)))
    }

    /// Decodes the `Status` object in an error response. Returns null if the body cannot be
    /// decoded.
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
