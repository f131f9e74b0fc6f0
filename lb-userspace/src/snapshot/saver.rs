//! Decides when the snapshot is written: soon after a change, but rarely enough not to wear out an
//! SD card.

use std::{collections::BTreeSet, io, time::Duration};

use jiff::Timestamp;
use lb_common::Address;
use tokio::{
    task::{JoinHandle, spawn_blocking},
    time::{Instant, sleep_until},
};
use tracing::{debug, error};

use super::{Header, Snapshot, Store};
use crate::{
    cluster::State,
    datapath::{FrontendBitmap, Unsaved},
};

/// How long a save waits after a change, since changes tend to come in bursts.
const DEBOUNCE: Duration = Duration::from_secs(2);
const MIN_SAVE_INTERVAL: Duration = Duration::from_secs(60);

#[derive(Default)]
pub(super) struct Schedule {
    /// When the next save is due, or `None` if nothing has changed since the last save began.
    pub due: Option<Instant>,
    last_save: Option<Instant>,
}

impl Schedule {
    pub fn note_change(&mut self, now: Instant) {
        self.due.get_or_insert(
            self.last_save
                .map_or(now, |last_save| (last_save + MIN_SAVE_INTERVAL).max(now + DEBOUNCE)),
        );
    }

    pub fn note_save(&mut self, now: Instant) {
        (self.due, self.last_save) = (None, Some(now));
    }
}

pub struct Saver {
    /// When the objects were last known to be current, if ever.
    pub current_at: Option<Timestamp>,
    store: Store,
    schedule: Schedule,
    /// Marks, in a pinned map, the frontends that are newer in the kernel than in the snapshot on
    /// disk, so that a restarted agent does not roll them back.
    unsaved: Unsaved,
    /// The frontends that have changed since the latest save began. They stay marked after that
    /// save succeeds.
    changed_since_save: FrontendBitmap,
    /// The save that is running on another thread, if any.
    writing: Option<JoinHandle<io::Result<()>>>,
    /// The kind of error of the last save, so that a lasting error is logged only once.
    last_error: Option<io::ErrorKind>,
}

impl Saver {
    pub fn new(store: Store, unsaved: Unsaved) -> Self {
        let (current_at, schedule, changed_since_save, writing, last_error) = Default::default();
        Self { current_at, store, schedule, unsaved, changed_since_save, writing, last_error }
    }

    /// Schedules a save and marks `frontends` as unsaved. Call it before the change is written to
    /// the maps, so that a crash cannot leave a changed frontend unmarked.
    pub fn note_change(&mut self, frontends: &BTreeSet<Address>) {
        self.schedule.note_change(Instant::now());
        for frontend in frontends {
            self.changed_since_save.add(frontend);
            if let Err(error) = self.unsaved.add(frontend) {
                error!("cannot mark {frontend} as newer than the snapshot: {error}");
            }
        }
    }

    /// Waits until [`Self::save`] is due. It is safe to cancel.
    pub async fn wait(&mut self) {
        self.finish_writing().await;
        match self.schedule.due {
            Some(due) => sleep_until(due).await,
            None => std::future::pending().await,
        }
    }

    /// Starts a save on another thread, because a slow disk must not delay updates of the maps.
    pub fn save(&mut self, state: &State) {
        self.schedule.note_save(Instant::now());
        self.changed_since_save = FrontendBitmap::default();
        let header = Header::of(state, self.current_at);
        let (store, snapshot) = (self.store.clone(), Snapshot { header, objects: state.objects() });
        self.writing = Some(spawn_blocking(move || store.save(&snapshot)));
    }

    /// Saves any pending change now, and waits until it is on disk.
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
        match written.and_then(|()| self.unsaved.set(self.changed_since_save.clone())) {
            Ok(()) => {
                self.last_error = None;
                debug!("saved the snapshot");
            }
            Err(error) => {
                if self.last_error.replace(error.kind()) != Some(error.kind()) {
                    error!("cannot save the snapshot in {}: {error}", self.store.folder.display());
                }
                self.schedule.note_change(Instant::now());
            }
        }
    }
}
