//! Lists, then watches, and recovers from whatever stops either.

use std::{ops::RangeInclusive, time::Duration};

use futures::{StreamExt, stream::BoxStream};
use tokio::time::{Instant, sleep};

use super::{
    backoff::Backoff,
    fault::Fault,
    request::{GRACE, Query, Stream},
    wire::{Action, WatchEvent},
};
use crate::{
    cluster::{Kind, Name},
    source::decode::{Decoded, decode},
};

/// A watch's length in seconds. With the grace and a pause, silence costs less than a minute.
const TERM: RangeInclusive<u64> = 40..=48;
/// The first watch after a fault is short, since its end is what shows that it has caught up.
const TRIAL_TERM: Duration = Duration::from_secs(5);
/// The server's clock may run faster than ours.
const DRIFT: Duration = Duration::from_secs(1);

pub enum Event {
    Page {
        objects: Vec<Decoded>,
        is_first: bool,
    },
    /// The pages since the first one were everything at this moment.
    Listed(Instant),
    Put(Decoded),
    Deleted(Name),
    /// Nothing from before this moment is still to come.
    Current(Instant),
    /// Sent once while the reason stays the same, as an outage can last for days.
    Failed(String),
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
    step: Step,
    /// Where a watch resumes.
    version: String,
    /// Whether a list or a trial has shown it current since the last fault.
    is_steady: bool,
    /// Whether this is the first watch after a list. A server that refuses that one is at fault.
    is_just_listed: bool,
    backoff: Backoff,
    pause: Duration,
    reported: Option<String>,
}

/// Never ends.
pub fn watch(query: Query) -> BoxStream<'static, Event> {
    let watch = Watch {
        query,
        step: Step::List,
        version: String::new(),
        is_steady: false,
        is_just_listed: false,
        backoff: Backoff::new(),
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
                Ok(Some(Event::Listed(started)))
            }
            Step::Resume => {
                let term = Duration::from_secs(fastrand::u64(TERM));
                let term = if self.is_steady { term } else { TRIAL_TERM };
                self.step = Step::Follow(self.query.watch(&self.version, term).await?);
                Ok(None)
            }
            Step::Follow(stream) => match (stream.due, stream.next().await?) {
                (_, Some(event)) => Ok(self.take(event)),
                (due, None) => Ok(self.end_watch(due)),
            },
        }
    }

    async fn list(&mut self, token: Option<String>, started: Instant) -> Result<Event, Fault> {
        let is_first = token.is_none();
        let page = self.query.page(token).await?;
        // Every cluster has `default/kubernetes` and its slice, but a proxy that has lost its store
        // lists nothing. A selector may well match no Node, so there the Services decide.
        if is_first
            && page.objects.is_empty()
            && page.next.is_none()
            && (self.query.kind != Kind::Node || !self.query.server_has_services().await?)
        {
            return Err(Fault::EmptyList);
        }
        self.version = page.version;
        self.step = match page.next {
            Some(token) => Step::NextPage { token, started },
            None => Step::EndList { started },
        };
        Ok(Event::Page { objects: page.objects, is_first })
    }

    fn take(&mut self, WatchEvent { version, action, object }: WatchEvent) -> Option<Event> {
        if let Some(version) = version {
            self.version = version;
        }
        match action {
            Action::Put => Some(Event::Put(decode(self.query.kind, &object, None))),
            Action::Delete => decode(self.query.kind, &object, None).name.map(Event::Deleted),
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
        (self.is_steady, self.backoff) = (true, Backoff::new());
        if self.reported.take().is_some() {
            tracing::info!("watching {}s again", self.query.kind.name());
        }
        (now <= due + GRACE).then(|| Event::Current(due.min(now)))
    }

    fn recover(&mut self, fault: &Fault) -> Option<Event> {
        let was_watching = matches!(self.step, Step::Resume | Step::Follow(_));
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
