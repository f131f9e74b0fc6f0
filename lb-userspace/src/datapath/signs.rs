//! Reads what the programs have noticed about backends.

use std::io;

use aya::maps::{MapData, RingBuf};
use lb_common::Sign;
use tokio::io::{Interest, unix::AsyncFd};

pub struct Signs(AsyncFd<RingBuf<MapData>>);

impl Signs {
    #[expect(unsafe_code, reason = "tokio cannot check who owns a descriptor")]
    pub(super) fn new(ring: aya::maps::Map) -> anyhow::Result<Self> {
        let ring = RingBuf::try_from(ring)?;
        // SAFETY: the ring owns its descriptor, and is never swapped for another.
        let ring = unsafe { AsyncFd::register_with_interest(ring, Interest::READABLE) };
        Ok(Self(ring.map_err(io::Error::from)?))
    }

    /// Waits for signs, and returns all that there are. Safe to cancel.
    pub async fn next(&mut self) -> io::Result<Vec<Sign>> {
        let mut ready = self.0.readable_mut().await?;
        let mut signs = Vec::new();
        while let Some(record) = ready.get_inner_mut().next() {
            signs.extend(bytemuck::try_pod_read_unaligned::<Sign>(&record));
        }
        ready.clear_ready();
        Ok(signs)
    }
}
