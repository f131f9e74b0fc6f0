//! A wrapper around `bpf_sock_ops`, the context of the hook that sees TCP state changes.

use aya_ebpf::programs::SockOpsContext;
use lb_common::{Address, Protocol};

const AF_INET: u32 = 2;

/// An event on a TCP socket, such as a change of state or a retransmission timeout.
pub struct TcpEvent<'a>(pub &'a SockOpsContext);

/// Reads a field of the context. The access is volatile because the verifier accepts only whole
/// fields at constant offsets.
macro_rules! field {
    ($event:ident.$($field:tt)+) => {
        // SAFETY: the kernel passes a valid context, and the verifier checks each access.
        unsafe { (&raw const (*$event.0.ops).$($field)+).read_volatile() }
    };
}

impl TcpEvent<'_> {
    /// Returns the TCP state. During a change of state, this is still the old one.
    #[inline(always)]
    pub fn state(&self) -> u32 {
        field!(self.state)
    }

    #[inline(always)]
    pub fn new_state(&self) -> u32 {
        field!(self.__bindgen_anon_1.args[1])
    }

    #[inline(always)]
    pub fn priority(&self) -> u32 {
        let socket = field!(self.__bindgen_anon_2.sk);
        // SAFETY: the kernel sets the pointer to null or to a valid socket.
        unsafe { socket.as_ref() }.map_or(0, |socket| socket.priority)
    }

    #[inline(always)]
    pub fn peer(&self) -> Address {
        let port = u32::from_be(field!(self.remote_port)) as u16;
        let mut peer = Address { port, protocol: Protocol::Tcp as u8, ..Address::default() };
        // Both addresses are read, because otherwise the compiler emits one load at a variable
        // offset, which the verifier rejects.
        let ipv4 = Address::mapped(field!(self.remote_ip4));
        let ipv6 = [
            field!(self.remote_ip6[0]),
            field!(self.remote_ip6[1]),
            field!(self.remote_ip6[2]),
            field!(self.remote_ip6[3]),
        ];
        peer.set_ip_words(if field!(self.family) == AF_INET { ipv4 } else { ipv6 });
        peer
    }
}
