//! The list-then-watch loop for one kind of object, with its recovery from errors.

use std::{ops::RangeInclusive, time::Duration};

use futures::{StreamExt, stream::BoxStream};
use tokio::time::{Instant, sleep};

use super::{
    backoff::Backoff,
    error::ApiError,
    proxy::{Guard, Origin},
    request::{Query, Stream, WATCH_GRACE},
    wire::{Action, WatchEvent},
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
/// The pause between the lists of objects that are too many to watch. An idle kubelet reports about
/// as often, so even an uncompressed list costs little more than the watch would.
const RELIST_SECONDS: RangeInclusive<u64> = 240..=300;
/// The duration of the first watch after an error. It is short, because only a watch that ends on
/// time shows that the agent has caught up.
const CATCH_UP_DURATION: Duration = Duration::from_secs(5);
/// How early a watch may end and still count as on time, since the server's clock may run faster
/// than this node's.
const MAX_CLOCK_DRIFT: Duration = Duration::from_secs(1);

/// A time at which a watch was up to date, and the origin of the answer that showed it.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct SyncedAt {
    pub moment: Instant,
    pub origin: Origin,
}

impl SyncedAt {
    pub fn by_api_server(moment: Instant) -> Self {
        Self { moment, origin: Origin::ApiServer }
    }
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
    guard: Guard,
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

/// Lists and watches what `query` selects, and retries after every error. The stream ends only if
/// the server turns out to be KubeEdge's MetaServer, which needs another loop.
pub fn watch(query: Query) -> BoxStream<'static, Event> {
    let watch = Watch {
        query,
        guard: Guard::default(),
        count: 0,
        step: Step::List,
        version: String::new(),
        progress: Progress::CatchingUp,
        backoff: Backoff::new(),
        slow_backoff: Backoff::slow(),
        delay: Duration::ZERO,
        last_error: None,
    };
    futures::stream::unfold(watch, |mut watch| async { Some((watch.next().await?, watch)) }).boxed()
}

impl Watch {
    async fn next(&mut self) -> Option<Event> {
        loop {
            if !self.delay.is_zero() {
                sleep(std::mem::take(&mut self.delay)).await;
            }
            let event = match self.advance().await {
                Ok(event) => event,
                Err(ApiError::MetaServer) => return None,
                Err(error) => self.recover(&error),
            };
            if event.is_some() {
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
                if self.guard.origin() == Origin::Cache {
                    // No watch could supply what a cached list lacks.
                    (self.step, self.delay) = (Step::List, self.backoff.next_delay());
                }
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
                let stream = self.guard.watch(&mut self.query, &self.version, duration).await?;
                self.step = Step::Follow(stream);
                Ok(None)
            }
            Step::Follow(stream) => Ok(match (stream.due, stream.next().await?) {
                (_, Some(event)) => self.handle_event(event),
                (due, None) => self.end_watch(due),
            }),
        }
    }

    fn synced_at(&self, moment: Instant) -> SyncedAt {
        SyncedAt { moment, origin: self.guard.origin() }
    }

    async fn list(&mut self, token: Option<String>, started: Instant) -> Result<Event, ApiError> {
        let is_first = token.is_none();
        let page = self.guard.page(&mut self.query, token).await?;
        self.count = page.objects.len() + if is_first { 0 } else { self.count };
        self.version = page.version;
        self.step = match page.next {
            Some(token) => Step::NextPage { token, started },
            None => Step::EndList { started },
        };
        Ok(Event::Page { objects: page.objects, is_first })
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
                self.count += usize::from(matches!(action, Action::Add));
                Some(Event::Put(decoded()))
            }
            Action::Delete => {
                self.count = self.count.saturating_sub(1);
                decoded().name.map(Event::Deleted)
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
            let is_gone = code == 404 && self.query.has_audit_id;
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
            let is_gone = is_denied && self.query.has_audit_id;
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
