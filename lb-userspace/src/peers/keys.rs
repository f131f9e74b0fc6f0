//! The pool's shared keys, and the file that holds them.
//!
//! Each datagram is signed with every key of its sender, so two agents need only one key in common.
//! That is what lets keys be rotated one node at a time.

use std::{
    fs::File,
    io::{self, Read},
    path::{Path, PathBuf},
};

use anyhow::{Context, ensure};
use ring::hmac;
use subtle::ConstantTimeEq;

pub const MAX_KEYS: usize = 4;
const MIN_KEY_LENGTH: usize = 16;
const MAX_FILE_BYTES: u64 = 4096;

/// An HMAC-SHA-256 (RFC 2104), truncated to its first 16 bytes.
pub type Tag = [u8; 16];

/// With no keys, no datagram is accepted.
#[derive(Default)]
pub struct Keys(Vec<hmac::Key>);

impl Keys {
    /// Parses a key file, which has one key on each line. Blank lines and lines that start with `#`
    /// are ignored.
    pub fn parse(bytes: &[u8]) -> anyhow::Result<Self> {
        ensure!(bytes.len() as u64 <= MAX_FILE_BYTES, "it is larger than {MAX_FILE_BYTES} bytes");
        let (text, _, is_binary) = encoding_rs::UTF_8.decode(bytes);
        ensure!(!is_binary, "it is not text; write the key in base64");
        let lines = (1..).zip(text.lines().map(|line| line.trim_start_matches('\u{feff}').trim()));
        let mut keys = Vec::new();
        for (number, line) in lines.filter(|(_, line)| !line.is_empty() && !line.starts_with('#')) {
            ensure!(
                line.len() >= MIN_KEY_LENGTH,
                "line {number} has under {MIN_KEY_LENGTH} characters"
            );
            keys.push(hmac::Key::new(hmac::HMAC_SHA256, line.as_bytes()));
        }
        ensure!(
            (1..=MAX_KEYS).contains(&keys.len()),
            "it must hold 1 to {MAX_KEYS} keys, one a line"
        );
        Ok(Self(keys))
    }

    /// Returns one tag for each key, computed over the concatenation of `parts`.
    pub fn sign(&self, parts: [&[u8]; 2]) -> Vec<Tag> {
        let sign = |key| {
            let mut context = hmac::Context::with_key(key);
            parts.iter().for_each(|part| context.update(part));
            context.sign().as_ref().first_chunk().copied().unwrap_or_default()
        };
        self.0.iter().map(sign).collect()
    }

    /// Returns whether any of `tags` was made with any of these keys. Tags are compared in constant
    /// time.
    pub fn verify(&self, parts: [&[u8]; 2], tags: &[Tag]) -> bool {
        self.sign(parts).iter().any(|ours| tags.iter().any(|tag| ours.ct_eq(tag).into()))
    }
}

pub struct KeyFile {
    path: PathBuf,
    /// The content at the last read, or `None` if that read failed.
    content: Option<Vec<u8>>,
}

impl KeyFile {
    /// Returns no keys if the file does not exist yet.
    pub fn open(path: &Path) -> anyhow::Result<(Self, Option<Keys>)> {
        let context = || format!("cannot use --peer-key-file {}", path.display());
        let content = match read(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                tracing::info!("serving without peers until {} exists", path.display());
                None
            }
            outcome => Some(outcome.with_context(context)?),
        };
        let keys = content.as_deref().map(Keys::parse).transpose().with_context(context)?;
        Ok((Self { path: path.into(), content }, keys))
    }

    /// Returns the new keys if the file has changed and is valid. An invalid file is logged once.
    pub fn reload(&mut self) -> Option<Keys> {
        let content = read(&self.path);
        if content.as_ref().ok() == self.content.as_ref() {
            return None;
        }
        self.content = content.as_ref().ok().cloned();
        let keys = content.map_err(Into::into).and_then(|bytes| Keys::parse(&bytes));
        let path = self.path.display();
        match &keys {
            Ok(Keys(keys)) => tracing::info!("{path} now has {} of the peers' keys", keys.len()),
            Err(error) => tracing::error!("cannot use {path}, so any earlier keys stay: {error}"),
        }
        keys.ok()
    }
}

fn read(path: &Path) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    File::open(path)?.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes)?;
    Ok(bytes)
}
