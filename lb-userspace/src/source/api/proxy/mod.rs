//! Everything that is particular to the edge platforms' API proxies.
//!
//! An API proxy answers from its own cache when it cannot reach the cloud, and that cache may be
//! stale or partial. So a cached answer never replaces anything that the agent knows.
//!
//! The rest of the source uses [`watch`], [`read`] and the [`Guard`] through which the general
//! watch loop sends its requests. That loop suits an API server and OpenYurt's YurtHub. KubeEdge's
//! MetaServer gives too few of the API's guarantees for that loop, and gets the loop in
//! `meta_server`.

mod guard;
mod meta_server;

use std::sync::OnceLock;

use futures::{StreamExt, stream::BoxStream};
pub use guard::Guard;

use super::{error::ApiError, request::Query, watch::Event, wire::Page};

/// Where an answer comes from. The variants go from the least trustworthy to the most.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Origin {
    /// An API proxy that is cut off from the cloud, so the answer may be of any age.
    #[default]
    Cache,
    /// An API proxy that does not show whether it can reach the API server.
    Unknown,
    /// The API server, or an API proxy that can reach it.
    ApiServer,
}

/// What all requests of one client have learnt about the server.
#[derive(Default)]
pub struct Server {
    is_meta_server: OnceLock<bool>,
    link: OnceLock<meta_server::Link>,
}

impl Server {
    /// Whether it is known yet what kind of server this is. Until then, a custom resource cannot
    /// be listed, because lists accept only protobuf.
    pub fn is_identified(&self) -> bool {
        self.is_meta_server.get().is_some()
    }

    fn is_meta_server(&self) -> bool {
        self.is_meta_server.get() == Some(&true)
    }
}

/// Lists and watches what `query` selects. The stream never ends, because every error is retried.
pub fn watch(query: Query) -> BoxStream<'static, Event> {
    // The general loop ends only if the server turns out to be a MetaServer.
    let general = super::watch::watch(query.clone());
    general.chain(futures::stream::once(async { meta_server::watch(query) }).flatten()).boxed()
}

/// Fetches the first page of a list, and fails rather than return it from a cache.
pub async fn read(mut query: Query) -> Result<Page, ApiError> {
    match Guard::default().current_page(&mut query, None).await {
        Err(ApiError::MetaServer) => meta_server::read(&mut query).await,
        outcome => outcome,
    }
}

/// Whether the page comes from MetaServer's store. Kubernetes itself always sets a version, and has
/// set no `selfLink` since 1.24.
fn is_from_a_store(page: &Page) -> bool {
    page.has_self_link || page.version.is_empty()
}

/// Rejects a cached list that lacks the object that every complete list has. YurtHub may have
/// cached only the last page of a list, and either API proxy may have lost its cache.
fn check_sentinel(query: &Query, page: &Page) -> Result<(), ApiError> {
    match &query.sentinel {
        Some(name) if page.objects.iter().all(|object| object.name != query.sentinel) => {
            Err(ApiError::PartialList(name.to_string()))
        }
        _ => Ok(()),
    }
}
