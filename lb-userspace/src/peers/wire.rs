//! The datagrams between agents. Releases must understand each other, so only add: a
//! variant at the end of [`Content`], or bytes after a [`Record`].

use std::{hash::Hasher, net::IpAddr, sync::Arc};

use serde::{Deserialize, Serialize};

use super::keys::{Keys, MAX_KEYS, Tag};
use crate::cluster::{Name, PodReport};

const VERSION: u8 = 1;
/// Fits IPv6's smallest link, so nothing is fragmented.
pub const LARGEST_DATAGRAM: usize = 1232;
pub const LARGEST_PAYLOAD: usize = 1100;
pub const MAX_PARTS: usize = 64;

/// A hash of a Node's name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Deserialize, Serialize)]
pub struct NodeId([u8; 8]);

impl NodeId {
    pub fn of(name: &Name) -> Self {
        let mut hasher = fnv::FnvHasher::default();
        hasher.write(name.as_str().as_bytes());
        Self(hasher.finish().to_be_bytes())
    }

    pub fn bytes(&self) -> &[u8] {
        &self.0
    }
}

/// Chosen at random by a receiver, so that nothing from before can carry it.
pub type Token = [u8; 8];

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
pub struct Packet {
    pub sender: NodeId,
    pub token: Token,
    pub counter: u64,
    pub content: Content,
}

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
pub enum Content {
    /// Asks for a token. Its own is one that the sender has made up.
    Hello,
    /// A token to use in place of the one that this packet repeats.
    Offer(Token),
    Ping,
    Pong,
    Membership(Vec<u8>),
    Part(Part),
    /// The record of this version has arrived whole.
    Receipt(u64),
}

/// A piece of an encoded [`Record`].
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
pub struct Part {
    pub version: u64,
    pub index: u8,
    pub count: u8,
    pub bytes: Vec<u8>,
}

/// All that an agent says about its own node. No other agent passes it on.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
pub struct Record {
    pub report: Arc<PodReport>,
    pub bids: Vec<Bid>,
    /// How many peers it has had lately, if it holds an address.
    pub standing: u16,
}

/// An outside address that the node could answer for.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
pub struct Bid {
    pub ip: IpAddr,
    /// How much of what is at the address the node cannot serve.
    pub shortfall: u16,
    pub is_held: bool,
}

#[derive(Deserialize, Serialize)]
struct Seal {
    version: u8,
    tags: Vec<Tag>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Rejection {
    Oversized,
    Malformed,
    WrongKey,
    UnknownSender,
    Replayed,
}

impl Rejection {
    pub const ALL: [Self; 5] =
        [Self::Oversized, Self::Malformed, Self::WrongKey, Self::UnknownSender, Self::Replayed];

    pub fn name(self) -> &'static str {
        match self {
            Self::Oversized => "oversized",
            Self::Malformed => "malformed",
            Self::WrongKey => "wrong_key",
            Self::UnknownSender => "unknown_sender",
            Self::Replayed => "replayed",
        }
    }
}

pub fn encode(value: &impl Serialize) -> Vec<u8> {
    postcard::to_extend(value, Vec::new()).unwrap_or_default()
}

/// The tags cover the receiver too, so the datagram is of no use anywhere else.
pub fn seal(packet: &Packet, receiver: NodeId, keys: &Keys) -> Vec<u8> {
    let body = encode(packet);
    let seal = Seal { version: VERSION, tags: keys.sign([receiver.bytes(), &body]) };
    [encode(&seal), encode(&(body.len() as u16)), body].concat()
}

/// Nothing of the packet is read before its tag is found right.
pub fn open(datagram: &[u8], receiver: NodeId, keys: &Keys) -> Result<Packet, Rejection> {
    if datagram.len() > LARGEST_DATAGRAM {
        return Err(Rejection::Oversized);
    }
    let ((seal, length), body) =
        postcard::take_from_bytes::<(Seal, u16)>(datagram).map_err(|_| Rejection::Malformed)?;
    if seal.version != VERSION || seal.tags.len() > MAX_KEYS || body.len() != usize::from(length) {
        return Err(Rejection::Malformed);
    }
    if !keys.vouch_for([receiver.bytes(), body], &seal.tags) {
        return Err(Rejection::WrongKey);
    }
    postcard::from_bytes(body).map_err(|_| Rejection::Malformed)
}
