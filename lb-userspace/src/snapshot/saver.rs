//! When the snapshot is written: soon after a change, but seldom enough to spare an SD card.

use std::{collections::BTreeSet, io, time::Duration};

use lb_common::Address;
use tokio::{
    task::{JoinHandle, spawn_blocking},
    time::{Instant, sleep_until},
};
use tracing::{debug, error};

use super::{Header, Snapshot, Store};
use crate::{
    cluster::State,
    datapath::{Marks, Unsaved},
};

/// Changes come in bursts.
const SETTLE: Duration = Duration::from_secs(2);
const GAP: Duration = Duration::from_secs(60);

#[derive(Default)]
pub(super) struct Schedule {
    pub due: Option<Instant>,
    last: Option<Instant>,
}

impl Schedule {
    pub fn note_change(&mut self, now: Instant) {
        self.due.get_or_insert(self.last.map_or(now, |last| (last + GAP).max(now + SETTLE)));
    }

    pub fn note_save(&mut self, now: Instant) {
        (self.due, self.last) = (None, Some(now));
    }
}

pub struct Saver {
    store: Store,
    schedule: Schedule,
    unsaved: Unsaved,
    /// The frontends that have changed since the latest write began.
    newer: Marks,
    writing: Option<JoinHandle<io::Result<()>>>,
    failure: Option<io::ErrorKind>,
}

impl Saver {
    pub fn new(store: Store, unsaved: Unsaved) -> Self {
        let (schedule, newer) = Default::default();
        Self { store, schedule, unsaved, newer, writing: None, failure: None }
    }

    /// Call it before the maps get the change.
    pub fn note_change(&mut self, frontends: &BTreeSet<Address>) {
        self.schedule.note_change(Instant::now());
        for frontend in frontends {
            self.newer.add(frontend);
            if let Err(error) = self.unsaved.add(frontend) {
                error!("cannot mark {frontend} as newer than the snapshot: {error}");
            }
        }
    }

    /// Returns when [`Self::save`] is due. Safe to cancel.
    pub async fn wait(&mut self) {
        self.finish_writing().await;
        match self.schedule.due {
            Some(due) => sleep_until(due).await,
            None => std::future::pending().await,
        }
    }

    /// Writes from another thread, as a slow card must not hold up the maps.
    pub fn save(&mut self, state: &State) {
        self.schedule.note_save(Instant::now());
        self.newer = Marks::default();
        let header = Header::of(state);
        let (store, snapshot) = (self.store.clone(), Snapshot { header, objects: state.objects() });
        self.writing = Some(spawn_blocking(move || store.save(&snapshot)));
    }

    pub async fn flush(&mut self, state: &State) {
        self.finish_writing().await;
        if self.schedule.due.is_some() {
            self.save(state);
            self.finish_writing().await;
        }
    }

    async fn finish_writing(&mut self) {
        let Some(writing) = &mut self.writing else { return };
        let written = writing.await.unwrap_or_else(|error| Err(error.into()));
        self.writing = None;
        match written.and_then(|()| self.unsaved.set(self.newer.clone())) {
            Ok(()) => {
                self.failure = None;
                debug!("saved the snapshot");
            }
            Err(error) => {
                if self.failure.replace(error.kind()) != Some(error.kind()) {
                    error!("cannot save the snapshot in {}: {error}", self.store.folder.display());
                }
                self.schedule.note_change(Instant::now());
            }
        }
    }
}
