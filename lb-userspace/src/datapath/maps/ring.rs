//! Reads the ring buffers through which the programs send events to the agent.

use std::{io, marker::PhantomData};

use aya::maps::{MapData, RingBuf};
use bytemuck::Pod;
use tokio::io::{Interest, unix::AsyncFd};

/// One read takes at most this many records, so that programs that keep writing cannot hold up the
/// reader for ever.
const MAX_AT_ONCE: usize = 4096;

pub struct Ring<T>(AsyncFd<RingBuf<MapData>>, PhantomData<T>);

impl<T: Pod> Ring<T> {
    #[expect(unsafe_code, reason = "tokio cannot check who owns a descriptor")]
    pub(in crate::datapath) fn new(ring: aya::maps::Map) -> anyhow::Result<Self> {
        let ring = RingBuf::try_from(ring)?;
        // SAFETY: the ring owns its descriptor, and is never swapped for another.
        let ring = unsafe { AsyncFd::register_with_interest(ring, Interest::READABLE) };
        Ok(Self(ring.map_err(io::Error::from)?, PhantomData))
    }

    /// Waits for records, and returns those that are ready. No record is lost if the future is
    /// cancelled.
    pub async fn next(&mut self) -> io::Result<Vec<T>> {
        let mut ready = self.0.readable_mut().await?;
        let records = take(ready.get_inner_mut());
        if records.len() < MAX_AT_ONCE {
            ready.clear_ready();
        }
        Ok(records)
    }

    /// Returns the records that are ready, without waiting for any.
    pub fn take_ready(&mut self) -> Vec<T> {
        take(self.0.get_mut())
    }
}

pub fn take<T: Pod>(ring: &mut RingBuf<MapData>) -> Vec<T> {
    let mut records = Vec::new();
    while records.len() < MAX_AT_ONCE
        && let Some(record) = ring.next()
    {
        records.extend(bytemuck::try_pod_read_unaligned::<T>(&record));
    }
    records
}
