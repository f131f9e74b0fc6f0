//! Reads and parses one manifest file.

use std::{
    borrow::Cow,
    collections::HashSet,
    fs::File,
    io::{self, Read},
    os::unix::fs::OpenOptionsExt,
    path::Path,
};

use serde_json::value::RawValue;

use super::{objects::Reader, problems::shortened, yaml};
use crate::cluster::{Kind, Name, Object, Problem};

const MAX_FILE_MIB: u64 = 16;

#[derive(Default)]
pub struct Content {
    pub objects: Vec<Object>,
    /// The problems to show, which may be only the first of many.
    pub problems: Vec<Problem>,
    /// The digest of every error in an object, whether it is shown or not.
    pub errors: HashSet<u64>,
    /// The objects that the file names but that could not be decoded.
    pub broken: HashSet<(Kind, Name)>,
    /// Whether the file as a whole could not be read or parsed.
    pub is_unreadable: bool,
}

impl Content {
    pub fn unreadable(path: &Path, why: impl std::fmt::Display) -> Self {
        let problems = vec![Problem::in_file(path, shortened(&why.to_string()))];
        Self { problems, is_unreadable: true, ..Self::default() }
    }
}

/// Reads a file that should be a regular one. It never waits for data, because a FIFO may have
/// taken the file's place, and some files in `/proc` only look regular.
pub fn read(path: &Path) -> io::Result<Vec<u8>> {
    read_to_limit(File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path)?)
}

/// Reads a file that the user has named, which may be a pipe.
pub fn read_named(path: &Path) -> io::Result<Vec<u8>> {
    read_to_limit(File::open(path)?)
}

fn read_to_limit(file: File) -> io::Result<Vec<u8>> {
    let limit = MAX_FILE_MIB << 20;
    let mut bytes = Vec::with_capacity(file.metadata()?.len().min(limit) as usize + 1);
    file.take(limit + 1).read_to_end(&mut bytes)?;
    if bytes.len() as u64 > limit {
        return Err(io::Error::other(format!("larger than {MAX_FILE_MIB} MiB; split it")));
    }
    Ok(bytes)
}

/// Parses a file's YAML or JSON. A file with a syntax error anywhere yields no objects at all.
pub fn parse(path: &Path, bytes: &[u8]) -> Content {
    // Byte order marks are removed everywhere, because joining files with `cat` leaves them in the
    // middle.
    let mut text = encoding_rs::UTF_8.decode(bytes).0;
    if text.contains('\u{feff}') {
        text = Cow::Owned(text.replace('\u{feff}', ""));
    }
    let mut reader = Reader::new(path);
    let outcome = if path.extension().is_some_and(|ending| ending.eq_ignore_ascii_case("json")) {
        let mut documents = serde_json::Deserializer::from_str(&text).into_iter::<&RawValue>();
        documents.try_for_each(|json| reader.read_document(json.map_err(|e| e.to_string())?.get()))
    } else {
        yaml::for_each_document(&text, |json| reader.read_document(json))
    };
    let mut content = match outcome {
        Ok(()) => reader.finish(),
        Err(message) => Content::unreadable(path, message),
    };
    let warning = |why: &str| Problem::in_file(path, why).into_warning();
    if bytes.is_empty() {
        content.problems.push(warning("empty"));
    } else if !content.problems.is_empty()
        && let Some(line) = line_with_a_no_break_space(&text)
    {
        content
            .problems
            .push(warning(&format!("line {line} has a no-break space; type a plain one")));
    }
    content
}

/// Finds the first no-break space outside a comment. Text pasted from a web page often has them,
/// and they cause errors on lines that look correct.
fn line_with_a_no_break_space(text: &str) -> Option<usize> {
    let has_one = |line: &str| line.chars().take_while(|&c| c != '#').any(|c| c == '\u{a0}');
    text.lines().position(has_one).map(|index| index + 1)
}
