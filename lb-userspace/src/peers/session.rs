//! Tells a peer's new packets from replayed ones, with no clock and nothing on disk.
//!
//! Each direction has a token that its receiver chose, and a counter under it.

use ring::rand::{SystemRandom, generate};

use super::wire::{Content, NodeId, Packet, Token};

const WINDOW: u64 = u64::BITS as u64;

pub struct Session {
    /// What our packets carry, and whether the peer gave it to us.
    outgoing: (Token, bool),
    sent: u64,
    /// What its packets must carry. One with `offered` makes that the token.
    incoming: Option<Token>,
    offered: Token,
    highest: u64,
    /// Bit N is set if `highest - N` has come.
    seen: u64,
    last_hello: (Token, u64),
}

#[derive(Debug, PartialEq)]
pub enum Freshness {
    Fresh,
    /// The first under a new token.
    Opening,
    /// It has given us a token.
    Admitted,
    /// It asks for a token.
    Hello,
    /// A replay, or from a peer that has yet to learn that its token is void.
    Stale,
    Duplicate,
}

impl Session {
    pub fn new() -> Self {
        Self {
            outgoing: (random(), false),
            sent: 0,
            incoming: None,
            offered: random(),
            highest: 0,
            seen: 0,
            last_hello: Default::default(),
        }
    }

    /// Until the peer has given us a token, this asks for one instead.
    pub fn wrap(&mut self, sender: NodeId, content: Content) -> Packet {
        self.sent += 1;
        let content = if self.outgoing.1 { content } else { Content::Hello };
        Packet { sender, token: self.outgoing.0, counter: self.sent, content }
    }

    /// The answer to a packet whose token is not good.
    pub fn offer(&self, sender: NodeId, refused: Token) -> Packet {
        Packet { sender, token: refused, counter: 0, content: Content::Offer(self.offered) }
    }

    /// Whatever the peer has sent so far can no longer arrive.
    pub fn void_tokens(&mut self) {
        (self.incoming, self.offered) = (None, random());
    }

    pub fn judge(&mut self, &Packet { token, counter, ref content, .. }: &Packet) -> Freshness {
        match *content {
            Content::Offer(new) if token == self.outgoing.0 => {
                (self.outgoing, self.sent) = ((new, true), 0);
                Freshness::Admitted
            }
            Content::Offer(_) => Freshness::Duplicate,
            Content::Hello if token == self.last_hello.0 && counter <= self.last_hello.1 => {
                Freshness::Duplicate
            }
            Content::Hello => {
                self.last_hello = (token, counter);
                Freshness::Hello
            }
            _ if token == self.offered => {
                (self.incoming, self.offered) = (Some(token), random());
                (self.highest, self.seen) = (counter, 1);
                Freshness::Opening
            }
            _ if Some(token) == self.incoming => self.count(counter),
            _ => Freshness::Stale,
        }
    }

    fn count(&mut self, counter: u64) -> Freshness {
        if counter > self.highest {
            let step = (counter - self.highest).min(WINDOW) as u32;
            (self.highest, self.seen) = (counter, self.seen.unbounded_shl(step));
        }
        match self.highest - counter {
            WINDOW.. => Freshness::Stale,
            age if self.seen >> age & 1 != 0 => Freshness::Duplicate,
            age => {
                self.seen |= 1 << age;
                Freshness::Fresh
            }
        }
    }
}

/// It waits, early in a boot, until the kernel has gathered enough chance.
fn random() -> Token {
    generate(&SystemRandom::new()).expect("Linux 5.10 has getrandom").expose()
}
