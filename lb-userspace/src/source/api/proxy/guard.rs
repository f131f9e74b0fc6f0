//! Sends the general watch loop's requests, and refuses the answers that come from an API proxy's
//! cache, unless the query accepts those.
//!
//! An API server puts an `Audit-Id` header in every response, and YurtHub passes that on. But from
//! OpenYurt 1.6, Services and EndpointSlices come from YurtHub's multiplexer, which sends none even
//! while it is online. So a response without the header is judged by asking for something that only
//! the cloud can answer.

use std::time::Duration;

use http::{Request, header::ACCEPT};
use kube::client::Body;

use super::{Origin, check_sentinel, is_from_a_store};
use crate::{
    cluster::Kind,
    source::api::{
        error::ApiError,
        request::{Query, Stream, has_audit_id},
        wire::Page,
    },
};

/// The multiplexer answers 429 while it fills its cache, and asks for a retry after this time.
const STARTUP_PAUSE: Duration = Duration::from_secs(1);
/// Up to this many 429 answers in a row do not count as a failure.
const MAX_STARTUP_PAUSES: usize = 10;

#[derive(Default)]
pub struct Guard {
    origin: Origin,
    /// Whether the last accepted response lacked an `Audit-Id`, so that the next may lack one too.
    expects_no_audit_id: bool,
}

impl Guard {
    /// Where the last accepted response came from.
    pub fn origin(&self) -> Origin {
        self.origin
    }

    /// Fetches one page of a list, and rejects a list that cannot be complete.
    pub async fn page(
        &mut self,
        query: &mut Query,
        token: Option<String>,
    ) -> Result<Page, ApiError> {
        let is_first = token.is_none();
        let page = self.current_page(query, token).await?;
        if is_first && page.next.is_none() {
            self.check_complete(query, &page).await?;
        }
        query.accepts_cache &= page.next.is_some();
        Ok(page)
    }

    pub(super) async fn current_page(
        &mut self,
        query: &mut Query,
        token: Option<String>,
    ) -> Result<Page, ApiError> {
        let mut page = fetch(query, token.as_deref()).await?;
        let origin = match token {
            _ if query.has_audit_id => Origin::ApiServer,
            Some(_) if self.expects_no_audit_id => return Ok(page),
            Some(_) => return Err(ApiError::Offline),
            None if is_from_a_store(&page) => Origin::Cache,
            None => ask_the_cloud(query).await?,
        };
        if origin == Origin::Cache && !query.accepts_cache {
            return Err(ApiError::Offline);
        }
        if origin == Origin::ApiServer && !query.has_audit_id {
            // The cloud may have become reachable only after the first answer, so the page is
            // fetched again.
            page = fetch(query, None).await?;
        }
        (self.origin, self.expects_no_audit_id) = (origin, !query.has_audit_id);
        Ok(page)
    }

    /// Starts a watch, and fails if the API proxy is offline. An offline YurtHub would keep the
    /// watch open and silent, as if nothing had changed.
    pub async fn watch(
        &mut self,
        query: &mut Query,
        version: &str,
        duration: Duration,
    ) -> Result<Stream, ApiError> {
        let stream = query.watch(version, duration).await?;
        let origin = match (query.has_audit_id, self.expects_no_audit_id) {
            (true, _) => Origin::ApiServer,
            (false, true) => self.origin,
            (false, false) => ask_the_cloud(query).await?,
        };
        if origin == Origin::Cache {
            return Err(ApiError::Offline);
        }
        (self.origin, self.expects_no_audit_id) = (origin, !query.has_audit_id);
        Ok(stream)
    }

    /// Every cluster has the Service `default/kubernetes` and its slice, but an API proxy that has
    /// lost its cache lists nothing.
    async fn check_complete(&self, query: &Query, page: &Page) -> Result<(), ApiError> {
        let is_cache_lost = page.objects.is_empty()
            && match query.kind {
                Kind::Service | Kind::ServiceCidr | Kind::Slice => true,
                Kind::Node | Kind::Import => !has_the_api_service(query).await?,
            };
        match self.origin {
            _ if is_cache_lost => Err(ApiError::EmptyList),
            Origin::ApiServer => Ok(()),
            Origin::Cache | Origin::Unknown => check_sentinel(query, page),
        }
    }
}

/// Whether the server lists `default/kubernetes`. The request selects that Service by name, because
/// YurtHub up to 1.5 replaces its cached Services by any other list.
async fn has_the_api_service(query: &Query) -> Result<bool, ApiError> {
    let fields = Some("metadata.name=kubernetes,metadata.namespace=default".into());
    let mut services = Query::new(query.client.clone(), Kind::Service, None, fields);
    Ok(!fetch(&mut services, None).await?.objects.is_empty())
}

/// Until the server is identified, this accepts only protobuf. MetaServer refuses that at once and
/// without asking the cloud, whereas a page of the usual size could block its uplink for minutes.
async fn fetch(query: &mut Query, token: Option<&str>) -> Result<Page, ApiError> {
    let server = query.client.server.clone();
    let mut pauses = 0;
    while !server.is_meta_server() {
        query.insists_on_protobuf = !server.is_identified();
        let outcome = query.page(token.map(String::from)).await;
        let has_insisted = std::mem::take(&mut query.insists_on_protobuf);
        match outcome {
            Err(ApiError::Refused { code: 406, .. }) if has_insisted => {
                server.is_meta_server.get_or_init(|| !query.has_audit_id);
            }
            Err(ApiError::Refused { code: 429, .. })
                if !query.has_audit_id && pauses < MAX_STARTUP_PAUSES =>
            {
                pauses += 1;
                tokio::time::sleep(STARTUP_PAUSE).await;
            }
            outcome => {
                if outcome.is_ok() {
                    server.is_meta_server.get_or_init(|| false);
                }
                return outcome;
            }
        }
    }
    Err(ApiError::MetaServer)
}

/// Requests `/api`, which is small and open to every client, and which YurtHub never caches.
async fn ask_the_cloud(query: &Query) -> Result<Origin, ApiError> {
    let request = Request::get("/api").header(ACCEPT, "application/json");
    let request = request.body(Body::empty()).map_err(ApiError::connection)?;
    let response = query.client.send(request).await?;
    Ok(match (has_audit_id(&response), response.status().is_success()) {
        (true, _) => Origin::ApiServer,
        (false, true) => Origin::Unknown,
        (false, false) => Origin::Cache,
    })
}
