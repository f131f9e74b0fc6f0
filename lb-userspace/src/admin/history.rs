//! The history of incidents on this node, such as ejections and outages. It is saved on disk, so
//! that `nearside status` can show later what went wrong and for how long.

use std::{
    collections::HashSet,
    fmt,
    fs::File,
    io::{self, Read, Write},
    path::{Path, PathBuf},
    time::Duration,
};

use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};
use tokio::{task::JoinHandle, time::Instant};

use crate::util::disk;

/// The limit is for each kind, so that a flood of one kind cannot evict the others.
const MAX_INCIDENTS_PER_KIND: usize = 100;
/// An incident that recurs within this time of its end is reopened rather than listed again.
const MERGE_WINDOW: SignedDuration = SignedDuration::from_mins(10);
/// The history is saved no more often than this, so as not to wear out an SD card.
const SAVE_INTERVAL: Duration = Duration::from_secs(60);
/// How often the history is saved while an incident is open. After a power cut, that incident
/// appears shorter by at most this time.
const REFRESH_INTERVAL: Duration = Duration::from_secs(900);
const MAX_FILE_BYTES: u64 = 1 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum IncidentKind {
    /// A backend was ejected.
    Ejection,
    /// A ClusterIP lost its last backend.
    NoBackend,
    /// The source of the cluster state could not be read.
    SourceLost,
    /// A peer's node was dead.
    PeerLost,
    /// A peer's node was up, but its agent was not heard.
    AgentLost,
    /// A floating IP passed to another node. Such an incident ends as it begins.
    AddressMoved,
    /// A device outside the pool answered for a floating IP.
    AddressConflict,
}

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
pub struct Incident {
    pub kind: IncidentKind,
    /// The backend, frontend, source, peer or floating IP that was affected.
    pub subject: String,
    /// The Service that was affected, the reason why the source was lost, the peer's address, the
    /// old and the new holder of a moved address, or the other device's MAC address.
    pub detail: String,
    pub since: Timestamp,
    /// When the incident ended, or `None` while it is open.
    pub until: Option<Timestamp>,
    /// How many times the incident has occurred, counting recurrences within [`MERGE_WINDOW`].
    pub times: u32,
}

impl fmt::Display for Incident {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { kind, subject, detail, .. } = self;
        match kind {
            IncidentKind::Ejection => write!(f, "backend {subject} of {detail} was out"),
            IncidentKind::NoBackend => write!(f, "{detail} had no backend at {subject}"),
            IncidentKind::SourceLost => write!(f, "{subject} was lost: {detail}"),
            IncidentKind::PeerLost => write!(f, "node {subject} was down"),
            IncidentKind::AgentLost => write!(f, "the agent on {subject} was silent"),
            IncidentKind::AddressMoved => write!(f, "{subject} moved {detail}"),
            IncidentKind::AddressConflict => write!(f, "device {detail} answered for {subject}"),
        }
    }
}

/// The content of the history file. Other releases read it too, so the stored names must not
/// change.
#[derive(Default, Deserialize, Serialize)]
struct Saved {
    at: Timestamp,
    #[serde(rename = "episodes")]
    incidents: Vec<Incident>,
    /// The incidents of the kinds that release 0.1.0 does not know. That release would reject the
    /// whole file if they were in `incidents`.
    #[serde(default)]
    pool: Vec<Incident>,
}

pub struct History {
    state_dir: PathBuf,
    incidents: Vec<Incident>,
    /// The subjects of the incidents that were still open when the previous agent last saved.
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
    /// Loads the saved history. An incident that was open at the last save counts as having ended
    /// at that time.
    pub fn load(state_dir: &Path) -> Self {
        let file = File::open(&files(state_dir)[0]).map(io::BufReader::new).ok();
        let saved: Option<Saved> =
            file.and_then(|file| serde_json::from_reader(file.take(MAX_FILE_BYTES)).ok());
        let Saved { at, mut incidents, pool } = saved.unwrap_or_default();
        // Each list keeps its own order, which the times do not give if the clock has stepped.
        let mut place = 0;
        for incident in pool {
            place += incidents[place..].iter().take_while(|e| e.since <= incident.since).count();
            incidents.insert(place, incident);
            place += 1;
        }
        let mut interrupted = HashSet::new();
        for incident in incidents.iter_mut().filter(|incident| incident.until.is_none()) {
            interrupted.insert(incident.subject.clone());
            incident.until = Some(at);
        }
        Self {
            state_dir: state_dir.into(),
            incidents,
            interrupted,
            saved_at: None,
            has_changed: false,
        }
    }

    /// Returns the incidents, oldest first.
    pub fn incidents(&self) -> &[Incident] {
        &self.incidents
    }

    /// Returns the incidents of a kind that have not ended.
    pub fn open(&self, kind: IncidentKind) -> impl Iterator<Item = &Incident> {
        self.incidents
            .iter()
            .filter(move |incident| incident.kind == kind && incident.until.is_none())
    }

