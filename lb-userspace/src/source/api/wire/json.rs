//! Splits the API server's JSON lists and watch streams into single objects.

use serde::Deserialize;
use serde_json::{Deserializer, Result, Value, value::RawValue};

use crate::{
    cluster::Kind,
    source::decode::{Decoded, decode},
};

/// A list response. Its `kind` is not read, because some API proxies misspell it.
#[derive(Deserialize)]
struct List<'a> {
    #[serde(default)]
    metadata: Value,
    #[serde(borrow)]
    items: Option<Vec<&'a RawValue>>,
}

#[derive(Deserialize)]
struct Event<'a> {
    r#type: String,
    #[serde(borrow)]
    object: &'a RawValue,
}

/// Returns a list's metadata and its decoded objects.
pub fn list(kind: Kind, bytes: &[u8]) -> Result<(Value, Vec<Decoded>)> {
    let List { metadata, items } = serde_json::from_slice(bytes)?;
    let objects = items.into_iter().flatten().map(|item| decode(kind, &parse(item), None));
    Ok((metadata, objects.collect()))
}

/// Returns the type, the object and the length in bytes of the first event, or `None` if that event
/// is incomplete.
pub fn event(bytes: &[u8]) -> Result<Option<(String, Value, usize)>> {
    let mut events = Deserializer::from_slice(bytes).into_iter::<Event>();
    match events.next().transpose() {
        Ok(event) => Ok(event.map(|e| (e.r#type, parse(e.object), events.byte_offset()))),
        Err(error) if error.is_eof() => Ok(None),
        Err(error) => Err(error),
    }
}

fn parse(object: &RawValue) -> Value {
    serde_json::from_str(object.get()).unwrap_or_default()
}
