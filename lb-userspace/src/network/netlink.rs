//! A netlink socket, and the encoding of netfilter's messages and attributes.
//!
//! The existing crates for netfilter lack NAT, dynamic sets or the creation of conntrack entries.
//! So the messages are built here, and a library only helps to parse them.

use std::{
    io,
    os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd},
};

use netlink_packet_core::{
    NLA_F_NESTED, NLM_F_DUMP_INTR, NLM_F_REQUEST, NLMSG_DONE, NLMSG_ERROR, NetlinkBuffer,
    NlasIterator,
};
use rustix::{
    buffer::spare_capacity,
    io::Errno,
    net::{
        AddressFamily, Protocol, RecvFlags, SendFlags, SocketFlags, SocketType, bind, getsockname,
        netlink::{NETFILTER, SocketAddrNetlink},
        recv, send, socket_with, sockopt,
    },
};

pub const HEADER: usize = 16;
/// The size of `nfgenmsg`, which holds the family, a version and a resource id.
const NETFILTER_HEADER: usize = 4;
/// The kernel never puts more than this into one part of a dump.
const BUFFER: usize = 32 << 10;

pub struct Socket(OwnedFd);

impl Socket {
    /// Opens a socket that receives the notifications of the multicast `groups`.
    fn open(protocol: Option<Protocol>, groups: u32) -> io::Result<Self> {
        let flags = SocketFlags::CLOEXEC;
        let socket = socket_with(AddressFamily::NETLINK, SocketType::RAW, flags, protocol)?;
        bind(&socket, &SocketAddrNetlink::new(0, groups))?;
        Ok(Self(socket))
    }

    pub fn route(groups: u32) -> io::Result<Self> {
        Self::open(None, groups)
    }

    pub fn netfilter(groups: u32) -> io::Result<Self> {
        Self::open(Some(NETFILTER), groups)
    }

    /// Returns the socket's port id, which appears in the notifications that the socket's requests
    /// cause.
    pub fn port(&self) -> io::Result<u32> {
        Ok(SocketAddrNetlink::try_from(getsockname(&self.0)?)?.pid())
    }

    #[expect(unsafe_code, reason = "no library here has netlink's socket options")]
    pub fn set_option(&self, option: libc::c_int, value: u32) -> io::Result<()> {
        let size = size_of::<u32>() as libc::socklen_t;
        let (socket, value) = (self.0.as_raw_fd(), (&raw const value).cast());
        // SAFETY: the kernel reads `size` bytes.
        match unsafe { libc::setsockopt(socket, libc::SOL_NETLINK, option, value, size) } {
            0 => Ok(()),
            _ => Err(io::Error::last_os_error()),
        }
    }

    /// Sends the request, and visits each answer with its header. Returns false if a concurrent
    /// change has interrupted a dump.
    pub fn exchange(&self, request: &[u8], visit: impl FnMut(&[u8])) -> io::Result<bool> {
        if request.len() > BUFFER {
            sockopt::set_socket_send_buffer_size_force(&self.0, request.len() + BUFFER)?;
        }
        send(&self.0, request, SendFlags::empty())?;
        self.drain(visit)
    }

    /// Reads until the socket is empty, and then returns the first error if there was one. An empty
    /// socket means that the answer is complete, because the kernel answers before `send` returns,
    /// and each read makes it queue the next part of a dump.
    pub fn drain(&self, mut visit: impl FnMut(&[u8])) -> io::Result<bool> {
        let (mut buffer, mut outcome) = (Vec::with_capacity(BUFFER), Ok(true));
        loop {
            buffer.clear();
            match recv(&self.0, spare_capacity(&mut buffer), RecvFlags::DONTWAIT) {
                Err(Errno::AGAIN) => return outcome,
                Err(Errno::NOBUFS) => outcome = outcome.and(Err(Errno::NOBUFS.into())),
                result => drop(result?),
            }
            let mut rest = &buffer[..];
            while rest.len() >= HEADER {
                let header = NetlinkBuffer::new(rest);
                // The length is clamped because an error message quotes the request, which may not
                // have fitted in the buffer.
                let length = (header.length() as usize).clamp(HEADER, rest.len());
                if header.flags() & NLM_F_DUMP_INTR != 0 {
                    outcome = outcome.and(Ok(false));
                }
                let code = rest[HEADER..length].first_chunk().map_or(0, |&c| i32::from_ne_bytes(c));
                match header.message_type() {
                    NLMSG_ERROR | NLMSG_DONE if code < 0 => {
                        outcome = outcome.and(Err(io::Error::from_raw_os_error(-code)));
                    }
                    NLMSG_ERROR | NLMSG_DONE => {}
                    _ => visit(&rest[..length]),
                }
                rest = rest.get(length.next_multiple_of(4)..).unwrap_or_default();
            }
        }
    }

