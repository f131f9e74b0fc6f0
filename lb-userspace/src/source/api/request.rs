//! Single list and watch requests, each with a deadline and a size limit.

use std::{io::Read, time::Duration};

use flate2::read::GzDecoder;
use http::{
    HeaderValue, Request, Response, StatusCode,
    header::{ACCEPT, ACCEPT_ENCODING, CONTENT_ENCODING, CONTENT_TYPE, RETRY_AFTER},
};
use http_body_util::BodyExt;
use kube::{
    api::{GetParams, ListParams, WatchParams},
    client::Body,
};
use tokio::time::{Instant, timeout_at};

use super::{
    client::{Client, RESPONSE_TIMEOUT},
    error::ApiError,
    wire::{Format, Page, WatchEvent},
};
use crate::{
    cluster::{Kind, Name},
    source::decode::{Decoded, decode},
};

/// How long to wait for a silent watch after the time at which the server should have ended it.
pub const WATCH_GRACE: Duration = Duration::from_secs(5);
/// The number of objects in a page, which bounds the memory that a list needs. Much smaller pages
/// would cost traffic, because the API server compresses only responses of more than 128 KiB.
const PAGE_SIZE: u32 = 500;
/// The limit is generous because some API proxies ignore paging and send the whole list at once.
const MAX_PAGE_BYTES: usize = 128 << 20;
/// The limit is far above any real object, since etcd by default stores none larger than 1.5 MiB.
const MAX_EVENT_BYTES: usize = 16 << 20;

const JSON: &str = "application/json";
const PROTOBUF: &str = "application/vnd.kubernetes.protobuf";
const WHOLE_OBJECTS: &str = "application/vnd.kubernetes.protobuf,application/json";
/// Each ends in plain JSON, for the API proxies that have only whole objects.
const ONLY_METADATA: [&str; 2] = [
    "application/vnd.kubernetes.protobuf;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1,\
     application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1,application/json",
    "application/vnd.kubernetes.protobuf;as=PartialObjectMetadata;g=meta.k8s.io;v=v1,\
     application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1,application/json",
];

#[derive(Clone)]
pub struct Query {
    pub client: Client,
    pub kind: Kind,
    pub labels: Option<String>,
    fields: Option<String>,
    /// An object that every complete list has.
    pub sentinel: Option<Name>,
    /// Whether a list from an API proxy's cache will do, because the agent has nothing better.
    pub accepts_cache: bool,
    pub page_size: u32,
    /// With more objects than this, the list is repeated from time to time in place of a watch.
    pub max_watched: usize,
    /// Whether the query is given up if its first list has too many objects.
    pub is_tentative: bool,
    /// Whether lists may come from the API server's watch cache. Such a list spares etcd, but is
    /// never paged.
    pub may_be_cached: bool,
    /// The `Accept` headers of lists and of watches.
    accept: [&'static str; 2],
    /// Whether to accept nothing but protobuf, whatever `accept` says.
    pub insists_on_protobuf: bool,
    /// The index, in [`Kind::api_versions`], of the API version to request.
    api_version: usize,
    /// Whether the last response had an `Audit-Id` header, as all of an API server's do.
    pub has_audit_id: bool,
}

impl Query {
    pub fn new(client: Client, kind: Kind, labels: Option<String>, fields: Option<String>) -> Self {
        Self {
            client,
            kind,
            labels,
            fields,
            sentinel: None,
            accepts_cache: false,
            page_size: PAGE_SIZE,
            max_watched: usize::MAX,
            is_tentative: false,
            may_be_cached: false,
            accept: [WHOLE_OBJECTS; 2],
            insists_on_protobuf: false,
            api_version: 0,
            has_audit_id: true,
        }
    }

    /// Asks the server to leave out each object's spec and status.
    pub fn ask_only_for_metadata(&mut self) {
        self.accept = ONLY_METADATA;
    }

    pub fn wants_only_metadata(&self) -> bool {
        self.accept == ONLY_METADATA
    }

