//! The list-then-watch loop for one kind of object, with its recovery from errors.

use std::{ops::RangeInclusive, time::Duration};

use futures::{StreamExt, stream::BoxStream};
use tokio::time::{Instant, sleep, timeout};

use super::{
    backoff::Backoff,
    error::ApiError,
    replay::Replays,
    request::{Query, Stream, WATCH_GRACE},
    wire::{Action, Page, WatchEvent},
};
use crate::{
    cluster::{Kind, Name},
    source::decode::{Decoded, decode},
};

/// The range from which each watch's duration is drawn. Even with [`WATCH_GRACE`] and a retry's
/// delay added, a dead connection is replaced within a minute.
const WATCH_SECONDS: RangeInclusive<u64> = 40..=48;
/// Watches of ServiceCIDRs are longer, because those objects hardly ever change and do not count
/// toward the age of the data.
const SERVICE_CIDR_WATCH_SECONDS: RangeInclusive<u64> = 240..=290;
/// The pause between the lists of objects that are too many to watch. An idle kubelet reports about as
/// often, so even an uncompressed list costs little more than the watch would.
const RELIST_SECONDS: RangeInclusive<u64> = 240..=300;
/// The duration of the first watch after an error. It is short, because only a watch that ends on
/// time shows that the agent has caught up.
const CATCH_UP_DURATION: Duration = Duration::from_secs(5);
/// How early a watch may end and still count as on time, since the server's clock may run faster
/// than this node's.
const MAX_CLOCK_DRIFT: Duration = Duration::from_secs(1);
/// Nothing marks the end of a replay, so it counts as over after this long without an event.
const REPLAY_IDLE_TIMEOUT: Duration = Duration::from_secs(2);

/// A time at which a watch was up to date, and whether an API server or an API proxy's cache said
/// so.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct SyncedAt {
    pub moment: Instant,
    pub from_api_server: bool,
}

pub enum Event {
    /// One page of a list. The first page abandons any list that was not finished.
    Page {
        objects: Vec<Decoded>,
        is_first: bool,
    },
    /// The list is complete: its pages held every object that existed at this time.
    Listed(SyncedAt),
    Put(Decoded),
    Deleted(Name),
    /// Every change from before this time has been delivered.
    Current(SyncedAt),
    /// A request has failed. It is sent only when the reason changes, because an outage can last
    /// for days.
    Failed(String),
    /// The server does not serve this optional kind to this agent. If `is_gone` is set, the kind's
    /// known objects should be removed.
    Unserved {
        is_gone: bool,
        reason: String,
    },
}

/// What the loop does next.
enum Step {
    /// Requests the first page of a list.
    List,
    /// Requests a further page of the list that began at `started`.
    NextPage { token: String, started: Instant },
    /// Reports that the list that began at `started` is complete.
    EndList { started: Instant },
    /// Starts a watch from the last `resourceVersion`.
    Resume,
    /// Reads the events of an open watch.
    Follow(Stream),
}

/// What last showed whether the agent has all changes so far.
#[derive(Clone, Copy, PartialEq)]
enum Progress {
    /// A list has just ended. If the server cannot resume even from that list's version, the
    /// server is faulty, and the loop backs off before it lists again.
    JustListed,
    /// The last watch ended on time, so nothing is missing.
    UpToDate,
    /// A request failed, a watch ended early, or nothing has been listed yet. Changes may be
    /// missing, so the next watch is a short one.
    CatchingUp,
}

struct Watch {
    query: Query,
    /// An object that every complete list has. A list from an API proxy's cache is ignored if it
    /// lacks this object.
    sentinel: Option<Name>,
    replays: Replays,
    /// How many objects the query selects.
    count: usize,
    step: Step,
    /// The `resourceVersion` from which the next watch resumes.
    version: String,
    progress: Progress,
    backoff: Backoff,
    /// The backoff between requests for ServiceCIDRs while the server does not serve them.
    slow_backoff: Backoff,
    /// How long to sleep before the next step.
    delay: Duration,
    /// The error that was last reported. A watch that ends on time clears it.
    last_error: Option<String>,
}

/// Lists and watches what `query` selects. The stream never ends, because every error is retried.
pub fn watch(query: Query, sentinel: Option<Name>) -> BoxStream<'static, Event> {
    let watch = Watch {
        query,
        sentinel,
        replays: Replays::default(),
        count: 0,
        step: Step::List,
        version: String::new(),
        progress: Progress::CatchingUp,
        backoff: Backoff::new(),
        slow_backoff: Backoff::slow(),
        delay: Duration::ZERO,
        last_error: None,
    };
    futures::stream::unfold(watch, |mut watch| async { Some((watch.next().await, watch)) }).boxed()
}

