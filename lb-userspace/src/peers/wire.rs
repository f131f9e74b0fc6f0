//! The datagrams that agents exchange, as `docs/peer-protocol.md` specifies them.
//!
//! The encoding is postcard, so the order of fields and variants is the wire format. A pool runs
//! two releases during an upgrade, and they must understand each other. The only compatible changes
//! are a new variant at the end of [`Content`], and new bytes after a [`Record`].

use std::{hash::Hasher, net::IpAddr, sync::Arc};

use serde::{Deserialize, Serialize};

use super::keys::{Keys, MAX_KEYS, Tag};
use crate::{
    cluster::{Assignments, Name, PodReport},
    spread::Offer,
};

pub const VERSION: u8 = 1;
/// The largest UDP payload that fits IPv6's minimum MTU of 1280 bytes (RFC 8200), so that no
/// datagram is fragmented.
pub const MAX_DATAGRAM_BYTES: usize = 1232;
/// The largest SWIM message or part of a record, which leaves room for the headers and four tags.
pub const MAX_PAYLOAD_BYTES: usize = 1100;
pub const MAX_PARTS: usize = 64;

/// Identifies a node by the 64-bit FNV-1a hash of its name.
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

/// Identifies a session. The receiver chooses it at random, so no packet that was recorded earlier
/// can carry it.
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
    /// Asks for a token. The packet's own token is a random one that the sender chose.
    Hello,
    /// Grants a new token. The packet's own token repeats the one that is to be replaced.
    Offer(Token),
    Ping,
    Pong,
    /// Carries a SWIM message, as foca encodes it.
    Membership(Vec<u8>),
    Part(Part),
    /// Acknowledges that this version of the receiver's record has arrived completely.
    Ack(u64),
    /// Asks for the receiver's summary. Release 0.1.0 would count this as malformed, so it goes
    /// only to a peer whose record has an [`Extension`].
    Ask,
    /// One piece of the sender's summary.
    Summary(Part),
}

/// One piece of an encoded [`Record`], or of a summary.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
pub struct Part {
    pub version: u64,
    pub index: u8,
    pub count: u8,
    pub bytes: Vec<u8>,
}

/// Everything that an agent tells its peers about its own node. It is sent directly to each peer,
/// and is never forwarded.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
pub struct Record {
    pub report: Arc<PodReport>,
    pub bids: Vec<Bid>,
    /// How many alive peers the node has had recently, or zero if it holds no address. When a
    /// partition heals, the holder with the larger number keeps the address.
    pub partition_size: u16,
    /// This is encoded after the other fields, where release 0.1.0 ignores it. It is `None` in the
    /// records of that release.
    #[serde(skip)]
    pub extension: Option<Extension>,
}

impl Record {
    pub fn encode(&self) -> Vec<u8> {
        [encode(self), self.extension.as_ref().map(encode).unwrap_or_default()].concat()
    }

    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let (record, rest) = postcard::take_from_bytes::<Self>(bytes).ok()?;
        let extension = (!rest.is_empty()).then(|| postcard::from_bytes(rest)).transpose().ok()?;
        Some(Self { extension, ..record })
    }
}

/// The part of a [`Record`] that release 0.1.0 neither sends nor reads.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
pub struct Extension {
    pub offers: Arc<[Offer]>,
    /// Whether this is the last record of an agent that leaves its datapath running.
    pub is_stopping: bool,
    pub assignments: Assignments,
}

/// A node's offer to answer for an outside address.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
pub struct Bid {
    pub ip: IpAddr,
    /// A measure of the traffic to the address that the node cannot serve. The lowest shortfall
    /// wins.
    pub shortfall: u16,
    /// Whether the node is answering for the address now.
    pub is_held: bool,
}

#[derive(Deserialize, Serialize)]
struct Header {
    version: u8,
    tags: Vec<Tag>,
}

/// Why a datagram was dropped. Each cause is counted in `status` and in the metrics.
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

/// Encodes and signs a packet. The tags also cover the receiver's ID, so no other node accepts the
/// datagram.
pub fn seal(packet: &Packet, receiver: NodeId, keys: &Keys) -> Vec<u8> {
    let body = encode(packet);
    let header = Header { version: VERSION, tags: keys.sign([receiver.bytes(), &body]) };
    [encode(&header), encode(&(body.len() as u16)), body].concat()
}

/// Authenticates and decodes a datagram. The packet is not parsed until a tag has been verified.
pub fn open(datagram: &[u8], receiver: NodeId, keys: &Keys) -> Result<Packet, Rejection> {
    if datagram.len() > MAX_DATAGRAM_BYTES {
        return Err(Rejection::Oversized);
    }
    let ((header, length), body) =
        postcard::take_from_bytes::<(Header, u16)>(datagram).map_err(|_| Rejection::Malformed)?;
    if header.version != VERSION
        || header.tags.len() > MAX_KEYS
        || body.len() != usize::from(length)
    {
        return Err(Rejection::Malformed);
    }
    if !keys.verify([receiver.bytes(), body], &header.tags) {
        return Err(Rejection::WrongKey);
    }
    postcard::from_bytes(body).map_err(|_| Rejection::Malformed)
}
