//! A record in datagrams.

use super::wire::{self, LARGEST_PAYLOAD, MAX_PARTS, Part, Record, Rejection};

/// `None` if it is too large.
pub fn split(record: &Record, version: u64) -> Option<Vec<Part>> {
    let bytes = wire::encode(record);
    let pieces = bytes.chunks(LARGEST_PAYLOAD);
    let count = Some(pieces.len()).filter(|&count| count <= MAX_PARTS)? as u8;
    Some(
        (0..)
            .zip(pieces)
            .map(|(index, bytes)| Part { version, index, count, bytes: bytes.into() })
            .collect(),
    )
}

#[derive(Default)]
pub struct Assembly {
    version: u64,
    pieces: Vec<Option<Vec<u8>>>,
    is_whole: bool,
}

impl Assembly {
    /// The version of the record that has come whole, if it is the newest begun.
    pub fn whole_version(&self) -> Option<u64> {
        self.is_whole.then_some(self.version)
    }

    /// Gives the record once, when its last part has come.
    pub fn add(
        &mut self,
        Part { version, index, count, bytes }: Part,
    ) -> Result<Option<Record>, Rejection> {
        if index >= count || usize::from(count) > MAX_PARTS {
            return Err(Rejection::Malformed);
        }
        if version > self.version {
            *self = Self { version, pieces: vec![None; count.into()], is_whole: false };
        }
        if version < self.version || self.is_whole {
            return Ok(None);
        }
        *self.pieces.get_mut(usize::from(index)).ok_or(Rejection::Malformed)? = Some(bytes);
        if self.pieces.contains(&None) {
            return Ok(None);
        }
        let bytes: Vec<u8> =
            std::mem::take(&mut self.pieces).into_iter().flatten().flatten().collect();
        let record = postcard::from_bytes::<Record>(&bytes).ok().filter(|r| r.report.is_valid());
        self.is_whole = record.is_some();
        record.ok_or(Rejection::Malformed).map(Some)
    }
}
