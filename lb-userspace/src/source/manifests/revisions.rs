//! Tracks one file across edits: the objects that it defines now, and the earlier objects that stay
//! in use because an edit has broken it.

use std::{collections::HashSet, hash::Hasher, io, path::Path};

use super::file::{self, Content};
use crate::cluster::{Object, Problem};

#[derive(Default)]
pub struct Revisions {
    pub objects: Vec<Object>,
    /// The objects from earlier versions of the file that stay in use because of an error in this
    /// version.
    pub retained: Vec<Object>,
    problems: Vec<Problem>,
    errors: HashSet<u64>,
    /// A hash of the content, or of the read error, at the last update.
    digest: Option<u64>,
    is_reported: bool,
}

impl Revisions {
    /// Starts from a saved copy. The copy's problems are reported later, if the real file turns out
    /// to have the same content.
    pub fn restore(&mut self, path: &Path, bytes: Vec<u8>) {
        self.update(path, &Ok(bytes));
        self.is_reported = false;
    }

    /// Takes the file's new content. Returns the problems to report, or `None` if the content has
    /// not changed.
    pub fn update(&mut self, path: &Path, bytes: &io::Result<Vec<u8>>) -> Option<Vec<Problem>> {
        let mut hasher = fnv::FnvHasher::default();
        match bytes {
            Ok(bytes) => hasher.write(bytes),
            Err(error) => hasher.write(error.to_string().as_bytes()),
        }
        let was_reported = std::mem::replace(&mut self.is_reported, true);
        if self.digest.replace(hasher.finish()) == Some(hasher.finish()) {
            return (!was_reported).then(|| self.problems.clone());
        }

        let before =
            [std::mem::take(&mut self.objects), std::mem::take(&mut self.retained)].concat();
        let content = match bytes {
            Ok(bytes) if bytes.is_empty() && !before.is_empty() => {
                Content::unreadable(path, "empty; to remove its objects, delete the file")
            }
            Ok(bytes) => file::parse(path, bytes),
            Err(error) => Content::unreadable(path, error),
        };
        // A new error may mean that the file was truncated, so every missing object is retained. An
        // error that was there before retains only its own object, or else nothing could be removed
        // from the file until that error was fixed.
        let may_be_truncated = content.is_unreadable || !content.errors.is_subset(&self.errors);
        let defined: HashSet<_> = content.objects.iter().map(Object::id).collect();
        let stays = |old: &Object| {
            let (kind, name) = old.id();
            !defined.contains(&(kind, name))
                && (may_be_truncated || content.broken.contains(&(kind, name.clone())))
        };
        self.retained = before.into_iter().filter(stays).collect();
        (self.objects, self.problems, self.errors) =
            (content.objects, content.problems, content.errors);

        let note = self.retained.first().map(|first| {
            let ((kind, name), others) = (first.id(), self.retained.len() - 1);
            let message =
                format!("{} {name} and {others} more keep their last good content", kind.name());
            Problem::in_file(path, message).into_warning()
        });
        Some(self.problems.iter().cloned().chain(note).collect())
    }
}
