//! Scans a folder of manifests, and tracks each file so that a bad edit does not remove its
//! objects.

use std::{
    collections::BTreeMap,
    fs,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use super::{
    file,
    last_good::LastGood,
    merge::Merged,
    revisions::Revisions,
    walk::{Effect, Tree},
};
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

/// Tells a scan what other processes are doing to the folder's files. The paths that it is given
/// have no symbolic links in them.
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

impl File {
    fn merge_into(&self, merged: &mut Merged, path: &Path) {
        let Revisions { objects, retained, .. } = &self.revisions;
        match self.missing_since {
            None => merged.set_file(path, objects, retained),
            Some(_) => merged.set_file(path, &[], &[&objects[..], retained].concat()),
        }
    }
}

pub struct Folder {
    root: PathBuf,
    last_good: Option<LastGood>,
    files: BTreeMap<PathBuf, File>,
    tree: Tree,
    merged: Merged,
    has_scanned: bool,
    awaits_missing_files: bool,
}

#[derive(Default)]
pub struct Scan {
    /// The changes since the last scan. An object may be put again although it is the same.
    pub changes: Vec<Change>,
    /// The problems that earlier scans have not reported.
    pub problems: Vec<Problem>,
}

impl Folder {
    /// Starts from the copies in `last_good`, if that is given. `root` may be a folder or a single
    /// file.
    pub fn new(root: &Path, last_good: Option<LastGood>) -> Self {
        let (mut files, mut merged) = (BTreeMap::new(), Merged::default());
        for (path, bytes) in last_good.iter().flat_map(|last_good| last_good.load(root)) {
            let mut file = File::default();
            file.revisions.restore(&path, bytes);
            file.merge_into(&mut merged, &path);
            files.insert(path, file);
        }
        let (tree, has_scanned, awaits_missing_files) = Default::default();
        Self {
            root: root.into(),
            last_good,
            files,
            tree,
            merged,
            has_scanned,
            awaits_missing_files,
        }
    }

    pub fn awaits_missing_files(&self) -> bool {
        self.awaits_missing_files
    }

    /// Looks at every file, and reads those that have changed.
    pub fn scan(&mut self, observer: &mut impl Observer) -> Scan {
        let tree = Tree::walk(&self.root, |directory| observer.watch_directory(directory));
        let unreported = tree.problems.iter().filter(|p| !self.tree.problems.contains(p));
        let (problems, present) = (unreported.cloned().collect(), tree.files());
        self.tree = tree;

        let has_changed = self.drop_missing(&present) || !self.has_scanned;
        if let Some(last_good) = self.last_good.as_ref().filter(|_| !self.has_scanned) {
            last_good.keep_only(|path| self.files.contains_key(path));
        }
        self.has_scanned = true;
        self.refresh_all(&present, observer, problems, has_changed)
    }

    /// Looks only at the real paths in `changed`, unless one of them calls for a whole scan.
    pub fn scan_changed(&mut self, changed: &[PathBuf], observer: &mut impl Observer) -> Scan {
        let mut files = BTreeMap::new();
        for real in changed {
            match self.tree.note_change(real) {
                Effect::None => {}
                Effect::File(path) if !self.awaits_missing_files => {
                    files.insert(path, real.clone());
                }
                Effect::File(_) | Effect::Unknown => return self.scan(observer),
            }
        }
        self.refresh_all(&files, observer, Vec::new(), false)
    }

    /// Forgets the files that have been missing for [`MISSING_GRACE`]. Returns whether there were
    /// any, or a missing file is back. A file below an unreadable path does not count as missing.
    fn drop_missing(&mut self, present: &BTreeMap<PathBuf, PathBuf>) -> bool {
        let mut has_changed = false;
        self.awaits_missing_files = false;
        self.files.retain(|path, file| {
            let is_missing = !present.contains_key(path) && !self.tree.is_unreadable(path);
            if is_missing != file.missing_since.is_some() {
                file.missing_since = is_missing.then(Instant::now);
                file.merge_into(&mut self.merged, path);
                has_changed |= !is_missing;
            }
            let Some(since) = file.missing_since else { return true };
            if self.has_scanned && since.elapsed() < MISSING_GRACE {
                self.awaits_missing_files = true;
                return true;
            }
            self.merged.set_file(path, &[], &[]);
            self.last_good.iter().for_each(|last_good| last_good.remove(path));
            has_changed = true;
            false
        });
        has_changed
    }

    fn refresh_all(
        &mut self,
        files: &BTreeMap<PathBuf, PathBuf>,
        observer: &mut impl Observer,
        mut problems: Vec<Problem>,
        mut has_changed: bool,
    ) -> Scan {
        for (path, real) in files {
            if let Some(found) = self.refresh(path, real, observer) {
                problems.extend(found);
                has_changed = true;
            }
        }
        let changes =
            if has_changed { self.merged.take_changes(&mut problems) } else { Vec::new() };
        Scan { changes, problems }
    }

    /// Reads the file if it has changed and its writer has finished. Returns its problems if its
    /// content is new.
    fn refresh(
        &mut self,
        path: &Path,
        real: &Path,
        observer: &mut impl Observer,
    ) -> Option<Vec<Problem>> {
        // If a link has been changed since the walk, the two fingerprints differ.
        let before = fingerprint(real);
        let is_known = self.files.get(path).is_some_and(|file| file.fingerprint == before);
        if observer.activity(real) == Activity::None && before.is_some() && is_known {
            return None;
        }
        let bytes = if path == self.root { file::read_named(path) } else { file::read(path) };
        if observer.activity(real) == Activity::BeingWritten || fingerprint(path) != before {
            return None;
        }
        let file = self.files.entry(path.into()).or_default();
        file.fingerprint = before;
        let problems = file.revisions.update(path, &bytes)?;
        file.merge_into(&mut self.merged, path);
        if let (Some(last_good), Ok(bytes)) = (&self.last_good, &bytes)
            && file.revisions.retained.is_empty()
        {
            last_good.save(path, bytes);
        }
        Some(problems)
    }
}
