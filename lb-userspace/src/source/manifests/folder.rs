//! Scans a folder of manifests, and tracks each file so that a bad edit does not remove its
//! objects.

use std::{
    collections::{BTreeMap, HashSet},
    fs,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use walkdir::WalkDir;

use super::{file, last_good::LastGood, merge::merge, revisions::Revisions};
use crate::cluster::{Change, Problem};

/// How long a missing file's objects are kept, because editors and git replace a file by removing
/// it first.
pub const MISSING_GRACE: Duration = Duration::from_millis(250);

/// What another process has done to a file since the last scan.
#[derive(Clone, Copy, PartialEq)]
pub enum Activity {
    /// No write has been seen.
    None,
    /// The file was written and closed. It must be read again, because a write soon after the last
    /// read may leave its timestamps unchanged.
    Written,
    /// A writer has changed the file and not closed it yet, so the content may be incomplete.
    BeingWritten,
}

/// Tells a scan what other processes are doing to the folder's files.
pub trait Observer {
    /// The scan calls this before it reads a directory, so that the observer can start watching
    /// there.
    fn watch_directory(&mut self, _directory: &Path) {}

    fn activity(&mut self, file: &Path) -> Activity;
}

impl Observer for Activity {
    fn activity(&mut self, _: &Path) -> Activity {
        *self
    }
}

/// A file's inode number, size and ctime, which together show whether the file has changed.
type Fingerprint = Option<(u64, u64, i64, i64)>;

fn fingerprint(path: &Path) -> Fingerprint {
    let file = fs::metadata(path).ok().filter(fs::Metadata::is_file)?;
    Some((file.ino(), file.size(), file.ctime(), file.ctime_nsec()))
}

#[derive(Default)]
struct File {
    fingerprint: Fingerprint,
    revisions: Revisions,
    missing_since: Option<Instant>,
}

pub struct Folder {
    root: PathBuf,
    last_good: Option<LastGood>,
    files: BTreeMap<PathBuf, File>,
    walk_problems: Vec<Problem>,
    merge_problems: HashSet<Problem>,
    has_scanned: bool,
}

#[derive(Default)]
pub struct Scan {
    /// The complete content of the folder as changes, or nothing if no file has changed.
    pub changes: Vec<Change>,
    /// The problems that earlier scans have not reported.
    pub problems: Vec<Problem>,
}

impl Folder {
    /// Starts from the copies in `last_good`, if that is given. `root` may be a folder or a single
    /// file.
    pub fn new(root: &Path, last_good: Option<LastGood>) -> Self {
        let copies = last_good.iter().flat_map(|last_good| last_good.load(root));
        let files = copies.map(|(path, bytes)| {
            let mut file = File::default();
            file.revisions.restore(&path, &bytes);
            (path, file)
        });
        let (files, (walk_problems, merge_problems)) = (files.collect(), Default::default());
        Self {
            root: root.into(),
            last_good,
            files,
            walk_problems,
            merge_problems,
            has_scanned: false,
        }
    }

    pub fn awaits_missing_files(&self) -> bool {
        self.files.values().any(|file| file.missing_since.is_some())
    }

    pub fn scan(&mut self, observer: &mut impl Observer) -> Scan {
        let mut scan = Scan::default();
        let (present, walk_problems) = self.walk(observer);
        let unreported = walk_problems.iter().filter(|p| !self.walk_problems.contains(p));
        scan.problems.extend(unreported.cloned());
        self.walk_problems = walk_problems;

        let mut changed = self.drop_missing(&present) || !self.has_scanned;
        for path in &present {
            changed |= self.refresh(path, observer, &mut scan.problems);
        }
        self.has_scanned = true;
        if changed {
            self.merge_into(&mut scan);
            if let Some(last_good) = &self.last_good {
                last_good.keep_only(|path| self.files.contains_key(path));
            }
        }
        scan
    }

    fn walk(&self, observer: &mut impl Observer) -> (Vec<PathBuf>, Vec<Problem>) {
        let is_hidden = |path: &Path| {
            path != self.root && path.file_name().is_some_and(|n| n.as_encoded_bytes()[0] == b'.')
        };
        let is_manifest = |path: &Path| {
            let extension = path.extension().unwrap_or_default();
            ["yaml", "yml", "json"].iter().any(|known| extension.eq_ignore_ascii_case(known))
        };
        let (mut files, mut problems) = (Vec::new(), Vec::new());
        let walk = WalkDir::new(&self.root).follow_links(true).sort_by_file_name().into_iter();
        for entry in walk.filter_entry(|entry| !is_hidden(entry.path())) {
            match entry {
                Ok(entry) if entry.file_type().is_dir() => observer.watch_directory(entry.path()),
                Ok(entry) if entry.depth() == 0 => files.push(entry.into_path()),
                Ok(entry) if entry.file_type().is_file() && is_manifest(entry.path()) => {
                    files.push(entry.into_path());
                }
                Ok(_) => {}
                Err(error) => {
                    let path = error.path().unwrap_or(&self.root);
                    let why =
                        error.io_error().map_or("a loop of links".into(), ToString::to_string);
                    problems.extend((!is_hidden(path)).then(|| Problem::in_file(path, why)));
                }
            }
        }
        (files, problems)
    }

    /// Forgets the files that have been missing for [`MISSING_GRACE`], and returns whether there
    /// were any. A file below an unreadable path does not count as missing.
    fn drop_missing(&mut self, present: &[PathBuf]) -> bool {
        let present: HashSet<_> = present.iter().collect();
        let unreadable: Vec<_> = self.walk_problems.iter().flat_map(|p| &p.file).collect();
        let before = self.files.len();
        self.files.retain(|path, file| {
            if present.contains(path) || unreadable.iter().any(|above| path.starts_with(above)) {
                file.missing_since = None;
                return true;
            }
            let since = file.missing_since.get_or_insert_with(Instant::now);
            self.has_scanned && since.elapsed() < MISSING_GRACE
        });
        self.files.len() != before
    }

    /// Reads the file if it has changed and its writer has finished. Returns whether its content is
    /// new.
    fn refresh(
        &mut self,
        path: &Path,
        observer: &mut impl Observer,
        problems: &mut Vec<Problem>,
    ) -> bool {
        let before = fingerprint(path);
        let is_known = self.files.get(path).is_some_and(|file| file.fingerprint == before);
        if observer.activity(path) == Activity::None && before.is_some() && is_known {
            return false;
        }
        let bytes = file::read(path);
        if observer.activity(path) == Activity::BeingWritten || fingerprint(path) != before {
            return false;
        }
        let file = self.files.entry(path.into()).or_default();
        file.fingerprint = before;
        let Some(found) = file.revisions.update(path, &bytes) else { return false };
        problems.extend(found);
        if let (Some(last_good), Ok(bytes)) = (&self.last_good, &bytes)
            && file.revisions.retained.is_empty()
        {
            last_good.save(path, bytes);
        }
        true
    }

    fn merge_into(&mut self, scan: &mut Scan) {
        let (mut current, mut retained) = (Vec::new(), Vec::new());
        for (path, File { revisions, missing_since, .. }) in &self.files {
            match missing_since {
                None => {
                    current.extend(revisions.objects.iter().map(|object| (path.as_path(), object)))
                }
                Some(_) => retained.extend(&revisions.objects),
            }
            retained.extend(&revisions.retained);
        }
        let (changes, problems) = merge(&current, &retained);
        scan.changes = changes;
        scan.problems.extend(problems.iter().filter(|p| !self.merge_problems.contains(p)).cloned());
        self.merge_problems = problems.into_iter().collect();
    }
}
