//! How TC tells nftables what to do with a packet, should it open a connection.

/// A value of `skb->priority`: a prefix, four flags, and a backend's id or a [`Verdict`].
///
/// That field reaches the NAT hook, survives reassembly, and leaves the mark's bits to the CNI.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Tag(pub u32);

/// What becomes of a packet that gets no backend.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
pub enum Verdict {
    NoBackend = 1,
    /// A Local policy has left no backend, though other nodes have some.
    NoLocalBackend,
    /// The client is outside the source ranges.
    OutOfRange,
    /// To an outside client, the address is no frontend.
    NotForOutside,
    /// An unlisted port of a ClusterIP, or a free address of the Service range.
    NoService,
    /// A TCP segment of a connection that this node does not know.
    UnknownConnection,
    /// Conntrack cannot place the packet, and so would leave it untranslated.
    Invalid,
}

impl Tag {
    pub const PREFIX: u32 = 0x7000_0000;
    pub const PREFIX_MASK: u32 = 0xf000_0000;
    /// Replies may not come back through this node unless the source is rewritten.
    pub const MASQUERADE: u32 = 1 << 27;
    /// The backend is from the frontend's set for outside clients.
    pub const OUTSIDE_SET: u32 = 1 << 26;
    pub const BY_AFFINITY: u32 = 1 << 25;
    /// The client has yet to be checked against the source ranges.
    pub const CHECK_SOURCE_RANGES: u32 = 1 << 24;
    pub const TARGET_MASK: u32 = (1 << 24) - 1;
    /// Lower targets are verdicts.
    pub const FIRST_BACKEND_ID: u32 = 16;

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

    /// The backend's id, or the verdict's number.
    pub const fn target(self) -> u32 {
        self.0 & Self::TARGET_MASK
    }

    #[inline(always)]
    pub const fn is_tag(priority: u32) -> bool {
        priority & Self::PREFIX_MASK == Self::PREFIX
    }
}

const _: () = assert!(!Tag::is_tag(crate::BYPASS_PRIORITY));
