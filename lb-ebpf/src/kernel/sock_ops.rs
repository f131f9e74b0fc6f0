use aya_ebpf::programs::SockOpsContext;
use lb_common::{Address, Protocol};

const AF_INET: u32 = 2;

/// Something that has happened to a TCP socket.
pub struct TcpEvent<'a>(pub &'a SockOpsContext);

/// Accesses are volatile because the verifier accepts only whole fields at constant offsets.
macro_rules! field {
    ($event:ident.$($field:tt)+) => {
        // SAFETY: the kernel passes a valid context, and the verifier checks each access.
        unsafe { (&raw const (*$event.0.ops).$($field)+).read_volatile() }
    };
}

impl TcpEvent<'_> {
    /// For a change of state, the one that is being left.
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
        // SAFETY: it is null or a socket.
        unsafe { socket.as_ref() }.map_or(0, |socket| socket.priority)
    }

    #[inline(always)]
    pub fn peer(&self) -> Address {
        let port = u32::from_be(field!(self.remote_port)) as u16;
        let mut peer = Address { port, protocol: Protocol::Tcp as u8, ..Address::default() };
        // Both are read, or the compiler makes one load at an offset that varies.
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
