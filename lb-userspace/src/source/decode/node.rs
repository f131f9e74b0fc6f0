use std::{collections::BTreeMap, sync::Arc};

use serde::Deserialize;
use serde_json::Value;

use super::{
    Report,
    fields::{WithMetadata, given, label_value},
};
use crate::cluster::{Name, Node, Object};

#[derive(Deserialize)]
struct Metadata<'a> {
    #[serde(borrow)]
    labels: Option<BTreeMap<&'a str, Option<&'a str>>>,
}

pub fn decode(name: Name, value: &Value, report: &mut Report) -> Option<Object> {
    let metadata: Metadata = report.read::<WithMetadata<_>>(value)?.metadata?;
    let labels = metadata.labels.into_iter().flatten();
    let labels = labels.filter_map(|(key, value)| {
        let value =
            report.check(format_args!("metadata.labels.{key}"), label_value(given(value)?))?;
        Some((key.into(), value.into()))
    });
    Some(Object::Node(Arc::new(Node { name, labels: labels.collect() })))
}
