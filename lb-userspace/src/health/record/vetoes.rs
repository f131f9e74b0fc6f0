//! Counts the times that clients have reached a backend although a probe could not.

use crate::{
    health::dial::{Finding, Layer, Reply},
    plan::Check,
};

/// The layers are counted apart, because a server that ignores a probe's request still cannot
/// refuse a connection while it works.
#[derive(Debug, Default)]
pub struct Vetoes {
    pub of_transport: u32,
    pub of_requests: u32,
}

impl Vetoes {
    pub fn add(&mut self, failure: Finding) {
        let count = match failure.layer() {
            Layer::Transport => &mut self.of_transport,
            Layer::Application | Layer::Status => &mut self.of_requests,
        };
        *count = count.saturating_add(1);
    }

    pub fn total(&self) -> u32 {
        self.of_transport.saturating_add(self.of_requests)
    }

    /// How many vetoes cast doubt on this failure. An HTTP server that has left requests waiting is
    /// likely to be overloaded, and then drops handshakes too. A server on the DNS port is more
    /// likely to speak another protocol.
    pub fn against(&self, failure: Finding, check: Check) -> u32 {
        match failure.layer() {
            Layer::Transport if failure.reply == Reply::Refuses || check == Check::Dns => {
                self.of_transport
            }
            Layer::Transport | Layer::Application => self.total(),
            Layer::Status => 0,
        }
    }
}
