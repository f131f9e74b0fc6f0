//! Keeps the report on one file short, however much is wrong with the file.

use std::{
    hash::{DefaultHasher, Hash, Hasher},
    path::Path,
};

use crate::cluster::{Problem, Severity};

/// How often the same message about the same field is shown.
const MAX_REPEATS: usize = 5;
/// Errors and warnings are counted apart, so that warnings cannot hide an error.
const MAX_SHOWN: usize = 100;
const MAX_TEXT_BYTES: usize = 400;

/// Collects the first problems of each sort, and counts the others.
#[derive(Default)]
pub struct Shortlist {
    shown: Vec<(u64, Problem)>,
    more_errors: usize,
    more_warnings: usize,
}

impl Shortlist {
    pub fn add(&mut self, mut problem: Problem) {
        // Without its digits, `endpoints[7]` is the same field as `endpoints[8]`.
        let field = problem.field.as_ref().map(|field| field.replace(char::is_numeric, ""));
        let sort = digest(&(field, &problem.message));
        let alike = self.shown.iter().filter(|(_, shown)| shown.severity == problem.severity);
        if alike.clone().count() < MAX_SHOWN
            && alike.filter(|(other, _)| *other == sort).count() < MAX_REPEATS
        {
            let texts = problem.object.iter_mut().chain(&mut problem.field);
            texts.chain([&mut problem.message]).for_each(|text| *text = shortened(text));
            self.shown.push((sort, problem));
        } else if problem.is_error() {
            self.more_errors += 1;
        } else {
            self.more_warnings += 1;
        }
    }

    /// Returns the problems to show, followed by the number of those in `path` that are left out.
    pub fn finish(self, path: &Path) -> Vec<Problem> {
        let more = [(Severity::Error, self.more_errors), (Severity::Warning, self.more_warnings)];
        let more = more.into_iter().filter(|&(_, count)| count > 0).map(|(severity, count)| {
            let plural = if count == 1 { "" } else { "s" };
            let message = format!("and {count} more {}{plural}", severity.name());
            Problem { severity, ..Problem::in_file(path, message) }
        });
        self.shown.into_iter().map(|(_, problem)| problem).chain(more).collect()
    }
}

/// A hash that replaces a problem where the problem only has to be recognised again.
pub fn digest(problem: &impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    problem.hash(&mut hasher);
    hasher.finish()
}

/// Cuts the middle out of a long text. A message often quotes a value, and then gives the cause.
pub fn shortened(text: &str) -> String {
    if text.len() <= MAX_TEXT_BYTES {
        return text.into();
    }
    let head = text.floor_char_boundary(MAX_TEXT_BYTES / 3);
    let tail = text.ceil_char_boundary(text.len() - MAX_TEXT_BYTES / 3);
    format!("{}…{}", &text[..head], &text[tail..])
}