    pub fn ask_only_for_json(&mut self) {
        self.accept = [JSON; 2];
    }

    pub fn try_next_api_version(&mut self) {
        self.api_version = (self.api_version + 1) % self.kind.api_versions().len();
    }

    /// Fetches one page of the list. After a 404, it tries the kind's other API versions.
    pub async fn page(&mut self, continue_token: Option<String>) -> Result<Page, ApiError> {
        let extent = match self.may_be_cached && continue_token.is_none() {
            true => ListParams::default().match_any(),
            false => ListParams::default().limit(self.page_size),
        };
        let params = ListParams { continue_token, ..self.with_selectors(extent) };
        for _ in 1..self.kind.api_versions().len() {
            match self.list(&params).await {
                Err(ApiError::Refused { code: 404, .. }) => self.try_next_api_version(),
                outcome => return outcome,
            }
        }
        self.list(&params).await
    }

    /// Fetches one object of a namespaced kind, as JSON.
    pub async fn get(&mut self, name: &Name) -> Result<Decoded, ApiError> {
        let (namespace, name) = name.parts();
        let request = self.route(Some(namespace)).get(name, &GetParams::default());
        let response = self.send(request.map_err(ApiError::connection)?, JSON).await?;
        let object = serde_json::from_slice(&read_whole(response).await?);
        Ok(decode(self.kind, &object.map_err(ApiError::unreadable)?, None))
    }

    /// Starts a watch, and asks the server to end it after `duration`.
    ///
    /// That ending is the only way to tell a dead connection from a resource that has no changes: a
    /// middlebox may answer TCP keepalives itself, and such a resource gets no bookmarks.
    pub async fn watch(&mut self, version: &str, duration: Duration) -> Result<Stream, ApiError> {
        let params = WatchParams {
            label_selector: self.labels.clone(),
            field_selector: self.fields.clone(),
            ..WatchParams::default().timeout(duration.as_secs() as u32)
        };
        let request = self.route(None).watch(&params, version).map_err(ApiError::connection)?;
        self.open(request, duration).await
    }

    /// Starts a watch that begins with every existing object. kube's own watch requests cannot last
    /// for more than five minutes.
    pub async fn watch_without_a_version(
        &mut self,
        duration: Duration,
    ) -> Result<Stream, ApiError> {
        let list = self.route(None).list(&self.with_selectors(ListParams::default()));
        let (list, seconds) = (list.map_err(ApiError::connection)?, duration.as_secs());
        let request = Request::get(format!("{}&watch=true&timeoutSeconds={seconds}", list.uri()));
        self.open(request.body(Vec::new()).map_err(ApiError::connection)?, duration).await
    }

    async fn open(
        &mut self,
        request: Request<Vec<u8>>,
        duration: Duration,
    ) -> Result<Stream, ApiError> {
        let due = Instant::now() + duration;
        let response = self.send(request, self.accept[1]).await?;
        let (format, body) = (format(&response), response.into_body());
        Ok(Stream { kind: self.kind, format, body, buffer: Vec::new(), due })
    }

    async fn list(&mut self, params: &ListParams) -> Result<Page, ApiError> {
        let mut request = self.route(None).list(params).map_err(ApiError::connection)?;
        request.headers_mut().insert(ACCEPT_ENCODING, HeaderValue::from_static("gzip"));
        let accept = if self.insists_on_protobuf { PROTOBUF } else { self.accept[0] };
        let response = self.send(request, accept).await?;
        format(&response).page(self.kind, &read_whole(response).await?)
    }

    fn with_selectors(&self, params: ListParams) -> ListParams {
        ListParams {
            label_selector: self.labels.clone(),
            field_selector: self.fields.clone(),
            ..params
        }
    }

    fn route(&self, namespace: Option<&str>) -> kube::core::Request {
        let root = if self.kind.group().is_empty() { "api" } else { "apis" };
        let version = self.kind.api_versions()[self.api_version];
        let scope = namespace.map(|name| format!("namespaces/{name}/")).unwrap_or_default();
        let name = self.kind.name().to_lowercase();
        kube::core::Request::new(format!("/{root}/{version}/{scope}{name}s"))
    }

