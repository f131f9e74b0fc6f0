//! Looks into JSON text without building its values, so that a file is decoded one object at a
//! time.

use std::fmt;

use serde::{
    Deserialize, Deserializer,
    de::{Error, MapAccess, SeqAccess, Visitor},
};
use serde_json::value::RawValue;

// An object within these limits takes about 30 MiB to decode. A map costs ten times as much as any
// other value. An EndpointSlice with the 1,000 endpoints that Kubernetes allows is far below them.
const MAX_OBJECT_MIB: usize = 4;
const MAX_VALUES: usize = 100_000;
const MAX_MAPS: usize = 30_000;
/// serde_json parses the string under this key as further JSON, which would escape the limits.
const NESTED_JSON_KEY: &str = "$serde_json::private::RawValue";

/// The fields that say what an object is. They may have any type.
#[derive(Default)]
pub struct Head<'a> {
    pub api_version: Option<&'a RawValue>,
    pub kind: Option<&'a RawValue>,
    pub metadata: Option<&'a RawValue>,
    pub items: Option<&'a RawValue>,
}

/// This is not derived, because the last of two equal keys must win, as it does in the other
/// fields.
impl<'de> Deserialize<'de> for Head<'de> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self::default())
    }
}

impl<'de> Visitor<'de> for Head<'de> {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut fields: A) -> Result<Self, A::Error> {
        while let Some((key, value)) = fields.next_entry::<String, _>()? {
            match key.as_str() {
                "apiVersion" => self.api_version = value,
                "kind" => self.kind = value,
                "metadata" => self.metadata = value,
                "items" => self.items = value,
                _ => {}
            }
        }
        Ok(self)
    }
}

impl Head<'_> {
    /// Returns the object's namespace and name.
    pub fn name(&self) -> (Option<String>, Option<String>) {
        #[derive(Default, Deserialize)]
        struct Metadata<'a> {
            #[serde(borrow)]
            namespace: Option<&'a RawValue>,
            name: Option<&'a RawValue>,
        }
        let metadata = self.metadata.filter(|json| json.get().starts_with('{'));
        let Metadata { namespace, name } =
            metadata.and_then(|json| serde_json::from_str(json.get()).ok()).unwrap_or_default();
        (text(namespace), text(name))
    }
}

/// Returns the field's value if it is a string.
pub fn text(field: Option<&RawValue>) -> Option<String> {
    serde_json::from_str(field?.get()).ok()
}

/// Calls `read` with each item of a JSON array, and stops at the first error.
pub fn for_each_item(
    array: &str,
    read: impl FnMut(&str) -> Result<(), String>,
) -> Result<(), String> {
    struct Items<F>(F);

    impl<'de, F: FnMut(&str) -> Result<(), String>> Visitor<'de> for Items<F> {
        type Value = ();

        fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
            f.write_str("a list")
        }

        fn visit_seq<A: SeqAccess<'de>>(mut self, mut items: A) -> Result<(), A::Error> {
            while let Some(item) = items.next_element::<&RawValue>()? {
                self.0(item.get()).map_err(A::Error::custom)?;
            }
            Ok(())
        }
    }

    serde_json::Deserializer::from_str(array).deserialize_seq(Items(read)).map_err(cause)
}

/// Returns an error's message without its position, which is not a position in the file.
pub fn cause(error: serde_json::Error) -> String {
    let position = format!(" at line {} column {}", error.line(), error.column());
    error.to_string().trim_end_matches(&position).into()
}

/// Fails if an object would take too much memory to decode.
pub fn check_size(object: &str) -> Result<(), String> {
    if object.len() > MAX_OBJECT_MIB << 20 {
        return Err(format!("larger than {MAX_OBJECT_MIB} MiB"));
    }
    let (mut values, mut maps, mut open_quote) = (0, 0, None);
    let mut bytes = object.bytes().enumerate();
    while let Some((position, byte)) = bytes.next() {
        match (byte, open_quote) {
            (b'\\', _) => _ = bytes.next(),
            (b'"', None) => open_quote = Some(position),
            (b'"', Some(start)) => {
                let string = &object[start..=position];
                if string[1..].starts_with(['$', '\\'])
                    && serde_json::from_str::<String>(string).is_ok_and(|s| s == NESTED_JSON_KEY)
                {
                    return Err(format!("has the reserved key {NESTED_JSON_KEY}"));
                }
                open_quote = None;
            }
            (b'{', None) => (values, maps) = (values + 1, maps + 1),
            (b'[' | b',', None) => values += 1,
            _ => {}
        }
    }
    if values > MAX_VALUES || maps > MAX_MAPS {
        return Err(format!("has more than {MAX_VALUES} values or {MAX_MAPS} maps; split it"));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_last_of_two_equal_keys_wins() {
        let head: Head = serde_json::from_str(r#"{"kind": "A", "x": [], "kind": "B"}"#).unwrap();
        assert_eq!(text(head.kind).as_deref(), Some("B"));
    }

    #[test]
    fn json_cannot_be_hidden_from_the_limits_in_a_string() {
        assert_eq!(check_size(r#"{"$ref": "\"{[", "\n": "$"}"#), Ok(()));
        for key in [NESTED_JSON_KEY.into(), NESTED_JSON_KEY.replace('$', r"\u0024")] {
            assert!(check_size(&format!(r#"{{"a": {{"{key}": "[]"}}}}"#)).is_err(), "{key}");
        }
    }
}
