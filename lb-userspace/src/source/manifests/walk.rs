//! Finds the manifests below a folder. However many links lead to a folder or a file, it is visited
//! once.

use std::{
    collections::{BTreeMap, HashMap, HashSet, VecDeque},
    fs::{self, FileType},
    io,
    path::{Path, PathBuf},
};

use super::problems::Shortlist;
use crate::cluster::Problem;

/// A link to a large tree, such as `/`, must not make every scan walk all of it.
const MAX_ENTRIES: usize = 100_000;
const MAX_DEPTH: usize = 64;

/// What a walk has found. A *real* path has no symbolic links in it, and is what inotify reports.
/// The other paths start with the root as it was given, and are what messages show.
#[derive(Default)]
pub struct Tree {
    /// The path of each manifest, by its real path.
    files: HashMap<PathBuf, PathBuf>,
    /// The path of each folder, by its real path.
    folders: HashMap<PathBuf, PathBuf>,
    /// The real paths of the links themselves.
    links: HashSet<PathBuf>,
    /// The paths that may have manifests at or below them, but could not be read.
    unreadable: HashSet<PathBuf>,
    pub problems: Vec<Problem>,
}

/// What a change at one real path means.
pub enum Effect {
    None,
    /// The manifest with this path is new, or may have new content.
    File(PathBuf),
    /// Only another walk can tell.
    Unknown,
}

impl Tree {
    /// Calls `watch` with the real path of each folder that matters, before reading from it.
    pub fn walk(root: &Path, watch: impl FnMut(&Path)) -> Self {
        let (tree, problems, links, watched) = Default::default();
        let mut walk = Walk { root, watch, tree, problems, links, watched, entries: 0 };
        // Links come last, so that what can be reached without them is known by its own name.
        walk.links.push_back((root.into(), 0));
        while let Some((link, depth)) = walk.links.pop_front() {
            walk.follow(&link, depth).unwrap_or_else(|error| walk.fail(&link, error));
        }
        if walk.entries > MAX_ENTRIES {
            let why = format!("has more than {MAX_ENTRIES} entries, so some are not read");
            walk.fail(root, why);
        }
        Self { problems: walk.problems.finish(root), ..walk.tree }
    }

    /// Returns the real path of each manifest, by its path.
    pub fn files(&self) -> BTreeMap<PathBuf, PathBuf> {
        self.files.iter().map(|(real, path)| (path.clone(), real.clone())).collect()
    }

    pub fn is_unreadable(&self, path: &Path) -> bool {
        path.ancestors().any(|above| self.unreadable.contains(above))
    }

    pub fn note_change(&mut self, real: &Path) -> Effect {
        if self.folders.contains_key(real) || self.links.contains(real) {
            return Effect::Unknown;
        }
        match (fs::symlink_metadata(real), self.files.get(real)) {
            (Ok(entry), Some(path)) if entry.is_file() => Effect::File(path.clone()),
            (Ok(entry), None) if entry.is_file() && self.unreadable.is_empty() => {
                let folder = real.parent().and_then(|parent| self.folders.get(parent));
                let path = folder.zip(real.file_name()).map(|(folder, name)| folder.join(name));
                let path = path.filter(|path| is_manifest(path) && !is_hidden(path));
                self.files.extend(path.clone().map(|path| (real.into(), path)));
                path.map_or(Effect::None, Effect::File)
            }
            // This was a temporary file, which has been renamed or removed.
            (Err(error), None) if error.kind() == io::ErrorKind::NotFound => Effect::None,
            // This includes a manifest that is gone, since its whole folder may have been moved.
            _ => Effect::Unknown,
        }
    }
}

struct Walk<'a, W> {
    root: &'a Path,
    watch: W,
    tree: Tree,
    problems: Shortlist,
    /// The links that are still to be followed, each with its depth.
    links: VecDeque<(PathBuf, usize)>,
    watched: HashSet<PathBuf>,
    entries: usize,
}

impl<W: FnMut(&Path)> Walk<'_, W> {
    fn follow(&mut self, link: &Path, depth: usize) -> io::Result<()> {
        let r#type = fs::metadata(link)?.file_type();
        // A pipe, such as `/dev/stdin`, has no real path.
        let real = link.canonicalize().unwrap_or_else(|_| link.into());
        self.visit(link, real, r#type, depth)
    }

    fn visit(
        &mut self,
        path: &Path,
        real: PathBuf,
        r#type: FileType,
        depth: usize,
    ) -> io::Result<()> {
        if r#type.is_symlink() {
            self.tree.links.insert(real);
            self.links.push_back((path.into(), depth));
        } else if r#type.is_dir() {
            self.read_folder(path, &real, depth)?;
        } else if path == self.root || (r#type.is_file() && is_manifest(path)) {
            // A link's target may be in a folder that the walk never enters.
            real.parent().into_iter().for_each(|folder| self.watch(folder));
            self.tree.files.entry(real).or_insert_with(|| path.into());
        } else if is_manifest(path) {
            self.warn(path, "not a regular file, so it is skipped");
        }
        Ok(())
    }

    fn read_folder(&mut self, path: &Path, real: &Path, depth: usize) -> io::Result<()> {
        if self.tree.folders.contains_key(real) {
            self.warn(path, "a link leads to this folder again; it is read only once");
            return Ok(());
        }
        if depth > MAX_DEPTH {
            return Err(io::Error::other(format!("more than {MAX_DEPTH} folders deep")));
        }
        self.tree.folders.insert(real.into(), path.into());
        self.watch(real);
        let mut entries = BTreeMap::new();
        for entry in fs::read_dir(path)?.take((MAX_ENTRIES + 1).saturating_sub(self.entries)) {
            self.entries += 1;
            let entry = entry?;
            entries.insert(entry.file_name(), entry.file_type());
        }
        for (name, r#type) in entries.into_iter().filter(|(name, _)| !is_hidden(name.as_ref())) {
            let (path, real) = (path.join(&name), real.join(&name));
            let outcome = r#type.and_then(|r#type| self.visit(&path, real, r#type, depth + 1));
            outcome.unwrap_or_else(|error| self.fail(&path, error));
        }
        Ok(())
    }

    fn watch(&mut self, folder: &Path) {
        if !self.watched.contains(folder) {
            self.watched.insert(folder.into());
            (self.watch)(folder);
        }
    }

    fn warn(&mut self, path: &Path, why: &str) {
        self.problems.add(Problem::in_file(path, why).into_warning());
    }

    fn fail(&mut self, path: &Path, why: impl std::fmt::Display) {
        self.tree.unreadable.insert(path.into());
        self.problems.add(Problem::in_file(path, why));
    }
}

fn is_hidden(path: &Path) -> bool {
    path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"."))
}

fn is_manifest(path: &Path) -> bool {
    let extension = path.extension().unwrap_or_default();
    ["yaml", "yml", "json"].iter().any(|known| extension.eq_ignore_ascii_case(known))
}
