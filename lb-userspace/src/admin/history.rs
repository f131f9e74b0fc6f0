//! What has gone wrong on this node and for how long, kept for the morning after.

use std::{
    collections::HashSet,
    fs::File,
    io::{self, Read, Write},
    path::{Path, PathBuf},
    time::Duration,
};

use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};
use tokio::{task::JoinHandle, time::Instant};

use crate::util::disk;

/// Of each kind, so that a flood of one cannot hide the others.
const KEPT: usize = 100;
/// IncidentKind that returns within this time continues its episode.
const RELAPSE: SignedDuration = SignedDuration::from_mins(10);
/// Spares an SD card.
const SAVE_INTERVAL: Duration = Duration::from_secs(60);
/// After a power cut, an episode that was going on looks shorter by at most this.
const REFRESH_INTERVAL: Duration = Duration::from_secs(900);
const LARGEST_FILE: u64 = 1 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum IncidentKind {
    Ejection,
    /// A ClusterIP has lost its last backend.
    NoBackend,
    SourceLost,
}

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
pub struct Incident {
    pub kind: IncidentKind,
    /// The backend, the frontend or the source.
    pub subject: String,
    /// Its Service, or why the source was lost.
    pub detail: String,
    pub since: Timestamp,
    pub until: Option<Timestamp>,
    pub times: u32,
}

/// The file's format.
#[derive(Deserialize, Serialize)]
struct Saved {
    at: Timestamp,
    episodes: Vec<Incident>,
}

pub struct History {
    state_dir: PathBuf,
    episodes: Vec<Incident>,
    /// The subjects of those that the last agent left open.
    pub interrupted: HashSet<String>,
    saved_at: Option<Instant>,
    has_changed: bool,
}

fn files(state_dir: &Path) -> [PathBuf; 2] {
    ["history", "history.draft"].map(|name| state_dir.join(name))
}

pub fn remove(state_dir: &Path) -> io::Result<()> {
    files(state_dir).iter().try_for_each(|file| disk::remove(file))
}

impl History {
    /// What was going on when the last agent saved counts as having ended then.
    pub fn load(state_dir: &Path) -> Self {
        let file = File::open(&files(state_dir)[0]).map(io::BufReader::new).ok();
        let saved = file.and_then(|file| serde_json::from_reader(file.take(LARGEST_FILE)).ok());
        let open =
            saved.iter().flat_map(|saved: &Saved| &saved.episodes).filter(|e| e.until.is_none());
        let interrupted = open.map(|episode| episode.subject.clone()).collect();
        let episodes = saved.into_iter().flat_map(|Saved { at, episodes }| {
            episodes.into_iter().map(move |e| Incident { until: e.until.or(Some(at)), ..e })
        });
        let episodes = episodes.collect();
        Self {
            state_dir: state_dir.into(),
            episodes,
            interrupted,
            saved_at: None,
            has_changed: false,
        }
    }

    /// Oldest first.
    pub fn episodes(&self) -> &[Incident] {
        &self.episodes
    }

    pub fn begin(&mut self, kind: IncidentKind, subject: String, detail: String, now: Timestamp) {
        match self.latest(kind, &subject) {
            Some(Incident { until: None, .. }) => return,
            Some(last) if last.until.is_some_and(|end| now.duration_since(end).abs() < RELAPSE) => {
                (last.until, last.times, last.detail) =
                    (None, last.times.saturating_add(1), detail);
            }
            _ => {
                self.make_room(kind);
                self.episodes.push(Incident {
                    kind,
                    subject,
                    detail,
                    since: now,
                    until: None,
                    times: 1,
                });
            }
        }
        self.has_changed = true;
    }

    pub fn end(&mut self, kind: IncidentKind, subject: &str, now: Timestamp) {
        if let Some(episode) = self.latest(kind, subject).filter(|e| e.until.is_none()) {
            episode.until = Some(now);
            self.has_changed = true;
        }
    }

    fn latest(&mut self, kind: IncidentKind, subject: &str) -> Option<&mut Incident> {
        self.episodes.iter_mut().rfind(|e| e.kind == kind && e.subject == subject)
    }

