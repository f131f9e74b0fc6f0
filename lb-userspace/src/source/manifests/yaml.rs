//! Converts YAML documents to JSON text, as Kubernetes does. Text takes a small fraction of the
//! memory that a tree of values would, which matters when one document lists a whole site.

use std::fmt;

use serde::{
    Deserialize, Deserializer, Serialize,
    de::{DeserializeSeed, Error, MapAccess, SeqAccess, Visitor},
};
use serde_saphyr::{NonFiniteFloatPolicy, UserMessageFormatter};

use super::yaml_cost;

/// Calls `read` with the JSON of each document, and stops at the first error.
pub fn for_each_document(
    text: &str,
    mut read: impl FnMut(&str) -> Result<(), String>,
) -> Result<(), String> {
    yaml_cost::check(text)?;
    // The parser's own limits are lifted. `yaml_cost` bounds the same costs, and accepts ordinary
    // files that those limits would refuse.
    let budget = serde_saphyr::budget! {
        max_documents: usize::MAX, max_events: usize::MAX, max_nodes: usize::MAX,
        max_aliases: usize::MAX, max_anchors: usize::MAX, max_merge_keys: usize::MAX,
        enforce_alias_anchor_ratio: false, max_depth: yaml_cost::MAX_DEPTH,
    };
    let options = serde_saphyr::options! {
        budget: budget, with_snippet: false, non_finite_float_policy: NonFiniteFloatPolicy::AsString,
    };
    for document in serde_saphyr::read_with_options(&mut text.as_bytes(), options) {
        let Json(json) = document.map_err(|e| e.render_with_formatter(&UserMessageFormatter))?;
        read(str::from_utf8(&json).map_err(|error| error.to_string())?)?;
    }
    Ok(())
}

struct Json(Vec<u8>);

impl<'de> Deserialize<'de> for Json {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let mut json = Self(Vec::new());
        deserializer.deserialize_any(&mut json)?;
        Ok(json)
    }
}

impl Json {
    fn write<E: Error>(&mut self, value: impl Serialize) -> Result<(), E> {
        serde_json::to_writer(&mut self.0, &value).map_err(E::custom)
    }

    /// Ends a list or a map, in which every item was written with a comma after it.
    fn close(&mut self, bracket: u8) {
        self.0.pop_if(|last| *last == b',');
        self.0.push(bracket);
    }
}

impl<'de> DeserializeSeed<'de> for &mut Json {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<(), D::Error> {
        deserializer.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for &mut Json {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a value that JSON can hold")
    }

    fn visit_unit<E: Error>(self) -> Result<(), E> {
        self.write(())
    }

    fn visit_none<E: Error>(self) -> Result<(), E> {
        self.write(())
    }

    fn visit_bool<E: Error>(self, value: bool) -> Result<(), E> {
        self.write(value)
    }

    fn visit_i64<E: Error>(self, value: i64) -> Result<(), E> {
        self.write(value)
    }

    fn visit_u64<E: Error>(self, value: u64) -> Result<(), E> {
        self.write(value)
    }

    fn visit_f64<E: Error>(self, value: f64) -> Result<(), E> {
        self.write(value)
    }

    fn visit_str<E: Error>(self, value: &str) -> Result<(), E> {
        self.write(value)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<(), A::Error> {
        self.0.push(b'[');
        while items.next_element_seed(&mut *self)?.is_some() {
            self.0.push(b',');
        }
        self.close(b']');
        Ok(())
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<(), A::Error> {
        self.0.push(b'{');
        while let Some(key) = entries.next_key::<String>()? {
            self.write(key)?;
            self.0.push(b':');
            entries.next_value_seed(&mut *self)?;
            self.0.push(b',');
        }
        self.close(b'}');
        Ok(())
    }
}
