//! Looks into JSON text without building its values, so that a file is decoded one object at a time.

use std::fmt;

use serde::{
    Deserialize, Deserializer,
    de::{Error, SeqAccess, Visitor},
};
use serde_json::value::RawValue;

// An object within these limits takes about 30 MiB to decode. A map costs ten times as much as any
// other value. An EndpointSlice with the 1,000 endpoints that Kubernetes allows is far below them.
const MAX_OBJECT_MIB: usize = 4;
const MAX_VALUES: usize = 100_000;
const MAX_MAPS: usize = 30_000;

/// The fields that say what an object is. They may have any type.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Head<'a> {
    #[serde(borrow)]
    pub api_version: Option<&'a RawValue>,
    pub kind: Option<&'a RawValue>,
    pub metadata: Option<&'a RawValue>,
    pub items: Option<&'a RawValue>,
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
    let (mut values, mut maps, mut is_in_string) = (0, 0, false);
    let mut bytes = object.bytes();
    while let Some(byte) = bytes.next() {
        match byte {
            b'\\' => _ = bytes.next(),
            b'"' => is_in_string = !is_in_string,
            b'{' if !is_in_string => (values, maps) = (values + 1, maps + 1),
            b'[' | b',' if !is_in_string => values += 1,
            _ => {}
        }
    }
    if values > MAX_VALUES || maps > MAX_MAPS {
        return Err(format!("has more than {MAX_VALUES} values or {MAX_MAPS} maps; split it"));
    }
    Ok(())
}
