//! The loop that lists and watches one kind of object through KubeEdge's MetaServer.
//!
//! MetaServer passes a list to CloudCore, and answers from its store if that fails for any reason.
//! A watch always reads the store, which CloudCore feeds. It cannot resume from a version, and it
//! misses the deletions, and some of the changes, that happen while EdgeCore is disconnected.
//!
//! So the loop opens a watch first and then lists from the cloud (`pager`), takes from the watch
//! only what is newer than the list (`news`), and starts again after each outage (`link`). Ending a
//! watch makes EdgeCore send all the others to the cloud again, so watches last for a day.

mod link;
mod news;
mod nodes;
mod pager;

use std::{ops::RangeInclusive, pin::pin, time::Duration};

use futures::{
    FutureExt, SinkExt, StreamExt,
    channel::mpsc,
    stream::{self, BoxStream},
};
pub use link::Link;
use link::Reach;
use news::News;
use nodes::Sightings;
use pager::{Failure, Pager, version_of};
use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::{Origin, check_sentinel, is_from_a_store};
use crate::{
    cluster::{API_SERVICE, Kind, Name},
    source::{
        api::{
            backoff::Backoff,
            error::ApiError,
            request::{Query, Stream},
            watch::{Event, SyncedAt},
            wire::{Page, WatchEvent},
        },
        decode::Decoded,
    },
};

/// The time after which a watch and its list are renewed, in case CloudCore has lost a change. The
/// duration must also differ from watch to watch, because EdgeCore treats requests with equal
/// parameters as the same request, and would end the new watch in the cloud along with the old.
const RENEWAL_SECONDS: RangeInclusive<u64> = 20 * 3600..=24 * 3600;
/// The agent ends each watch itself, this long before MetaServer would.
const RENEWAL_MARGIN: Duration = Duration::from_secs(60);
/// A list that is repeated in place of a watch waits this long for each byte that it has cost the
/// uplink, so that it costs at most about 6 MB a day.
const PAUSE_PER_BYTE: Duration = Duration::from_millis(15);
/// What KubeEdge adds to a request and its answer, which it also encodes in base64.
const ENVELOPE_BYTES: usize = 2200;
/// MetaServer hides a 429 or a 503 just as it hides a 404. So the objects of an optional kind are
/// forgotten only when the cloud has refused them for this long.
const LASTING_REFUSAL: Duration = Duration::from_secs(15);
/// How long after a list from the store the outage is reported. `nearside plan` stops at the first
/// failure, and can use the store's lists within this time.
const STORE_GRACE: Duration = Duration::from_secs(5);

pub fn watch(mut query: Query) -> BoxStream<'static, Event> {
    let link = query.client.server.link.get_or_init(|| {
        tracing::info!(
            "the server is KubeEdge's MetaServer; pods cannot reach it at 127.0.0.1, and so get \
             {API_SERVICE} only if you set --kubernetes-backend"
        );
        Link::start(query.client.clone())
    });
    let (link, (sender, events)) = (link.clone(), mpsc::channel(0));
    let poll_interval = match query.kind {
        // A watch of a resource that does not exist makes CloudCore exit, and EdgeCore sends it
        // again at each reconnection. So a resource that can be removed is never watched.
        Kind::Import => Some(Duration::from_secs(60)),
        Kind::ServiceCidr => Some(Duration::from_secs(1800)),
        // CloudCore would send the whole Node with each of its status reports.
        _ if query.wants_only_metadata() => Some(Duration::from_secs(600)),
        Kind::Service | Kind::Slice | Kind::Node => None,
    };
    query.ask_only_for_json();
    let watch = Watch {
        pager: Pager::new(link.clone()),
        sightings: Sightings::new(&query),
        backoff: Backoff::new(),
        slow_backoff: Backoff::slow(),
        last_failure: None,
        refused_since: None,
        query,
        poll_interval,
        link,
        sender,
    };
    stream::select(events, watch.run().into_stream().filter_map(|()| async { None })).boxed()
}

/// Fetches the first page of a list from the cloud.
pub async fn read(query: &mut Query) -> Result<Page, ApiError> {
    query.ask_only_for_json();
    read_from(query, None).await
}

async fn read_from(query: &mut Query, token: Option<&str>) -> Result<Page, ApiError> {
    let page = query.page(token.map(String::from)).await?;
    if is_from_a_store(&page) { Err(ApiError::Offline) } else { Ok(page) }
}

/// Whether an answer has taken about as long as the 10 s for which MetaServer waits for the cloud.
fn has_timed_out(asked_at: Instant) -> bool {
    asked_at.elapsed() >= Duration::from_millis(9500)
}

