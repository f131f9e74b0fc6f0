//! Counts the times that clients have reached a backend although a probe could not.

use crate::health::dial::{Finding, Layer};

/// The layers are counted apart, because a server that ignores a probe's request still cannot fail a
/// handshake while it works.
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

    /// How many of them cast doubt on this failure.
    pub fn against(&self, failure: Finding) -> u32 {
        match failure.layer() {
            Layer::Transport => self.of_transport,
            Layer::Application => self.total(),
            Layer::Status => 0,
        }
    }
}
