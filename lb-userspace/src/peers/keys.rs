//! The pool's shared keys. A message is signed with each, so any one in common is enough.

use std::{
    fs::File,
    io::Read,
    path::{Path, PathBuf},
};

use anyhow::{Context, ensure};
use ring::hmac;
use subtle::ConstantTimeEq;

pub const MAX_KEYS: usize = 4;
const SHORTEST_KEY: usize = 16;
const LARGEST_FILE: u64 = 4096;

pub type Tag = [u8; 16];

pub struct Keys(Vec<hmac::Key>);

impl Keys {
    /// One key a line. Blank lines and those that start with `#` are passed over.
    pub fn parse(bytes: &[u8]) -> anyhow::Result<Self> {
        ensure!(bytes.len() as u64 <= LARGEST_FILE, "it is larger than {LARGEST_FILE} bytes");
        let (text, _, is_binary) = encoding_rs::UTF_8.decode(bytes);
        ensure!(!is_binary, "it is not text; write the key in base64");
        let lines = (1..).zip(text.lines().map(|line| line.trim_start_matches('\u{feff}').trim()));
        let mut keys = Vec::new();
        for (number, line) in lines.filter(|(_, line)| !line.is_empty() && !line.starts_with('#')) {
            ensure!(
                line.len() >= SHORTEST_KEY,
                "line {number} has under {SHORTEST_KEY} characters"
            );
            keys.push(hmac::Key::new(hmac::HMAC_SHA256, line.as_bytes()));
        }
        ensure!(
            (1..=MAX_KEYS).contains(&keys.len()),
            "it must hold 1 to {MAX_KEYS} keys, one a line"
        );
        Ok(Self(keys))
    }

    pub fn sign(&self, parts: [&[u8]; 2]) -> Vec<Tag> {
        let sign = |key| {
            let mut context = hmac::Context::with_key(key);
            parts.iter().for_each(|part| context.update(part));
            context.sign().as_ref().first_chunk().copied().unwrap_or_default()
        };
        self.0.iter().map(sign).collect()
    }

    pub fn vouch_for(&self, parts: [&[u8]; 2], tags: &[Tag]) -> bool {
        self.sign(parts).iter().any(|ours| tags.iter().any(|tag| ours.ct_eq(tag).into()))
    }
}

pub struct KeyFile {
    path: PathBuf,
    /// `None` while it cannot be read.
    content: Option<Vec<u8>>,
}

impl KeyFile {
    pub fn open(path: &Path) -> anyhow::Result<(Self, Keys)> {
        let context = || format!("cannot use --peer-key-file {}", path.display());
        let content = read(path).with_context(context)?;
        let keys = Keys::parse(&content).with_context(context)?;
        Ok((Self { path: path.into(), content: Some(content) }, keys))
    }

    /// The new keys if it has changed. A bad file is reported once.
    pub fn reread(&mut self) -> Option<Keys> {
        let content = read(&self.path);
        if content.as_ref().ok() == self.content.as_ref() {
            return None;
        }
        self.content = content.as_ref().ok().cloned();
        let (path, keys) = (self.path.display(), content.and_then(|bytes| Keys::parse(&bytes)));
        match &keys {
            Ok(Keys(keys)) => tracing::info!("{path} now has {} of the peers' keys", keys.len()),
            Err(error) => tracing::error!("cannot use {path}, so its earlier keys stay: {error}"),
        }
        keys.ok()
    }
}

fn read(path: &Path) -> anyhow::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    File::open(path)?.take(LARGEST_FILE + 1).read_to_end(&mut bytes)?;
    Ok(bytes)
}
