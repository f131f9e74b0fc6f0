//! One watch, whose objects are shrunk while the response is being parsed.

use std::{borrow::Cow, time::Duration};

use futures::{StreamExt, TryStreamExt, stream::BoxStream};
use kube::{
    Api, Client, Resource,
    api::ObjectMeta,
    core::DynamicResourceScope,
    runtime::{
        utils::Backoff,
        watcher::{self, DefaultBackoff, watcher},
    },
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
type Events = BoxStream<'static, watcher::Result<Event>>;

/// Lists, then watches; after an error it backs off and resumes, so it never ends.
pub fn watch(client: &Client, kind: Kind, config: watcher::Config) -> Events {
    let (client, config) = (client.clone(), config.page_size(PAGE_SIZE));
    match kind {
        Kind::Service => watch_kind::<{ Kind::Service as usize }>(client, config),
        Kind::Slice => watch_kind::<{ Kind::Slice as usize }>(client, config),
        Kind::Node => watch_kind::<{ Kind::Node as usize }>(client, config),
    }
}

fn watch_kind<const KIND: usize>(client: Client, config: watcher::Config) -> Events {
    use watcher::Event::{Apply, Delete, Init, InitApply, InitDone};
    let events = watcher(Api::<Shrunk<KIND>>::all(client), config);
    let events = events.map_ok(|event| match event {
        Init => Init,
        InitApply(object) => InitApply(object.decoded),
        InitDone => InitDone,
        Apply(object) => Apply(object.decoded),
        Delete(object) => Delete(object.decoded),
    });
    with_backoff(events.boxed())
}

/// kube's own starts over at each attempt to list, and so would retry a refused list every second.
fn with_backoff(events: Events) -> Events {
    let start = (events, DefaultBackoff::default(), Duration::ZERO);
    let next = |(mut events, mut backoff, pause): (Events, DefaultBackoff, Duration)| async move {
        if !pause.is_zero() {
            tokio::time::sleep(pause).await;
        }
        let event = events.next().await?;
        if let Ok(Event::InitDone | Event::Apply(_) | Event::Delete(_)) = event {
            backoff.reset();
        }
        let pause = event.is_err().then(|| backoff.next()).flatten().unwrap_or_default();
        Some((event, (events, backoff, pause)))
    };
    futures::stream::unfold(start, next).boxed()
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

#[cfg(test)]
mod tests {
    use tokio::time::Instant;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_list_that_keeps_failing_is_tried_less_and_less_often() {
        let attempts =
            (0..8).flat_map(|_| [Ok(Event::Init), Err(watcher::Error::NoResourceVersion)]);
        let started = Instant::now();
        assert_eq!(with_backoff(futures::stream::iter(attempts).boxed()).count().await, 16);
        assert!(started.elapsed() > Duration::from_secs(60));
    }
}
