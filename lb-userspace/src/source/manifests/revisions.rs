//! One file over time: what it says now, and what stays in force from before a bad edit.

use std::{collections::HashSet, hash::Hasher, io, path::Path};

use super::file::{self, Content};
use crate::cluster::{Object, Problem};

#[derive(Default)]
pub struct Revisions {
    pub objects: Vec<Object>,
    pub retained: Vec<Object>,
    problems: Vec<Problem>,
    digest: Option<u64>,
    is_reported: bool,
}

impl Revisions {
    /// Starts from a saved copy, whose problems are reported if the file still reads the same.
    pub fn restore(&mut self, path: &Path, bytes: &[u8]) {
        self.update(path, &Ok(bytes.to_vec()));
        self.is_reported = false;
    }

    /// Returns the problems to report, or `None` if the content has not changed.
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
        // A new error may be where the file was cut short, so nothing counts as removed yet. A
        // lasting one must not freeze the rest of the file, and keeps only its own object.
        let known: HashSet<_> = self.problems.iter().collect();
        let may_be_cut = content.is_unreadable
            || content
                .problems
                .iter()
                .any(|problem| problem.is_error() && !known.contains(problem));
        let defined: HashSet<_> = content.objects.iter().map(Object::id).collect();
        let stays = |old: &Object| {
            let (kind, name) = old.id();
            !defined.contains(&(kind, name))
                && (may_be_cut || content.broken.contains(&(kind, name.clone())))
        };
        self.retained = before.into_iter().filter(stays).collect();
        (self.objects, self.problems) = (content.objects, content.problems);

        let note = self.retained.first().map(|first| {
            let ((kind, name), others) = (first.id(), self.retained.len() - 1);
            let message =
                format!("{} {name} and {others} more keep their last good content", kind.name());
            Problem::in_file(path, message).into_warning()
        });
        Some(self.problems.iter().cloned().chain(note).collect())
    }
}
