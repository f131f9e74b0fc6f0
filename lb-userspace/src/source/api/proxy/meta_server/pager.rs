//! Fetches the pages of a list from the cloud, and repairs the slices that CloudCore has corrupted.

use std::{fmt, time::Duration};

use futures::{StreamExt, TryStreamExt, stream};
use tokio::time::Instant;

use super::{Link, has_timed_out, read_from};
use crate::{
    cluster::{API_SERVICE, Object},
    source::{
        api::{error::ApiError, request::Query, wire::Page},
        decode::Decoded,
    },
};

/// A page must arrive within MetaServer's 10 s, as uncompressed JSON. So pages start small, and
/// then grow or shrink to take between `QUICK` and `SLOW`.
const FIRST_PAGE_SIZE: u32 = 8;
const MAX_PAGE_SIZE: u32 = 64;
const QUICK: Duration = Duration::from_millis(1500);
const SLOW: Duration = Duration::from_secs(4);
const MAX_CONCURRENT_GETS: usize = 4;
const META_SERVER_PORT: u16 = 10550;

/// MetaServer hides every error behind an answer from its store, so most of these are inferred.
pub enum Failure {
    Api(ApiError),
    /// No request at all is answered by the cloud.
    Offline,
    /// The cloud answers other requests, but not one with this verb.
    Refused(&'static str),
    TooSlow,
}

impl From<ApiError> for Failure {
    fn from(error: ApiError) -> Self {
        Self::Api(error)
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Api(error) => error.fmt(f),
            Self::Offline => f.write_str(
                "MetaServer gets no answer from the cloud; either the uplink is down, or cloudcore \
                 has dynamicController off, or it is stuck on a watch that its ClusterRole forbids",
            ),
            Self::Refused(verb) => write!(
                f,
                "the cloud refuses to {verb} them for MetaServer; cloudcore's ClusterRole must \
                 allow that, and with cloudHub.authorization so must one for the group system:nodes"
            ),
            Self::TooSlow => f.write_str("the cloud takes over 10 s to answer MetaServer"),
        }
    }
}

pub struct Pager {
    link: Link,
    size: u32,
    /// The size beyond which pages do not grow again during this list, after one has timed out.
    ceiling: u32,
}

impl Pager {
    pub fn new(link: Link) -> Self {
        Self { link, size: FIRST_PAGE_SIZE, ceiling: MAX_PAGE_SIZE }
    }

    /// Lists at most one object, and returns the cluster's current version.
    pub async fn prove_access(&self, query: &mut Query) -> Result<u64, Failure> {
        query.page_size = 1;
        version_of(&self.ask(query, None).await?)
    }

    pub async fn page(&mut self, query: &mut Query, token: Option<&str>) -> Result<Page, Failure> {
        let turn = self.link.turn.clone();
        let _turn = turn.lock().await;
        let mut page = loop {
            let (size, ceiling, asked_at) = (self.size, self.ceiling, Instant::now());
            query.page_size = size;
            // The page's answer can block the uplink for so long that this future is dropped, so
            // the sizes are reduced in advance, and restored unless the request times out.
            (self.size, self.ceiling) = (size.div_ceil(4), size.div_ceil(2));
            let outcome = self.ask(query, token).await;
            if !has_timed_out(asked_at) || outcome.is_ok() {
                (self.size, self.ceiling) = (size, ceiling);
            }
            match outcome {
                Err(Failure::TooSlow) if size > 1 => continue,
                Err(failure) => return Err(failure),
                Ok(page) => {
                    self.size = match asked_at.elapsed() {
                        time if time > SLOW => size.div_ceil(2),
                        time if time < QUICK && page.next.is_some() => ceiling.min(size * 2),
                        _ => size,
                    };
                    break page;
                }
            }
        };
        if page.next.is_none() {
            self.ceiling = MAX_PAGE_SIZE;
        }
        let spoilt = Vec::from_iter(page.objects.iter_mut().filter(|slice| is_spoilt(slice)));
        let repairs = stream::iter(spoilt).map(Ok);
        repairs.try_for_each_concurrent(MAX_CONCURRENT_GETS, |s| self.repair(query, s)).await?;
        Ok(page)
    }

    /// A refusal counts only if it is repeated after the cloud has answered another request, since
    /// the API server may just have been restarting.
    async fn ask(&self, query: &mut Query, token: Option<&str>) -> Result<Page, Failure> {
        for _ in 0..2 {
            let asked_at = Instant::now();
            match read_from(query, token).await {
                Err(ApiError::Offline) => {}
                outcome => return Ok(outcome?),
            }
            match self.explain(query, "list", asked_at).await {
                Failure::Refused(_) => {}
                failure => return Err(failure),
            }
        }
        Err(Failure::Refused("list"))
    }

    /// Reads a slice by name. The answer may be from the store, which an older version reveals.
    async fn repair(&self, query: &Query, slice: &mut Decoded) -> Result<(), Failure> {
        let (Some(name), asked_at) = (&slice.name, Instant::now()) else { return Ok(()) };
        match query.clone().get(name).await {
            Ok(whole) if whole.version >= slice.version => *slice = whole,
            Ok(_) | Err(ApiError::Refused { code: 404, .. }) => {
                return Err(self.explain(query, "get", asked_at).await);
            }
            Err(error) => return Err(error.into()),
        }
        Ok(())
    }

    /// Works out why the store has just answered a request that was sent at `asked_at`.
    async fn explain(&self, query: &Query, verb: &'static str, asked_at: Instant) -> Failure {
        match (has_timed_out(asked_at), self.link.check(&query.client).await) {
            (_, false) => self.link.failure(),
            (true, true) => Failure::TooSlow,
            (false, true) => Failure::Refused(verb),
        }
    }
}

pub fn version_of(page: &Page) -> Result<u64, Failure> {
    Ok(page.version.parse().map_err(ApiError::unreadable)?)
}

/// CloudCore points `default/kubernetes` at MetaServer's loopback address. In a list, it does the
/// same by mistake to every slice that has a port named `https`. Decoding has dropped that address.
fn is_spoilt(decoded: &Decoded) -> bool {
    matches!(&decoded.object, Some(Object::Slice(slice))
        if slice.name.as_str() != API_SERVICE
            && slice.endpoints.is_empty()
            && slice.ports.iter().any(|p| &*p.name == "https" && p.number == META_SERVER_PORT))
}