    pub fn begin(&mut self, kind: IncidentKind, subject: String, detail: String, now: Timestamp) {
        match self.latest(kind, &subject) {
            Some(Incident { until: None, .. }) => return,
            // Moves are never merged, because each has its own direction and time.
            Some(last)
                if kind != IncidentKind::AddressMoved
                    && last
                        .until
                        .is_some_and(|end| now.duration_since(end).abs() < MERGE_WINDOW) =>
            {
                (last.until, last.times, last.detail) =
                    (None, last.times.saturating_add(1), detail);
            }
            _ => {
                self.make_room(kind);
                self.incidents.push(Incident {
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
        if let Some(incident) = self.latest(kind, subject).filter(|e| e.until.is_none()) {
            incident.until = Some(now);
            self.has_changed = true;
        }
    }

    /// Reopens the subject's incident that the previous agent left open, if there is one.
    pub fn resume(&mut self, subject: &str) {
        let of_subject = self.incidents.iter_mut().filter(|e| e.subject == subject);
        if self.interrupted.remove(subject)
            && let Some(incident) = of_subject.max_by_key(|incident| incident.until)
        {
            (incident.until, self.has_changed) = (None, true);
        }
    }

    fn latest(&mut self, kind: IncidentKind, subject: &str) -> Option<&mut Incident> {
        self.incidents.iter_mut().rfind(|e| e.kind == kind && e.subject == subject)
    }

    /// Removes one incident if the kind is at its limit: the oldest that has ended, or else the
    /// oldest of all.
    fn make_room(&mut self, kind: IncidentKind) {
        let of_kind = || self.incidents.iter().enumerate().filter(|(_, e)| e.kind == kind);
        if of_kind().count() >= MAX_INCIDENTS_PER_KIND
            && let Some((index, _)) = of_kind().min_by_key(|(_, e)| e.until.is_none())
        {
            self.incidents.remove(index);
        }
    }

    pub fn next_save(&self) -> Option<Instant> {
        let has_open_incident = || self.incidents.iter().any(|incident| incident.until.is_none());
        let interval = if self.has_changed {
            SAVE_INTERVAL
        } else {
            has_open_incident().then_some(REFRESH_INTERVAL)?
        };
        Some(self.saved_at.map_or_else(Instant::now, |last| last + interval))
    }

    /// Saves on another thread. A failure is only logged, since it merely leaves the next agent
    /// with an older history.
    pub fn save(&mut self) -> JoinHandle<()> {
        (self.saved_at, self.has_changed) = (Some(Instant::now()), false);
        let (incidents, pool) = self.incidents.iter().cloned().partition(|incident| {
            use IncidentKind::{Ejection, NoBackend, SourceLost};
            matches!(incident.kind, Ejection | NoBackend | SourceLost)
        });
        let saved = Saved { at: Timestamp::now(), incidents, pool };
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
    fn neither_flapping_nor_a_flood_evicts_other_incidents() {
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
        let flapping = &history.incidents()[2];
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
        assert_eq!(history.incidents().len(), MAX_INCIDENTS_PER_KIND + 1);
        assert_eq!([0, 1].map(|index| &history.incidents()[index].subject), ["API", "lasting"]);
    }

    #[tokio::test]
    async fn the_history_is_saved_periodically_while_an_incident_is_open() {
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

    #[tokio::test]
    async fn the_pools_incidents_are_saved_where_release_0_1_0_does_not_look() {
        let folder = tempfile::tempdir().unwrap();
        let mut history = History::load(folder.path());
        let kinds = [IncidentKind::PeerLost, IncidentKind::Ejection, IncidentKind::AddressMoved];
        for (number, kind) in (0..).zip(kinds) {
            history.begin(kind, "subject".into(), String::new(), minute(number));
            history.end(kind, "subject", minute(number));
        }
        history.save().await.unwrap();
        assert_eq!(History::load(folder.path()).incidents(), history.incidents());
        let file = std::fs::read(folder.path().join("history")).unwrap();
        let file: serde_json::Value = serde_json::from_slice(&file).unwrap();
        assert_eq!(file["episodes"], serde_json::json!([history.incidents()[1]]));
    }

    #[test]
    fn the_first_format_loads_and_a_damaged_file_gives_an_empty_history() {
        let folder = tempfile::tempdir().unwrap();
        let text = r#"{"at":"1970-01-01T00:09:00Z","episodes":[{"kind":"noBackend","subject":"s",
            "detail":"d","since":"1970-01-01T00:01:00Z","until":null,"times":2}]}"#;
        std::fs::write(folder.path().join("history"), text).unwrap();
        let (subject, detail, until) = ("s".into(), "d".into(), Some(minute(9)));
        let incident = Incident {
            kind: IncidentKind::NoBackend,
            subject,
            detail,
            since: minute(1),
            until,
            times: 2,
        };
        assert_eq!(History::load(folder.path()).incidents(), [incident]);
        std::fs::write(folder.path().join("history"), &text[..70]).unwrap();
        assert_eq!(History::load(folder.path()).incidents(), []);
    }
}
