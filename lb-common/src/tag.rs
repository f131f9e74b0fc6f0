//! The tag by which TC tells nftables what to do with a packet that turns out to open a connection.

use crate::NodeNumber;

/// A value of `skb->priority` that consists of a prefix, six flags, and a target. The target is a
/// backend's id, a [`Verdict`], or another node of the pool.
///
/// The priority is used because it reaches the NAT hook, survives reassembly, and leaves all bits
/// of the packet mark to the CNI.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Tag(pub u32);

/// The reason why a packet gets no backend, which decides whether nftables refuses, drops or
/// ignores it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
pub enum Verdict {
    NoBackend = 1,
    /// A Local traffic policy has left no backend, although other nodes have some.
    NoLocalBackend,
    /// The client is outside the source ranges.
    OutOfRange,
    /// The frontend is only for inside clients, so this outside client's packet is left untouched.
    NotForOutside,
    /// The packet is for an unlisted port of a ClusterIP, or for an unused address of the Service
    /// range.
    NoService,
    /// The packet is a TCP segment of a connection that this node does not know.
    UnknownConnection,
    /// Conntrack considers the packet invalid, and so would leave it untranslated.
    Invalid,
    /// The frontend does not apply to this client, or the host listens on its port, so the packet
    /// is left untouched.
    NotDiverted,
}

impl Tag {
    pub const PREFIX: u32 = 0x7000_0000;
    pub const PREFIX_MASK: u32 = 0xf000_0000;
    /// This flag asks for SNAT, without which the replies might not come back through this node.
    pub const MASQUERADE: u32 = 1 << 27;
    /// This flag means that the backend is from the frontend's set for outside clients.
    pub const OUTSIDE_SET: u32 = 1 << 26;
    pub const BY_AFFINITY: u32 = 1 << 25;
    /// This flag means that nftables must still check the client against the source ranges.
    pub const CHECK_SOURCE_RANGES: u32 = 1 << 24;
    /// This flag and the next repeat those of [`Frontend`](crate::Frontend) for nftables.
    pub const ONLY_OUTSIDE: u32 = 1 << 23;
    pub const YIELDS_TO_HOST: u32 = 1 << 22;
    pub const TARGET_MASK: u32 = (1 << 22) - 1;
    /// The targets below this number are verdicts, or name another node of the pool in their low
    /// byte.
    pub const FIRST_BACKEND_ID: u32 = 1024;
    /// A target below [`Self::FIRST_BACKEND_ID`] names a node if it has one of these bits.
    pub const NODE_BITS: u32 = Self::PASS_ON | Self::HAND_OVER;
    const PASS_ON: u32 = 1 << 8;
    const HAND_OVER: u32 = 1 << 9;

    /// Asks nftables to send the packet to a node if conntrack does not know its connection.
    #[inline(always)]
    pub const fn pass_on(node: NodeNumber) -> Self {
        Self(Self::PREFIX | Self::PASS_ON | node as u32)
    }

    /// Asks nftables to send the packet to a node in any case.
    #[inline(always)]
    pub const fn hand_over(node: NodeNumber) -> Self {
        Self(Self::PREFIX | Self::HAND_OVER | node as u32)
    }

    #[inline(always)]
    pub const fn backend(id: u32) -> Self {
        Self(Self::PREFIX | id & Self::TARGET_MASK)
    }

    #[inline(always)]
    pub const fn verdict(verdict: Verdict) -> Self {
        Self(Self::PREFIX | verdict as u32)
    }

    #[inline(always)]
    pub const fn with(self, flag: u32, is_set: bool) -> Self {
        Self(if is_set { self.0 | flag } else { self.0 })
    }

    /// Returns the backend's id or the verdict's number.
    pub const fn target(self) -> u32 {
        self.0 & Self::TARGET_MASK
    }

    #[inline(always)]
    pub const fn is_tag(priority: u32) -> bool {
        priority & Self::PREFIX_MASK == Self::PREFIX
    }
}

const _: () = assert!(!Tag::is_tag(crate::BYPASS_PRIORITY));
