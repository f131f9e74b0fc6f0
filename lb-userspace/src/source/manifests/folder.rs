//! The objects of all files in a folder, kept through bad edits.

use std::{
    collections::{BTreeMap, HashSet},
    fs,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use walkdir::WalkDir;

use super::{
    file::{self, Content},
    last_good::LastGood,
    merge::merge,
};
use crate::cluster::{Change, Object, Problem, Severity};

/// Editors and git replace a file by removing it first.
pub const MISSING_GRACE: Duration = Duration::from_millis(250);

/// Tells a folder what other processes are doing to it.
pub trait Observer {
    fn entering(&mut self, _directory: &Path) {}

    fn is_being_written(&mut self, _file: &Path) -> bool {
        false
    }
}

/// For a single read.
impl Observer for () {}

#[derive(Clone, Copy, PartialEq)]
struct Stamp {
    inode: u64,
    size: u64,
    changed: (i64, i64),
}

impl Stamp {
    fn of(path: &Path) -> Option<Self> {
        let file = fs::metadata(path).ok()?;
        let size = if file.is_file() { file.size() } else { 0 };
        let changed = if file.is_file() { (file.ctime(), file.ctime_nsec()) } else { (0, 0) };
        Some(Self { inode: file.ino(), size, changed })
    }
}

#[derive(Default)]
struct File {
    stamp: Option<Stamp>,
    objects: Vec<Object>,
    /// What the file defined before it went bad or missing.
    retained: Vec<Object>,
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
    /// Empty if no file changed; otherwise the whole content.
    pub changes: Vec<Change>,
    /// Only what earlier scans have not reported.
    pub problems: Vec<Problem>,
}

impl Folder {
    /// `root` may also be a single file.
    pub fn new(root: &Path, last_good: Option<LastGood>) -> Self {
        let (files, walk_problems, merge_problems) = Default::default();
        Self {
            root: root.into(),
            last_good,
            files,
            walk_problems,
            merge_problems,
            has_scanned: false,
        }
    }

    /// Makes the next scan read a file, whose timestamps may be too coarse to show a change.
    pub fn invalidate(&mut self, path: &Path) {
        if let Some(file) = self.files.get_mut(path) {
            file.stamp = None;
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
            let current = self
                .files
                .iter()
                .flat_map(|(path, file)| file.objects.iter().map(move |o| (path.as_path(), o)));
            let (changes, problems) =
                merge(current, self.files.values().flat_map(|file| &file.retained));
            scan.changes = changes;
            scan.problems
                .extend(problems.iter().filter(|p| !self.merge_problems.contains(p)).cloned());
            self.merge_problems = problems.into_iter().collect();
            if let Some(last_good) = &self.last_good {
                last_good.keep_only(self.files.keys());
            }
        }
        scan
    }

    fn walk(&self, observer: &mut impl Observer) -> (Vec<PathBuf>, Vec<Problem>) {
        let is_hidden = |path: &Path| {
            path != self.root && path.file_name().is_some_and(|n| n.as_encoded_bytes()[0] == b'.')
        };
        let is_manifest = |path: &Path| {
            let ending = path.extension().unwrap_or_default();
            ["yaml", "yml", "json"].iter().any(|known| ending.eq_ignore_ascii_case(known))
        };
        let (mut files, mut problems) = (Vec::new(), Vec::new());
        let walk = WalkDir::new(&self.root).follow_links(true).sort_by_file_name().into_iter();
        for entry in walk.filter_entry(|entry| !is_hidden(entry.path())) {
            match entry {
                Ok(entry) if entry.file_type().is_dir() => observer.entering(entry.path()),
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

    fn drop_missing(&mut self, present: &[PathBuf]) -> bool {
        let present: HashSet<_> = present.iter().collect();
        let unreadable: Vec<_> = self.walk_problems.iter().flat_map(|p| &p.file).collect();
        let before = self.files.len();
        self.files.retain(|path, file| {
            if present.contains(path) || unreadable.iter().any(|above| path.starts_with(above)) {
                file.missing_since = None;
                return true;
            }
            file.stamp = None;
            file.retained.append(&mut file.objects);
            file.missing_since.get_or_insert_with(Instant::now).elapsed() < MISSING_GRACE
        });
        self.files.len() != before
    }

    /// Reads the file if it has changed and its writer is done. Says whether it did.
    fn refresh(
        &mut self,
        path: &Path,
        observer: &mut impl Observer,
        problems: &mut Vec<Problem>,
    ) -> bool {
        let stamp = Stamp::of(path);
        if stamp.is_some() && self.files.get(path).is_some_and(|file| file.stamp == stamp) {
            return false;
        }
        let bytes = file::read(path);
        if self.has_scanned && (observer.is_being_written(path) || Stamp::of(path) != stamp) {
            return false;
        }
        let is_new = !self.files.contains_key(path);
        let file = self.files.entry(path.into()).or_default();
        let mut before =
            [std::mem::take(&mut file.objects), std::mem::take(&mut file.retained)].concat();

        let mut content = match &bytes {
            Ok(bytes) => file::parse(path, bytes),
            Err(error) => Content::unreadable(path, error),
        };
        let is_empty = bytes.as_ref().is_ok_and(Vec::is_empty);
        if let Some(last_good) = &self.last_good {
            match &bytes {
                Ok(bytes) if content.is_clean() && !is_empty => last_good.save(path, bytes),
                _ if is_new => before = last_good.load(path),
                _ => {}
            }
        }
        if is_empty && !before.is_empty() {
            content = Content::unreadable(path, "empty; to remove its objects, delete the file");
        } else if is_empty {
            content
                .problems
                .push(Problem { severity: Severity::Warning, ..Problem::in_file(path, "empty") });
        }
        if !content.is_clean() {
            let defined: HashSet<_> = content.objects.iter().map(Object::id).collect();
            file.retained = before.into_iter().filter(|old| !defined.contains(&old.id())).collect();
        }
        file.objects = content.objects;
        file.stamp = stamp;
        problems.append(&mut content.problems);
        true
    }
}
