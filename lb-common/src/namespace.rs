//! The map types that tell the socket hooks which path suits each network namespace.

use crate::{Ip, map_type};

/// How the sockets of one network namespace reach Services, in one address family.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u16)]
pub enum Path {
    /// The hooks translate everything, because the namespace has no full packet path. This suits an
    /// ipvlan pod, and every pod under a narrower `--packet-path`.
    HooksOnly,
    /// The agent has not seen the namespace, or has found no route in it yet. It may have no packet
    /// path, so the hooks translate everything unless a service mesh's proxy or a nested cluster's
    /// service proxy listens in it.
    Unknown,
    /// The node's own namespace. The packet path gives the node's own packets only one backend for
    /// each frontend, so the hooks translate every socket except those that they would certainly
    /// get wrong.
    Node,
    /// A pod behind the node. The hooks leave to the packet path every socket that they might get
    /// wrong.
    Pod,
    /// The namespace has NAT or a service mesh's proxy of its own, or is nested in a pod. Its
    /// packets must carry the Service's address, so the hooks translate nothing.
    PacketsOnly,
}

map_type! {
    /// The value of `namespaces`, whose key is made by [`Namespace::key`].
    #[derive(PartialEq, Eq)]
    #[repr(align(4))]
    pub struct Namespace, 20 bytes {
        /// The source address of a pod's packets, by which TC remembers its affinity and which
        /// `client-hash` hashes.
        pub source: Ip,
        /// This holds a [`Path`].
        pub path: u16,
        /// This is 1 if the agent moves connected UDP sockets, so that a parked one will get a
        /// backend. It is read only from the entry [`Namespace::UNLISTED`].
        pub may_park: u16,
    }
}

impl Namespace {
    /// The key of the entry that stands for every namespace without one of its own. No namespace
    /// has the cookie 0.
    pub const UNLISTED: u64 = 0;

    #[inline(always)]
    pub const fn key(cookie: u64, is_ipv4: bool) -> u64 {
        cookie << 1 | is_ipv4 as u64
    }
}
