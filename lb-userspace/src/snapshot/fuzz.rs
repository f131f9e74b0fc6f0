//! Fuzzes the snapshot, both as a damaged file and as wrong text under a valid checksum.

use std::collections::BTreeSet;

use flate2::Crc;

use super::format;
use crate::cluster::{Change, State};

/// The header of a gzip file without optional fields (RFC 1952, section 2.3).
const GZIP_HEADER: [u8; 10] = [0x1f, 0x8b, 8, 0, 0, 0, 0, 0, 0, 0xff];

/// An input that starts as gzip does is the file itself. Any other is the text inside the file.
pub fn run(input: &[u8]) -> bool {
    let file = if input.starts_with(&GZIP_HEADER[..2]) { input.into() } else { gzip(input) };
    let Ok(snapshot) = format::read(&file[..]) else { return false };
    let mut state = State::new(snapshot.header.node.clone(), None);
    for object in snapshot.objects {
        state.apply(Change::Put(object), &mut BTreeSet::new());
    }
    state.frontends();
    state.report();
    true
}

/// Wraps `text` in one stored block (RFC 1951, section 3.2.4). Compressing it would take most of
/// the fuzzer's time.
fn gzip(text: &[u8]) -> Vec<u8> {
    let text = &text[..text.len().min(u16::MAX.into())];
    let (length, mut crc) = (text.len() as u16, Crc::new());
    crc.update(text);
    let block = [&[1][..], &length.to_le_bytes(), &(!length).to_le_bytes(), text].concat();
    [&GZIP_HEADER[..], &block, &crc.sum().to_le_bytes(), &crc.amount().to_le_bytes()].concat()
}

pub fn seeds() -> Vec<Vec<u8>> {
    let text = include_str!("version-1.jsonl");
    let mut compressed = Vec::new();
    let snapshot = format::read(&gzip(text.as_bytes())[..]).ok().unwrap();
    format::write(&snapshot, &mut compressed).unwrap();
    let (header, objects) = text.split_once('\n').unwrap();
    let with_ranges =
        header.replacen('{', r#"{"service_cidrs":[{"name":"a","ranges":["10.96.0.0/16"]}],"#, 1);
    let single_objects = objects.lines().map(|object| format!("{header}\n{object}\n").into());
    single_objects.chain([text.into(), with_ranges.into(), compressed]).collect()
}