struct Watch {
    query: Query,
    /// The shortest pause between the lists of a kind that is not watched.
    poll_interval: Option<Duration>,
    link: Link,
    pager: Pager,
    sightings: Sightings,
    sender: mpsc::Sender<Event>,
    backoff: Backoff,
    /// The backoff after a failure that may last, and whose retries are expensive.
    slow_backoff: Backoff,
    last_failure: Option<String>,
    /// When the cloud first refused a request, if no list has been completed since.
    refused_since: Option<Instant>,
}

/// What a complete list from the cloud has shown.
#[derive(Default)]
struct Listed {
    version: u64,
    /// The objects that are newer than the list, with their versions.
    repaired: Vec<(Name, u64)>,
    bytes: usize,
}

impl Watch {
    async fn run(mut self) {
        let link = self.link.clone();
        loop {
            let Reach::Up { since, .. } = link.until(|reach| *reach != Reach::Unknown).await else {
                self.wait_for_the_cloud().await;
                continue;
            };
            tokio::select! {
                biased;
                () = link.until_break(since) => {}
                () = self.keep_up() => {}
            }
        }
    }

    async fn wait_for_the_cloud(&mut self) {
        let link = self.link.clone();
        let is_up = || link.until(|reach| matches!(reach, Reach::Up { .. }));
        if self.list_the_store().await.is_some() && timeout(STORE_GRACE, is_up()).await.is_ok() {
            return;
        }
        self.report(&link.failure()).await;
        is_up().await;
        self.backoff = Backoff::new();
    }

    /// Sends the store's objects, if the agent has nothing better.
    async fn list_the_store(&mut self) -> Option<()> {
        if !self.query.accepts_cache || self.query.kind.is_optional() {
            return None;
        }
        self.query.page_size = 1;
        let page = self.query.page(None).await.ok().filter(is_from_a_store)?;
        check_sentinel(&self.query, &page).ok()?;
        self.send(Event::Page { objects: page.objects, is_first: true }).await;
        self.send(Event::Listed(SyncedAt { moment: Instant::now(), origin: Origin::Cache })).await;
        Some(())
    }

    /// Follows the cluster for as long as the cloud is reachable.
    async fn keep_up(&mut self) {
        loop {
            let outcome = match self.poll_interval {
                Some(interval) => self.poll(interval).await,
                None => self.follow().await,
            };
            let Err(failure) = outcome else { continue };
            let is_refusal = matches!(failure, Failure::Refused(_));
            let earlier = self.refused_since.filter(|_| is_refusal);
            self.refused_since = is_refusal.then(|| earlier.unwrap_or_else(Instant::now));
            let refused_for = earlier.map(|since| since.elapsed());
            let is_costly = match failure {
                Failure::Refused(_) if self.query.kind.is_optional() => {
                    let reason = "the cloud lacks them, or does not let cloudcore list them".into();
                    let is_gone = refused_for >= Some(LASTING_REFUSAL);
                    self.send(Event::Unserved { is_gone, reason }).await;
                    true
                }
                // The slice may just have been deleted, which the next list shows.
                Failure::Refused("get") if refused_for.is_none() => false,
                _ => {
                    self.report(&failure).await;
                    matches!(failure, Failure::Refused("get"))
                }
            };
            sleep(if is_costly { &mut self.slow_backoff } else { &mut self.backoff }.next_delay())
                .await;
        }
    }

    /// Lists once, in whichever API version the cloud has, and waits until the next list is due.
    async fn poll(&mut self, interval: Duration) -> Result<(), Failure> {
        let mut outcome = self.list().await;
        for _ in 1..self.query.kind.api_versions().len() {
            if matches!(outcome, Err(Failure::Refused(_))) {
                self.query.try_next_api_version();
                outcome = self.list().await;
            }
        }
        let cost = ENVELOPE_BYTES + outcome?.bytes / 3 * 4;
        self.slow_backoff = Backoff::slow();
        sleep(interval.max(PAUSE_PER_BYTE.mul_f64(cost as f64))).await;
        Ok(())
    }