    /// Works like [`Self::exchange`] for a netfilter request, and visits the attributes of each
    /// answer.
    pub fn query(&self, request: &Writer, mut visit: impl FnMut(Attribute)) -> io::Result<()> {
        self.exchange(&request.0, |message| visit(Attribute::of_message(message))).map(drop)
    }

    pub fn execute(&self, request: &Writer) -> io::Result<()> {
        self.query(request, |_| {})
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl AsRawFd for Socket {
    fn as_raw_fd(&self) -> i32 {
        self.0.as_raw_fd()
    }
}

/// A buffer of netfilter messages or attributes. Numbers are written in network byte order.
#[derive(Clone, Default)]
pub struct Writer(pub Vec<u8>);

impl Writer {
    /// Appends a message. The upper byte of `kind` is the netfilter subsystem, and the lower byte
    /// is the command.
    pub fn message(
        &mut self,
        kind: u16,
        flags: u16,
        family: u8,
        fill: impl FnOnce(&mut Self),
    ) -> &mut Self {
        let start = self.0.len();
        self.0.resize(start + HEADER, 0);
        // Only the messages that begin and end a batch use the resource id, which names the batch's
        // subsystem.
        let is_batch_end = kind >> 8 == 0;
        let resource = if is_batch_end { libc::NFNL_SUBSYS_NFTABLES as u8 } else { 0 };
        self.0.extend([family, 0, 0, resource]);
        fill(self);
        let length = (self.0.len() - start) as u32;
        let mut header = NetlinkBuffer::new(&mut self.0[start..]);
        header.set_length(length);
        header.set_message_type(kind);
        header.set_flags(NLM_F_REQUEST | flags);
        self
    }

    pub fn bytes(&mut self, kind: u16, value: &[u8]) -> &mut Self {
        self.attribute(kind, |attribute| attribute.0.extend(value))
    }

    pub fn number(&mut self, kind: u16, value: u32) -> &mut Self {
        self.bytes(kind, &value.to_be_bytes())
    }

    pub fn text(&mut self, kind: u16, value: &str) -> &mut Self {
        self.attribute(kind, |attribute| attribute.0.extend(value.bytes().chain([0])))
    }

    /// Appends a nested attribute. `fill` must write less than 64 KiB, because the length field has
    /// 16 bits.
    pub fn nest(&mut self, kind: u16, fill: impl FnOnce(&mut Self)) -> &mut Self {
        self.attribute(kind | NLA_F_NESTED, fill)
    }

    fn attribute(&mut self, kind: u16, fill: impl FnOnce(&mut Self)) -> &mut Self {
        let start = self.0.len();
        self.0.extend([[0; 2], kind.to_ne_bytes()].as_flattened());
        fill(self);
        let length = (self.0.len() - start) as u16;
        self.0[start..][..2].copy_from_slice(&length.to_ne_bytes());
        self.0.resize(self.0.len().next_multiple_of(4), 0);
        self
    }
}

/// The value of a netlink attribute, which may contain other attributes.
#[derive(Clone, Copy)]
pub struct Attribute<'a>(pub &'a [u8]);

impl<'a> Attribute<'a> {
    pub fn of_message(message: &'a [u8]) -> Self {
        Self(message.get(HEADER + NETFILTER_HEADER..).unwrap_or_default())
    }

    pub fn all(self, kind: u16) -> impl Iterator<Item = Self> {
        let parts = NlasIterator::new(self.0).map_while(Result::ok);
        parts.filter(move |part| part.kind() == kind).map(|part| {
            let length = part.length().into();
            Self(&part.into_inner()[4..length])
        })
    }

    /// Descends into nested attributes, following one attribute type at each level.
    pub fn at(self, path: &[u16]) -> Option<Self> {
        path.iter().try_fold(self, |outer, &kind| outer.all(kind).next())
    }

    /// Reads a big-endian number of any width.
    pub fn number(self, path: &[u16]) -> Option<u64> {
        Some(self.at(path)?.0.iter().fold(0, |number, &byte| number << 8 | u64::from(byte)))
    }

    pub fn text(self, kind: u16) -> Option<&'a str> {
        std::ffi::CStr::from_bytes_until_nul(self.at(&[kind])?.0).ok()?.to_str().ok()
    }
}

/// Turns the error `ENOENT` into `None`.
pub fn none_if_missing<T>(outcome: io::Result<T>) -> io::Result<Option<T>> {
    match outcome {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        outcome => outcome.map(Some),
    }
}
