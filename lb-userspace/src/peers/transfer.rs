//! Splits a record or a summary into parts that each fit in a datagram, and reassembles the parts
//! that a peer sends.

use super::wire::{MAX_PARTS, MAX_PAYLOAD_BYTES, Part, Record, Rejection};

/// Returns the parts of a record, or `None` if it needs more than [`MAX_PARTS`].
pub fn split(record: &Record, version: u64) -> Option<Vec<Part>> {
    split_bytes(&record.encode(), version, MAX_PARTS)
}

pub fn split_bytes(bytes: &[u8], version: u64, max_parts: usize) -> Option<Vec<Part>> {
    let pieces = bytes.chunks(MAX_PAYLOAD_BYTES);
    let count = Some(pieces.len()).filter(|&count| count <= max_parts)? as u8;
    Some(
        (0..)
            .zip(pieces)
            .map(|(index, bytes)| Part { version, index, count, bytes: bytes.into() })
            .collect(),
    )
}

/// Collects the parts of the newest version of one peer's record or summary.
#[derive(Default)]
pub struct Assembly {
    version: u64,
    pieces: Vec<Option<Vec<u8>>>,
    is_complete: bool,
}

impl Assembly {
    /// Returns the newest version that any part has had, if all of that version's parts have
    /// arrived.
    pub fn complete_version(&self) -> Option<u64> {
        self.is_complete.then_some(self.version)
    }

    /// Adds a part. Returns the record only once, when its last missing part arrives.
    pub fn add(&mut self, part: Part) -> Result<Option<Record>, Rejection> {
        self.add_with(part, MAX_PARTS, |bytes| Record::decode(&bytes))
    }

    /// Works like [`Self::add`], for whatever `decode` makes of the joined parts.
    pub fn add_with<T>(
        &mut self,
        Part { version, index, count, bytes }: Part,
        max_parts: usize,
        decode: fn(Vec<u8>) -> Option<T>,
    ) -> Result<Option<T>, Rejection> {
        if index >= count || usize::from(count) > max_parts {
            return Err(Rejection::Malformed);
        }
        if version > self.version {
            *self = Self { version, pieces: vec![None; count.into()], is_complete: false };
        }
        if version < self.version || self.is_complete {
            return Ok(None);
        }
        *self.pieces.get_mut(usize::from(index)).ok_or(Rejection::Malformed)? = Some(bytes);
        if self.pieces.contains(&None) {
            return Ok(None);
        }
        let bytes: Vec<u8> =
            std::mem::take(&mut self.pieces).into_iter().flatten().flatten().collect();
        let decoded = decode(bytes);
        self.is_complete = decoded.is_some();
        decoded.ok_or(Rejection::Malformed).map(Some)
    }
}