impl Watch {
    async fn next(&mut self) -> Event {
        loop {
            if !self.delay.is_zero() {
                sleep(std::mem::take(&mut self.delay)).await;
            }
            if let Some(event) = self.advance().await.unwrap_or_else(|error| self.recover(&error)) {
                return event;
            }
        }
    }

    async fn advance(&mut self) -> Result<Option<Event>, ApiError> {
        match &mut self.step {
            Step::List => self.list(None, Instant::now()).await.map(Some),
            Step::NextPage { token, started } => {
                let (token, started) = (token.clone(), *started);
                self.list(Some(token), started).await.map(Some)
            }
            &mut Step::EndList { started } => {
                (self.step, self.progress) = (Step::Resume, Progress::JustListed);
                Ok(Some(Event::Listed(self.synced_at(started))))
            }
            Step::Resume if self.count > self.query.max_watched => {
                (self.backoff, self.last_error) = (Backoff::new(), None);
                self.query.may_be_cached = true;
                (self.step, self.delay) =
                    (Step::List, Duration::from_secs(fastrand::u64(RELIST_SECONDS)));
                Ok(None)
            }
            Step::Resume => {
                let durations = if self.query.kind == Kind::ServiceCidr {
                    SERVICE_CIDR_WATCH_SECONDS
                } else {
                    WATCH_SECONDS
                };
                let duration = match self.progress {
                    Progress::JustListed | Progress::UpToDate => {
                        Duration::from_secs(fastrand::u64(durations))
                    }
                    Progress::CatchingUp => CATCH_UP_DURATION,
                };
                self.step = Step::Follow(self.query.watch(&self.version, duration).await?);
                self.replays.begin_watch();
                Ok(None)
            }
            Step::Follow(stream) => {
                let idle_timeout = if self.replays.is_replay_in_progress() {
                    REPLAY_IDLE_TIMEOUT
                } else {
                    Duration::MAX
                };
                let event = match (stream.due, timeout(idle_timeout, stream.next()).await) {
                    (_, Ok(Ok(Some(event)))) => return Ok(self.handle_event(event)),
                    (_, Ok(Err(error))) => return Err(error),
                    (due, Ok(Ok(None))) => self.end_watch(due),
                    (_, Err(_elapsed)) => None,
                };
                if !self.replays.end_replay() {
                    return Ok(event);
                }
                tracing::info!(
                    "listing {}s again: the objects that the server replayed differ from the known ones",
                    self.query.kind.name()
                );
                (self.step, self.delay) = (Step::List, self.backoff.next_delay());
                Ok(None)
            }
        }
    }

    fn synced_at(&self, moment: Instant) -> SyncedAt {
        SyncedAt { moment, from_api_server: self.query.from_api_server }
    }

    async fn list(&mut self, token: Option<String>, started: Instant) -> Result<Event, ApiError> {
        let is_first = token.is_none();
        let page = self.query.page(token).await?;
        if is_first && page.next.is_none() {
            self.check_complete(&page).await?;
        }
        if is_first {
            self.replays.begin_list(&page.version);
            self.count = 0;
        }
        self.count += page.objects.len();
        let names = page.objects.iter().filter_map(|decoded| decoded.name.as_ref());
        names.for_each(|name| self.replays.listed(name));
        self.version = page.version;
        self.step = match page.next {
            Some(token) => Step::NextPage { token, started },
            None => Step::EndList { started },
        };
        Ok(Event::Page { objects: page.objects, is_first })
    }

    /// Rejects a one-page list that cannot be complete.
    ///
    /// Every cluster has the Service `default/kubernetes` and its slice. But an API proxy that has
    /// lost its cache lists nothing, and one that has cached only the last page of a list returns
    /// only that page.
    async fn check_complete(&mut self, page: &Page) -> Result<(), ApiError> {
        let from_api_server = self.query.from_api_server;
        if self.query.kind == Kind::ServiceCidr {
            // A cluster that has this resource has at least one ServiceCIDR. If the cluster lacks
            // the resource, KubeEdge's MetaServer still answers from its cache, and a watch would
            // then crash KubeEdge's cloudcore.
            let is_from_cache = !from_api_server && (page.has_self_link || page.version.is_empty());
            let is_proven = !is_from_cache && !page.objects.is_empty();
            return if is_proven { Ok(()) } else { Err(ApiError::UnprovenList) };
        }
        let is_cache_lost = page.objects.is_empty()
            && match self.query.kind {
                Kind::Service | Kind::ServiceCidr | Kind::Slice => true,
                // A list of these kinds can really be empty, so it is rejected only if the server
                // has no Services either.
                Kind::Node | Kind::Import => !self.query.server_has_services().await?,
            };
        if is_cache_lost {
            return Err(ApiError::EmptyList);
        }
        match &self.sentinel {
            Some(name)
                if !from_api_server && page.objects.iter().all(|o| o.name != self.sentinel) =>
            {
                Err(ApiError::PartialList(name.to_string()))
            }
            // MetaServer answers with a list that has no version, instead of a 404, for a resource
            // that does not exist.
            None if self.query.kind == Kind::Import && page.version.is_empty() => {
                Err(ApiError::refused(&Default::default(), Some(404), None))
            }
            _ => Ok(()),
        }
    }