    /// Watches and lists, and then passes on changes until it is time to do both again.
    async fn follow(&mut self) -> Result<(), Failure> {
        // A node's first watch makes CloudCore record and send every selected object, and it
        // answers nothing else until they are recorded. So an agent that has nothing to serve lists
        // first.
        let lists_first = self.query.is_tentative || self.query.accepts_cache;
        if lists_first {
            let _in_progress = self.link.first_lists.subscribe();
            self.list().await?;
            self.query.is_tentative = false;
        }
        self.link.first_lists.closed().await;
        // A watch that CloudCore's RBAC rules forbid blocks CloudCore for every edge node until the
        // rules allow it, so a list checks the access first.
        let version = self.pager.prove_access(&mut self.query).await?;
        let turn = self.link.turn.lock().await;
        let (asked_at, duration) =
            (Instant::now(), Duration::from_secs(fastrand::u64(RENEWAL_SECONDS)));
        let mut stream = self.query.watch_without_a_version(duration + RENEWAL_MARGIN).await?;
        drop(turn);
        if has_timed_out(asked_at) {
            // The watch is open, but CloudCore may not know of it. Each new one makes EdgeCore send
            // all the others again, so quick retries would keep a busy CloudCore from catching up.
            drop(stream);
            if !lists_first {
                // Until a watch works, only lists bring changes. If this list fails, the same
                // backoff applies.
                let _ = self.list().await;
            }
            self.report(&Failure::TooSlow).await;
            sleep(self.slow_backoff.next_delay()).await;
            return Ok(());
        }
        let (mut reach, mut regrouped) =
            (self.link.reach.subscribe(), self.link.regrouped.subscribe());
        let mut news = News::after(self.query.kind, version);
        let Listed { version, repaired, .. } = {
            // An unread watch would hold up all of MetaServer's other clients.
            let mut list = pin!(self.list());
            loop {
                tokio::select! {
                    listed = &mut list => break listed?,
                    event = next_event(&mut stream) => news.hold(event?),
                }
            }
        };
        self.slow_backoff = Backoff::slow();
        for event in news.release(version, repaired) {
            self.send(event).await;
        }
        let renewal = asked_at + duration;
        loop {
            let next_list = self.sightings.next_list().map_or(renewal, |at| at.min(renewal));
            let event = tokio::select! {
                event = next_event(&mut stream) => news.take(event?),
                Ok(()) = reach.changed() => match *reach.borrow() {
                    Reach::Up { confirmed_at, .. } if confirmed_at > asked_at => {
                        Some(Event::Current(SyncedAt::by_api_server(confirmed_at)))
                    }
                    _ => None,
                },
                Ok(()) = regrouped.changed(), if self.query.kind == Kind::Slice => return Ok(()),
                () = sleep_until(next_list) => return Ok(()),
            };
            if let Some(event) = event {
                // Only a watch that lasts shows that it is worth trying again soon.
                self.backoff = Backoff::new();
                self.send(event).await;
            }
        }
    }

    async fn list(&mut self) -> Result<Listed, Failure> {
        let (started, mut listed, mut token) = (Instant::now(), Listed::default(), None);
        loop {
            let page = self.pager.page(&mut self.query, token.as_deref()).await?;
            listed.version = version_of(&page)?;
            let newer = page.objects.iter().filter(|o| o.version > Some(listed.version));
            listed.repaired.extend(newer.filter_map(|o| o.name.clone().zip(o.version)));
            listed.bytes += page.bytes;
            self.send(Event::Page { objects: page.objects, is_first: token.is_none() }).await;
            token = page.next;
            if token.is_none() {
                break;
            }
        }
        self.send(Event::Listed(SyncedAt::by_api_server(started))).await;
        self.refused_since = None;
        if self.last_failure.take().is_some() {
            tracing::info!("following {}s again", self.query.kind.name());
        }
        Ok(listed)
    }

    async fn report(&mut self, failure: &Failure) {
        let reason = failure.to_string();
        if self.last_failure.replace(reason.clone()).is_none_or(|last| last != reason) {
            self.send(Event::Failed(reason)).await;
        }
    }

    async fn send(&mut self, mut event: Event) {
        match &mut event {
            Event::Page { objects, .. } => {
                objects.iter_mut().for_each(|object| excuse_loopback(self.query.kind, object));
            }
            Event::Put(object) => excuse_loopback(self.query.kind, object),
            Event::Listed(_) => self.query.accepts_cache = false,
            _ => {}
        }
        if self.sightings.note(&event) {
            self.link.regrouped.send_replace(());
        }
        // The receiver is dropped only together with this loop.
        let _ = self.sender.send(event).await;
    }
}

async fn next_event(stream: &mut Stream) -> Result<WatchEvent, ApiError> {
    stream
        .next()
        .await?
        .ok_or_else(|| ApiError::Connection("MetaServer has ended the watch".into()))
}

/// KubeEdge always gives `default/kubernetes` a loopback address, so that address is not reported
/// as a problem.
fn excuse_loopback(kind: Kind, decoded: &mut Decoded) {
    if kind == Kind::Slice && decoded.name.as_ref().is_some_and(|n| n.as_str() == API_SERVICE) {
        decoded.problems.clear();
    }
}