    async fn send(
        &mut self,
        mut request: Request<Vec<u8>>,
        accept: &'static str,
    ) -> Result<Response<Body>, ApiError> {
        request.headers_mut().insert(ACCEPT, HeaderValue::from_static(accept));
        let response = self.client.send(request.map(Body::from)).await?;
        self.has_audit_id = has_audit_id(&response);
        let code = response.status();
        if code.is_success() {
            return Ok(response);
        }
        if code == StatusCode::NOT_ACCEPTABLE {
            self.ask_only_for_json();
        }
        let retry_after = response.headers().get(RETRY_AFTER);
        let retry_after = retry_after.and_then(|value| value.to_str().ok()?.parse().ok());
        let status = format(&response).status(&read_whole(response).await.unwrap_or_default());
        Err(ApiError::refused(&status, Some(code.as_u16()), retry_after))
    }
}

pub struct Stream {
    kind: Kind,
    format: Format,
    body: Body,
    buffer: Vec<u8>,
    /// When the server should end this watch.
    pub due: Instant,
}

impl Stream {
    /// Returns the next event, or `None` when the server has ended the watch.
    pub async fn next(&mut self) -> Result<Option<WatchEvent>, ApiError> {
        loop {
            if let Some((event, length)) = self.format.event(self.kind, &self.buffer)? {
                self.buffer.drain(..length);
                return Ok(Some(event));
            }
            let deadline = self.due.max(Instant::now()) + WATCH_GRACE;
            if !read_more(&mut self.body, &mut self.buffer, deadline, MAX_EVENT_BYTES).await? {
                return match self.buffer.trim_ascii() {
                    [] => Ok(None),
                    _ => Err(ApiError::Connection(
                        "the watch ended in the middle of an event".into(),
                    )),
                };
            }
        }
    }
}

pub fn has_audit_id(response: &Response<Body>) -> bool {
    response.headers().contains_key("audit-id")
}

fn format(response: &Response<Body>) -> Format {
    match response.headers().get(CONTENT_TYPE).map(HeaderValue::as_bytes) {
        Some(name) if name.starts_with(PROTOBUF.as_bytes()) => Format::Protobuf,
        _ => Format::Json,
    }
}

pub async fn read_whole(response: Response<Body>) -> Result<Vec<u8>, ApiError> {
    let is_gzip = response.headers().get(CONTENT_ENCODING).is_some_and(|name| name == "gzip");
    let (mut body, mut bytes) = (response.into_body(), Vec::new());
    while read_more(&mut body, &mut bytes, Instant::now() + RESPONSE_TIMEOUT, MAX_PAGE_BYTES)
        .await?
    {}
    if !is_gzip {
        return Ok(bytes);
    }
    let mut plain = Vec::new();
    let mut decoder = GzDecoder::new(&bytes[..]).take(MAX_PAGE_BYTES as u64 + 1);
    decoder.read_to_end(&mut plain).map_err(ApiError::unreadable)?;
    check_size(&plain, MAX_PAGE_BYTES).map(|()| plain)
}

/// Appends the next piece of `body` to `buffer`. Returns false at the end of the body.
async fn read_more(
    body: &mut Body,
    buffer: &mut Vec<u8>,
    deadline: Instant,
    limit: usize,
) -> Result<bool, ApiError> {
    let frame = timeout_at(deadline, body.frame()).await.map_err(|_| ApiError::Timeout)?;
    let Some(frame) = frame.transpose().map_err(ApiError::connection)? else { return Ok(false) };
    buffer.extend_from_slice(frame.data_ref().map_or(&[], |data| data));
    check_size(buffer, limit).map(|()| true)
}

fn check_size(bytes: &[u8], limit: usize) -> Result<(), ApiError> {
    match bytes.len() > limit {
        true => Err(ApiError::Unreadable(format!("more than {} MiB", limit >> 20))),
        false => Ok(()),
    }
}
