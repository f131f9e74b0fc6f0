//! Converts Kubernetes' protobuf encoding into the JSON that the server would have sent, so that
//! one decoder serves both encodings and the manifests.

use serde_json::{Map, Value};

use super::schema::{self, Schema, Type};
use crate::{
    cluster::Kind,
    source::decode::{Decoded, decode},
};

type Result<T> = std::result::Result<T, &'static str>;

const MALFORMED: &str = "malformed protobuf";

/// Returns a list's metadata and its decoded objects.
pub fn list(kind: Kind, bytes: &[u8]) -> Result<(Value, Vec<Decoded>)> {
    let mut list = unwrap_envelope(bytes)?;
    let (metadata, mut objects) = (message(schema::LIST_META, bytes_of(1, list)?)?, Vec::new());
    while !list.is_empty() {
        if let (2, Wire::Bytes(item)) = take_field(&mut list)? {
            objects.push(decode(kind, &message(schema::of(kind), item).unwrap_or_default(), None));
        }
    }
    Ok((metadata, objects))
}

/// Returns the type, the object and the length in bytes of the first event, or `None` if that event
/// is incomplete. Each event is preceded by its length, as four big-endian bytes.
pub fn event(kind: Kind, bytes: &[u8]) -> Result<Option<(String, Value, usize)>> {
    let Some((length, rest)) = bytes.split_first_chunk() else { return Ok(None) };
    let Some(frame) = rest.get(..u32::from_be_bytes(*length) as usize) else { return Ok(None) };
    let r#type = text(bytes_of(1, frame)?);
    let schema = if r#type == "ERROR" { schema::STATUS } else { schema::of(kind) };
    let object = object(schema, bytes_of(1, bytes_of(2, frame)?)?)?;
    Ok(Some((r#type, object, length.len() + frame.len())))
}

pub fn object(schema: Schema, bytes: &[u8]) -> Result<Value> {
    message(schema, unwrap_envelope(bytes)?)
}

/// Returns the object inside Kubernetes' envelope, which is the magic number `k8s\0` followed by a
/// `runtime.Unknown` message.
fn unwrap_envelope(bytes: &[u8]) -> Result<&[u8]> {
    let content = bytes_of(2, bytes.strip_prefix(b"k8s\0").ok_or(MALFORMED)?)?;
    if content.is_empty() { Err(MALFORMED) } else { Ok(content) }
}

/// Converts one message. The recursion is only as deep as the schema, so no input can overflow the
/// stack.
fn message(schema: Schema, mut bytes: &[u8]) -> Result<Value> {
    let mut object = Map::new();
    while !bytes.is_empty() {
        let (number, wire) = take_field(&mut bytes)?;
        let Some(&(_, name, r#type)) = schema.iter().find(|field| field.0 == number) else {
            continue;
        };
        match (r#type, wire) {
            (Type::Repeated(item), wire) => {
                if let Value::Array(items) = object.entry(name).or_insert(Value::Array(Vec::new()))
                {
                    items.push(value(*item, wire)?);
                }
            }
            (Type::TextMap, Wire::Bytes(entry)) => {
                let map = object.entry(name).or_insert(Value::Null);
                map[text(bytes_of(1, entry)?)] = text(bytes_of(2, entry)?).into();
            }
            // Kubernetes' protobuf includes unset fields as empty or zero, where its JSON omits
            // them.
            (Type::Text | Type::Time, Wire::Bytes([])) | (Type::Integer, Wire::Number(0)) => {}
            (_, wire) => drop(object.insert(name.into(), value(r#type, wire)?)),
        }
    }
    Ok(object.into())
}

fn value(r#type: Type, wire: Wire) -> Result<Value> {
    Ok(match (r#type, wire) {
        (Type::Text, Wire::Bytes(bytes)) => text(bytes).into(),
        (Type::Integer, Wire::Number(number)) => number.cast_signed().into(),
        (Type::Flag, Wire::Number(number)) => (number != 0).into(),
        (Type::Message(schema), Wire::Bytes(bytes)) => message(schema, bytes)?,
        (Type::Time, Wire::Bytes(bytes)) => {
            let seconds = message(schema::TIME, bytes)?["seconds"].as_i64().unwrap_or(0);
            jiff::Timestamp::from_second(seconds).map_err(|_| MALFORMED)?.to_string().into()
        }
        _ => return Err(MALFORMED),
    })
}

fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into()
}

enum Wire<'a> {
    Number(u64),
    Bytes(&'a [u8]),
    Fixed,
}

/// Returns the bytes of the field with this number, or an empty slice if the message lacks that
/// field.
fn bytes_of(field_number: u64, mut message: &[u8]) -> Result<&[u8]> {
    while !message.is_empty() {
        if let (number, Wire::Bytes(bytes)) = take_field(&mut message)?
            && number == field_number
        {
            return Ok(bytes);
        }
    }
    Ok(&[])
}

fn take_field<'a>(bytes: &mut &'a [u8]) -> Result<(u64, Wire<'a>)> {
    let tag = take_varint(bytes)?;
    let wire = match tag & 7 {
        0 => Some(Wire::Number(take_varint(bytes)?)),
        1 => bytes.split_off(..8).map(|_| Wire::Fixed),
        2 => {
            let length = usize::try_from(take_varint(bytes)?).map_err(|_| MALFORMED)?;
            bytes.split_off(..length).map(Wire::Bytes)
        }
        5 => bytes.split_off(..4).map(|_| Wire::Fixed),
        _ => None,
    };
    Ok((tag >> 3, wire.ok_or(MALFORMED)?))
}

fn take_varint(bytes: &mut &[u8]) -> Result<u64> {
    prost::encoding::decode_varint(bytes).map_err(|_| MALFORMED)
}