    fn handle_event(
        &mut self,
        WatchEvent { version, action, object }: WatchEvent,
    ) -> Option<Event> {
        if let Some(version) = &version {
            self.version.clone_from(version);
        }
        let decoded = || decode(self.query.kind, &object, None);
        match action {
            Action::Add | Action::Change => {
                let (decoded, is_added) = (decoded(), matches!(action, Action::Add));
                let is_new = |name| self.replays.is_new(name, version.as_deref(), is_added);
                let is_new = decoded.name.as_ref().is_none_or(is_new);
                self.count += usize::from(is_new && is_added);
                is_new.then_some(Event::Put(decoded))
            }
            Action::Delete => {
                self.count = self.count.saturating_sub(1);
                decoded().name.inspect(|n| self.replays.deleted(n)).map(Event::Deleted)
            }
            Action::Bookmark => None,
        }
    }

    /// Handles the end of a watch, and reports that the data is current if the watch ended on time.
    ///
    /// Nothing else proves that no change is missing. An event may be part of a backlog, a server
    /// that is shutting down ends its watches early, and a watch that ends late could not send its
    /// events fast enough.
    fn end_watch(&mut self, due: Instant) -> Option<Event> {
        let now = Instant::now();
        self.step = Step::Resume;
        if now + MAX_CLOCK_DRIFT < due {
            (self.progress, self.delay) = (Progress::CatchingUp, self.backoff.next_delay());
            return None;
        }
        self.progress = Progress::UpToDate;
        (self.backoff, self.slow_backoff) = (Backoff::new(), Backoff::slow());
        if self.last_error.take().is_some() {
            tracing::info!("watching {}s again", self.query.kind.name());
        }
        (now <= due + WATCH_GRACE).then(|| Event::Current(self.synced_at(due.min(now))))
    }

    /// Chooses the next step and the delay after an error. Returns the event to report, if any.
    fn recover(&mut self, error: &ApiError) -> Option<Event> {
        let was_watching = matches!(self.step, Step::Resume | Step::Follow(_));
        if let (Kind::Import, &ApiError::Refused { code: code @ (403 | 404), .. }) =
            (self.query.kind, error)
        {
            (self.step, self.delay) = (Step::List, self.backoff.next_delay());
            let is_gone = code == 404 && self.query.from_api_server;
            // A watch can get a 404 just because its API version was removed, so only a refused
            // list shows that the resource is not served.
            return (!was_watching).then(|| Event::Unserved { is_gone, reason: error.to_string() });
        }
        let is_denied = matches!(error, ApiError::Refused { code: 403 | 404, .. });
        let is_answered = !matches!(error, ApiError::Connection(_) | ApiError::Timeout);
        if self.query.kind == Kind::ServiceCidr && (is_denied || is_answered && !was_watching) {
            (self.step, self.delay) =
                (Step::List, error.retry_after() + self.slow_backoff.next_delay());
            // A range that the agent cannot watch may later be used for something other than
            // Services, so the agent forgets it.
            let is_gone = is_denied && self.query.from_api_server;
            return (!was_watching).then(|| Event::Unserved { is_gone, reason: error.to_string() });
        }
        // After an unreadable event the loop lists again, because a resumed watch would get the
        // same event.
        if error.is_version_expired() || matches!(error, ApiError::Unreadable(_)) {
            self.step = Step::List;
        } else if was_watching {
            self.step = Step::Resume;
        }
        // An expired version is the usual way for an outage to end, so the new list does not wait
        // for the long backoff that the outage has built up.
        let is_routine =
            error.is_version_expired() && was_watching && self.progress != Progress::JustListed;
        let delay =
            if is_routine { Backoff::new().next_delay() } else { self.backoff.next_delay() };
        (self.progress, self.delay) = (Progress::CatchingUp, error.retry_after() + delay);
        let reason = error.to_string();
        if is_routine {
            tracing::info!("listing {}s again: {reason}", self.query.kind.name());
            return None;
        }
        let is_new = self.last_error.replace(reason.clone()).is_none_or(|last| last != reason);
        is_new.then_some(Event::Failed(reason))
    }
}
