//! Replay protection for the packets of one peer, without a clock and without state on disk.
//!
//! Each direction has a random token that its receiver chose, and a counter that rises with each
//! packet under that token. The receiver accepts each counter once, with a sliding window like
//! IPsec's (RFC 4303, section 3.4.3).

use ring::rand::{SystemRandom, generate};

use super::wire::{Content, NodeId, Packet, Token};

const WINDOW: u64 = u64::BITS as u64;

/// The token in the packets that this node sends to the peer.
#[derive(Clone, Copy)]
enum Outgoing {
    /// The peer has granted no token yet. Every packet is sent as a `Hello` with this random
    /// token, which the peer's `Offer` must repeat.
    Requesting(Token),
    /// The peer has granted this token.
    Granted(Token),
}

impl Outgoing {
    fn token(self) -> Token {
        let (Self::Requesting(token) | Self::Granted(token)) = self;
        token
    }
}

pub struct Session {
    outgoing: Outgoing,
    /// The counter of the last packet that was sent under the outgoing token.
    sent: u64,
    /// The token that the peer's packets must carry, or `None` if there is no session.
    incoming: Option<Token>,
    /// The token that this node offers the peer. It replaces `incoming` when a packet carries it.
    offered: Token,
    /// The highest counter that has arrived under `incoming`.
    highest: u64,
    /// Bit N is set if the packet with the counter `highest - N` has arrived.
    seen: u64,
    /// The token and the counter of the peer's last `Hello`.
    last_hello: (Token, u64),
}

/// What an authenticated packet means for the session.
#[derive(Debug, PartialEq)]
pub enum Verdict {
    /// The packet is a new one in the current session.
    Fresh,
    /// The packet is the first to carry the offered token, and starts a new session.
    FirstInSession,
    /// The packet grants this node a token.
    TokenGranted,
    /// The packet asks for a token.
    Hello,
    /// The packet's token is not valid, or its counter is below the window. It is either a replay,
    /// or from a peer that does not know yet that its token was revoked.
    Stale,
    /// The packet has arrived before, or it offers to replace a token that is no longer in use.
    Duplicate,
}

impl Session {
    pub fn new() -> Self {
        Self {
            outgoing: Outgoing::Requesting(random()),
            sent: 0,
            incoming: None,
            offered: random(),
            highest: 0,
            seen: 0,
            last_hello: Default::default(),
        }
    }

    /// Builds the next packet to the peer. Until the peer has granted a token, `content` is dropped
    /// and a `Hello` is sent instead.
    pub fn wrap(&mut self, sender: NodeId, content: Content) -> Packet {
        self.sent += 1;
        let (token, content) = match self.outgoing {
            Outgoing::Requesting(token) => (token, Content::Hello),
            Outgoing::Granted(token) => (token, content),
        };
        Packet { sender, token, counter: self.sent, content }
    }

    /// Builds the reply to a `Hello` or a stale packet, which offers a token in place of the
    /// refused one.
    pub fn offer(&self, sender: NodeId, refused: Token) -> Packet {
        Packet { sender, token: refused, counter: 0, content: Content::Offer(self.offered) }
    }

    /// Ends the incoming session, so that nothing that the peer has sent so far can be accepted
    /// later.
    pub fn revoke_tokens(&mut self) {
        (self.incoming, self.offered) = (None, random());
    }

    pub fn classify(&mut self, &Packet { token, counter, ref content, .. }: &Packet) -> Verdict {
        match *content {
            Content::Offer(new) if token == self.outgoing.token() => {
                (self.outgoing, self.sent) = (Outgoing::Granted(new), 0);
                Verdict::TokenGranted
            }
            Content::Offer(_) => Verdict::Duplicate,
            Content::Hello if token == self.last_hello.0 && counter <= self.last_hello.1 => {
                Verdict::Duplicate
            }
            Content::Hello => {
                self.last_hello = (token, counter);
                Verdict::Hello
            }
            _ if token == self.offered => {
                (self.incoming, self.offered) = (Some(token), random());
                (self.highest, self.seen) = (counter, 1);
                Verdict::FirstInSession
            }
            _ if Some(token) == self.incoming => self.count(counter),
            _ => Verdict::Stale,
        }
    }

    fn count(&mut self, counter: u64) -> Verdict {
        if counter > self.highest {
            let step = (counter - self.highest).min(WINDOW) as u32;
            (self.highest, self.seen) = (counter, self.seen.unbounded_shl(step));
        }
        match self.highest - counter {
            WINDOW.. => Verdict::Stale,
            age if self.seen >> age & 1 != 0 => Verdict::Duplicate,
            age => {
                self.seen |= 1 << age;
                Verdict::Fresh
            }
        }
    }
}

/// Returns a new token. Early in a boot, this blocks until the kernel's random generator is seeded.
fn random() -> Token {
    generate(&SystemRandom::new()).expect("Linux 5.10 has getrandom").expose()
}
