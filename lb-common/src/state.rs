//! The bits of a flow's state. Other releases read them in a handover, so each keeps its meaning.

use crate::Flow;

pub const REPLIED: u32 = 1;
pub const ESTABLISHED: u32 = 2;
pub const CLIENT_FIN: u32 = 4;
pub const BACKEND_FIN: u32 = 8;
pub const CLIENT_RESET: u32 = 16;
pub const BACKEND_RESET: u32 = 32;
pub const CLOSED: u32 = 64;
/// UDP that has gone on after its first exchange.
pub const SUSTAINED: u32 = 128;
/// The backend already has a connection with this flow's tuple.
pub const CLASHED: u32 = 256;
/// The client is this node itself.
pub const FROM_HOST: u32 = 512;
/// Only in a handover: the flow has given way to another with one of its tuples.
pub const FORGOTTEN: u32 = 1024;
/// Only in a handover: an early copy that neither a packet nor the final copy has confirmed.
pub const PROVISIONAL: u32 = 2048;

impl Flow {
    #[inline(always)]
    pub fn is_established(&self) -> bool {
        self.state & (ESTABLISHED | CLOSED) == ESTABLISHED
    }

    #[inline(always)]
    pub fn is_expired(&self, now: u32) -> bool {
        let timeout = if self.state & CLOSED != 0 {
            60
        } else if self.state & ESTABLISHED != 0 {
            // A half-closed connection can still carry data, but is more often abandoned.
            if self.state & (CLIENT_FIN | BACKEND_FIN) != 0 { 3600 } else { 86_400 }
        } else if self.state & SUSTAINED != 0 {
            120
        } else {
            30
        };
        now.saturating_sub(self.last_seen) > timeout
    }
}