    /// The oldest that has ended goes first.
    fn make_room(&mut self, kind: IncidentKind) {
        let of_kind = || self.episodes.iter().enumerate().filter(|(_, e)| e.kind == kind);
        if of_kind().count() >= KEPT
            && let Some((index, _)) = of_kind().min_by_key(|(_, e)| e.until.is_none())
        {
            self.episodes.remove(index);
        }
    }

    pub fn next_save(&self) -> Option<Instant> {
        let is_going_on = || self.episodes.iter().any(|episode| episode.until.is_none());
        let gap = if self.has_changed {
            SAVE_INTERVAL
        } else {
            is_going_on().then_some(REFRESH_INTERVAL)?
        };
        Some(self.saved_at.map_or_else(Instant::now, |last| last + gap))
    }

    /// Writes from another thread. A failure costs only the next agent's view of the past.
    pub fn save(&mut self) -> JoinHandle<()> {
        (self.saved_at, self.has_changed) = (Some(Instant::now()), false);
        let saved = Saved { at: Timestamp::now(), episodes: self.episodes.clone() };
        let [path, draft] = files(&self.state_dir);
        tokio::task::spawn_blocking(move || {
            let write = |mut file: &File| file.write_all(&serde_json::to_vec(&saved)?);
            if let Err(error) = disk::replace(&path, &draft, write) {
                tracing::debug!("cannot save the history: {error}");
            }
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn minute(number: i64) -> Timestamp {
        Timestamp::from_second(60 * number).unwrap()
    }

    #[test]
    fn neither_flapping_nor_a_flood_hides_other_trouble() {
        let mut history = History::load(Path::new("/nowhere"));
        history.begin(IncidentKind::SourceLost, "API".into(), String::new(), minute(0));
        history.begin(IncidentKind::Ejection, "lasting".into(), String::new(), minute(0));
        for number in 0..1000 {
            history.begin(
                IncidentKind::Ejection,
                "flapping".into(),
                String::new(),
                minute(2 * number),
            );
            history.end(IncidentKind::Ejection, "flapping", minute(2 * number + 1));
        }
        let flapping = &history.episodes()[2];
        assert_eq!(
            (flapping.since, flapping.until, flapping.times),
            (minute(0), Some(minute(1999)), 1000)
        );
        for number in 200..1200 {
            history.begin(
                IncidentKind::Ejection,
                "flapping".into(),
                String::new(),
                minute(20 * number),
            );
            history.end(IncidentKind::Ejection, "flapping", minute(20 * number + 1));
        }
        assert_eq!(history.episodes().len(), KEPT + 1);
        assert_eq!([0, 1].map(|index| &history.episodes()[index].subject), ["API", "lasting"]);
    }

    #[tokio::test]
    async fn an_episode_is_saved_again_for_as_long_as_it_goes_on() {
        let folder = tempfile::tempdir().unwrap();
        let mut history = History::load(folder.path());
        history.begin(IncidentKind::SourceLost, "API".into(), String::new(), minute(0));
        history.save().await.unwrap();
        assert!(history.next_save() > Some(Instant::now() + SAVE_INTERVAL));
        assert_eq!(History::load(folder.path()).interrupted, ["API".into()].into());
        history.end(IncidentKind::SourceLost, "API", minute(1));
        history.save().await.unwrap();
        assert_eq!(history.next_save(), None);
    }

    #[test]
    fn the_first_format_opens_and_a_damaged_file_is_no_history() {
        let folder = tempfile::tempdir().unwrap();
        let text = r#"{"at":"1970-01-01T00:09:00Z","episodes":[{"kind":"noBackend","subject":"s",
            "detail":"d","since":"1970-01-01T00:01:00Z","until":null,"times":2}]}"#;
        std::fs::write(folder.path().join("history"), text).unwrap();
        let (subject, detail, until) = ("s".into(), "d".into(), Some(minute(9)));
        let episode = Incident {
            kind: IncidentKind::NoBackend,
            subject,
            detail,
            since: minute(1),
            until,
            times: 2,
        };
        assert_eq!(History::load(folder.path()).episodes(), [episode]);
        std::fs::write(folder.path().join("history"), &text[..70]).unwrap();
        assert_eq!(History::load(folder.path()).episodes(), []);
    }
}
