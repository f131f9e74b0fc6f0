//! Lists, then watches, and recovers from whatever stops either.

use std::{ops::RangeInclusive, time::Duration};

use futures::{StreamExt, stream::BoxStream};
use tokio::time::{Instant, sleep, timeout};

use super::{
    backoff::Backoff,
    fault::Fault,
    replay::Replays,
    request::{GRACE, Query, Stream},
    wire::{Action, Page, WatchEvent},
};
use crate::{
    cluster::{Kind, Name},
    source::decode::{Decoded, decode},
};

/// A watch's length in seconds. With the grace and a pause, silence costs less than a minute.
const TERM: RangeInclusive<u64> = 40..=48;
/// ServiceCIDRs hardly ever change, and the data's age does not count them.
const SERVICE_CIDR_TERM: RangeInclusive<u64> = 240..=290;
/// The first watch after a fault is short, since its end is what shows that it has caught up.
const TRIAL_TERM: Duration = Duration::from_secs(5);
/// The server's clock may run faster than ours.
const DRIFT: Duration = Duration::from_secs(1);
/// A replay has no mark at its end.
const REPLAY_LULL: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct SyncedAt {
    pub moment: Instant,
    pub from_api_server: bool,
}

pub enum Event {
    Page {
        objects: Vec<Decoded>,
        is_first: bool,
    },
    /// The pages since the first one were everything at this moment.
    Listed(SyncedAt),
    Put(Decoded),
    Deleted(Name),
    /// Nothing from before this moment is still to come.
    Current(SyncedAt),
    /// Sent once while the reason stays the same, as an outage can last for days.
    Failed(String),
    /// An optional kind is not served to this agent. `is_gone` if its objects should be forgotten.
    Unserved {
        is_gone: bool,
        reason: String,
    },
}

enum Step {
    List,
    NextPage { token: String, started: Instant },
    EndList { started: Instant },
    Resume,
    Follow(Stream),
}

struct Watch {
    query: Query,
    /// What every true list has.
    sentinel: Option<Name>,
    replays: Replays,
    step: Step,
    /// Where a watch resumes.
    version: String,
    /// Whether a list or a trial has shown it current since the last fault.
    is_steady: bool,
    /// Whether this is the first watch after a list. A server that refuses that one is at fault.
    is_just_listed: bool,
    backoff: Backoff,
    /// Between requests for ServiceCIDRs that are not served.
    slow_backoff: Backoff,
    pause: Duration,
    reported: Option<String>,
}

/// Never ends.
pub fn watch(query: Query, sentinel: Option<Name>) -> BoxStream<'static, Event> {
    let watch = Watch {
        query,
        sentinel,
        replays: Replays::default(),
        step: Step::List,
        version: String::new(),
        is_steady: false,
        is_just_listed: false,
        backoff: Backoff::new(),
        slow_backoff: Backoff::slow(),
        pause: Duration::ZERO,
        reported: None,
    };
    futures::stream::unfold(watch, |mut watch| async { Some((watch.next().await, watch)) }).boxed()
}

impl Watch {
    async fn next(&mut self) -> Event {
        loop {
            if !self.pause.is_zero() {
                sleep(std::mem::take(&mut self.pause)).await;
            }
            if let Some(event) = self.advance().await.unwrap_or_else(|fault| self.recover(&fault)) {
                return event;
            }
        }
    }

    async fn advance(&mut self) -> Result<Option<Event>, Fault> {
        match &mut self.step {
            Step::List => self.list(None, Instant::now()).await.map(Some),
            Step::NextPage { token, started } => {
                let (token, started) = (token.clone(), *started);
                self.list(Some(token), started).await.map(Some)
            }
            &mut Step::EndList { started } => {
                (self.step, self.is_steady, self.is_just_listed) = (Step::Resume, true, true);
                Ok(Some(Event::Listed(self.heard(started))))
            }
            Step::Resume => {
                let terms =
                    if self.query.kind == Kind::ServiceCidr { SERVICE_CIDR_TERM } else { TERM };
                let term = Duration::from_secs(fastrand::u64(terms));
                let term = if self.is_steady { term } else { TRIAL_TERM };
                self.step = Step::Follow(self.query.watch(&self.version, term).await?);
                self.replays.begin_watch();
                Ok(None)
            }
            Step::Follow(stream) => {
                let lull =
                    if self.replays.await_comparison() { REPLAY_LULL } else { Duration::MAX };
                let event = match (stream.due, timeout(lull, stream.next()).await) {
                    (_, Ok(Ok(Some(event)))) => return Ok(self.take(event)),
                    (_, Ok(Err(fault))) => return Err(fault),
                    (due, Ok(Ok(None))) => self.end_watch(due),
                    (_, Err(_lull)) => None,
                };
                if !self.replays.need_a_list() {
                    return Ok(event);
                }
                tracing::info!("listing {}s again: a replay differs", self.query.kind.name());
                (self.step, self.pause) = (Step::List, self.backoff.pause());
                Ok(None)
            }
        }
    }

    fn heard(&self, moment: Instant) -> SyncedAt {
        SyncedAt { moment, from_api_server: self.query.from_api_server }
    }

