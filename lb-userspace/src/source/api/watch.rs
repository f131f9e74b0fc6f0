//! One watch, whose objects are shrunk while the response is being parsed.

use std::borrow::Cow;

use futures::{StreamExt, TryStreamExt, stream::BoxStream};
use kube::{
    Api, Client, Resource,
    api::ObjectMeta,
    core::DynamicResourceScope,
    runtime::{WatchStreamExt, watcher},
};
use serde::{Deserialize, Deserializer};
use serde_json::Value;

use crate::{
    cluster::Kind,
    source::decode::{Decoded, decode},
};

/// Bounds the memory that a list needs beyond what it leaves behind.
const PAGE_SIZE: u32 = 250;

pub type Event = watcher::Event<Decoded>;

/// Lists, then watches; after an error it backs off and resumes, so it never ends.
pub fn watch(
    client: &Client,
    kind: Kind,
    config: watcher::Config,
) -> BoxStream<'static, watcher::Result<Event>> {
    let (client, config) = (client.clone(), config.page_size(PAGE_SIZE));
    match kind {
        Kind::Service => watch_kind::<{ Kind::Service as usize }>(client, config),
        Kind::Slice => watch_kind::<{ Kind::Slice as usize }>(client, config),
        Kind::Node => watch_kind::<{ Kind::Node as usize }>(client, config),
    }
}

fn watch_kind<const KIND: usize>(
    client: Client,
    config: watcher::Config,
) -> BoxStream<'static, watcher::Result<Event>> {
    use watcher::Event::{Apply, Delete, Init, InitApply, InitDone};
    let events = watcher(Api::<Shrunk<KIND>>::all(client), config).default_backoff();
    let events = events.map_ok(|event| match event {
        Init => Init,
        InitApply(object) => InitApply(object.decoded),
        InitDone => InitDone,
        Apply(object) => Apply(object.decoded),
        Delete(object) => Delete(object.decoded),
    });
    events.boxed()
}

/// `KIND` is an index into [`Kind::ALL`], as the items of a list do not say what they are.
#[derive(Clone, Debug)]
struct Shrunk<const KIND: usize> {
    meta: ObjectMeta,
    decoded: Decoded,
}

/// Accepts any JSON, so that one bad object cannot fail the list that it is in.
impl<'de, const KIND: usize> Deserialize<'de> for Shrunk<KIND> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let value = Value::deserialize(deserializer)?;
        let resource_version = value["metadata"]["resourceVersion"].as_str().map(String::from);
        Ok(Self {
            meta: ObjectMeta { resource_version, ..ObjectMeta::default() },
            decoded: decode(Kind::ALL[KIND], &value, None),
        })
    }
}

impl<const KIND: usize> Resource for Shrunk<KIND> {
    type DynamicType = ();
    type Scope = DynamicResourceScope;

    fn kind((): &()) -> Cow<'_, str> {
        Kind::ALL[KIND].name().into()
    }

    fn group((): &()) -> Cow<'_, str> {
        Kind::ALL[KIND].group().into()
    }

    fn version((): &()) -> Cow<'_, str> {
        "v1".into()
    }

    fn plural((): &()) -> Cow<'_, str> {
        format!("{}s", Kind::ALL[KIND].name().to_lowercase()).into()
    }

    fn meta(&self) -> &ObjectMeta {
        &self.meta
    }

    fn meta_mut(&mut self) -> &mut ObjectMeta {
        &mut self.meta
    }
}