    async fn list(&mut self, token: Option<String>, started: Instant) -> Result<Event, Fault> {
        let is_first = token.is_none();
        let page = self.query.page(token).await?;
        if is_first && page.next.is_none() {
            self.check_whole(&page).await?;
        }
        if is_first {
            self.replays.begin_list(&page.version);
        }
        let names = page.objects.iter().filter_map(|decoded| decoded.name.as_ref());
        names.for_each(|name| self.replays.listed(name));
        self.version = page.version;
        self.step = match page.next {
            Some(token) => Step::NextPage { token, started },
            None => Step::EndList { started },
        };
        Ok(Event::Page { objects: page.objects, is_first })
    }

    /// Every cluster has `default/kubernetes` and its slice, but a proxy that has lost its store
    /// lists nothing, and one that has kept the last page of a list has only that.
    async fn check_whole(&mut self, page: &Page) -> Result<(), Fault> {
        let from_api_server = self.query.from_api_server;
        if self.query.kind == Kind::ServiceCidr {
            // A cluster that has the resource has one of them. For a cluster that lacks it,
            // MetaServer answers from its store, and a watch would crash KubeEdge's cloudcore.
            let is_from_store = !from_api_server && (page.has_self_link || page.version.is_empty());
            let is_proven = !is_from_store && !page.objects.is_empty();
            return if is_proven { Ok(()) } else { Err(Fault::UnprovenList) };
        }
        let is_lost = page.objects.is_empty()
            && match self.query.kind {
                Kind::Service | Kind::ServiceCidr | Kind::Slice => true,
                // A selector may well match no Node, so for the rest the Services decide.
                Kind::Node | Kind::Import => !self.query.server_has_services().await?,
            };
        if is_lost {
            return Err(Fault::EmptyList);
        }
        match &self.sentinel {
            Some(name)
                if !from_api_server && page.objects.iter().all(|o| o.name != self.sentinel) =>
            {
                Err(Fault::PartialList(name.to_string()))
            }
            // What MetaServer makes of a resource that does not exist.
            None if self.query.kind == Kind::Import && page.version.is_empty() => {
                Err(Fault::refused(&Default::default(), Some(404), None))
            }
            _ => Ok(()),
        }
    }

    fn take(&mut self, WatchEvent { version, action, object }: WatchEvent) -> Option<Event> {
        if let Some(version) = &version {
            self.version.clone_from(version);
        }
        let decoded = || decode(self.query.kind, &object, None);
        match action {
            Action::Add | Action::Change => {
                let (decoded, is_added) = (decoded(), matches!(action, Action::Add));
                let is_news = |name| self.replays.is_news(name, version.as_deref(), is_added);
                decoded.name.as_ref().is_none_or(is_news).then_some(Event::Put(decoded))
            }
            Action::Delete => {
                decoded().name.inspect(|n| self.replays.deleted(n)).map(Event::Deleted)
            }
            Action::None => None,
        }
    }

    /// Only an end on time shows that nothing is missing. An event may be part of a backlog, a
    /// server that stops ends its watches early, and one that ends late could not send fast enough.
    fn end_watch(&mut self, due: Instant) -> Option<Event> {
        let now = Instant::now();
        (self.step, self.is_just_listed) = (Step::Resume, false);
        if now + DRIFT < due {
            (self.is_steady, self.pause) = (false, self.backoff.pause());
            return None;
        }
        (self.is_steady, self.backoff, self.slow_backoff) = (true, Backoff::new(), Backoff::slow());
        if self.reported.take().is_some() {
            tracing::info!("watching {}s again", self.query.kind.name());
        }
        (now <= due + GRACE).then(|| Event::Current(self.heard(due.min(now))))
    }

    fn recover(&mut self, fault: &Fault) -> Option<Event> {
        let was_watching = matches!(self.step, Step::Resume | Step::Follow(_));
        if let (Kind::Import, &Fault::Refused { code: code @ (403 | 404), .. }) =
            (self.query.kind, fault)
        {
            (self.step, self.pause) = (Step::List, self.backoff.pause());
            let is_gone = code == 404 && self.query.from_api_server;
            // A watch may only have lost its API version.
            return (!was_watching).then(|| Event::Unserved { is_gone, reason: fault.to_string() });
        }
        let is_denied = matches!(fault, Fault::Refused { code: 403 | 404, .. });
        let is_answered = !matches!(fault, Fault::Connection(_) | Fault::Silence);
        if self.query.kind == Kind::ServiceCidr && (is_denied || is_answered && !was_watching) {
            (self.step, self.pause) = (Step::List, fault.retry_after() + self.slow_backoff.pause());
            // A range that cannot be followed may come to be someone else's, so it is not kept.
            let is_gone = is_denied && self.query.from_api_server;
            return (!was_watching).then(|| Event::Unserved { is_gone, reason: fault.to_string() });
        }
        // Resuming would meet an unreadable event again.
        if fault.is_lost_version() || matches!(fault, Fault::Unreadable(_)) {
            self.step = Step::List;
        } else if was_watching {
            self.step = Step::Resume;
        }
        // The usual end of an outage, which must not wait out that outage's backoff.
        let is_just_listed = std::mem::take(&mut self.is_just_listed);
        let is_routine = fault.is_lost_version() && was_watching && !is_just_listed;
        let pause = if is_routine { Backoff::new().pause() } else { self.backoff.pause() };
        (self.is_steady, self.pause) = (false, fault.retry_after() + pause);
        let reason = fault.to_string();
        if is_routine {
            tracing::info!("listing {}s again: {reason}", self.query.kind.name());
            return None;
        }
        let is_news = self.reported.replace(reason.clone()).is_none_or(|last| last != reason);
        is_news.then_some(Event::Failed(reason))
    }
}
