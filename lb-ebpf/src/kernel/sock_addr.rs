//! A wrapper around `bpf_sock_addr`, the context of the `connect`, `sendmsg`, `recvmsg` and
//! `getpeername` hooks.

use aya_ebpf::{
    EbpfContext,
    bindings::{BPF_TCP_ESTABLISHED, bpf_sock},
    btf_maps::SkStorage,
    helpers::generated::{
        bpf_get_current_comm, bpf_get_current_pid_tgid, bpf_get_netns_cookie, bpf_set_retval,
    },
    programs::SockAddrContext,
};
use lb_common::Address;

use super::HAS_SET_RETVAL;

/// Says which of the context's two address fields to use, since the verifier lets each hook touch
/// only one of them.
#[derive(Clone, Copy)]
pub enum Family {
    V4,
    V6,
}

/// The socket that a hook was called for, together with the address in the system call.
pub struct Socket {
    pub context: SockAddrContext,
}

/// Reads or writes a field of the context. The accesses are volatile because the verifier accepts
/// only whole fields at constant offsets.
macro_rules! field {
    ($socket:ident.$($field:tt)+) => {
        // SAFETY: the kernel passes a valid context, and the verifier checks each access.
        unsafe { (&raw const (*$socket.context.sock_addr).$($field)+).read_volatile() }
    };
    ($value:expr => $socket:ident.$($field:tt)+) => {{
        let value = $value;
        // SAFETY: the kernel passes a valid context, and the verifier checks each access.
        unsafe { (&raw mut (*$socket.context.sock_addr).$($field)+).write_volatile(value) }
    }};
}

impl Socket {
    #[inline(always)]
    pub fn address(&self, family: Family) -> Address {
        let mut address = Address {
            port: u16::from_be(field!(self.user_port) as u16),
            // The cast turns MPTCP's protocol number, 262, into TCP's 6, which is also what MPTCP
            // uses on the wire.
            protocol: field!(self.protocol) as u8,
            ..Address::default()
        };
        address.set_ip_words(match family {
            Family::V4 => Address::mapped(field!(self.user_ip4)),
            Family::V6 => [
                field!(self.user_ip6[0]),
                field!(self.user_ip6[1]),
                field!(self.user_ip6[2]),
                field!(self.user_ip6[3]),
            ],
        });
        address
    }

    #[inline(always)]
    pub fn set_address(&self, family: Family, address: &Address) {
        let [a, b, c, d] = address.ip_words();
        match family {
            Family::V4 => field!(d => self.user_ip4),
            Family::V6 => {
                field!(a => self.user_ip6[0]);
                field!(b => self.user_ip6[1]);
                field!(c => self.user_ip6[2]);
                field!(d => self.user_ip6[3]);
            }
        }
        field!(u32::from(address.port.to_be()) => self.user_port);
    }

    #[inline(always)]
    pub fn is_connected(&self) -> bool {
        self.kernel_socket().state == BPF_TCP_ESTABLISHED
    }

    /// Whether the socket has a destination address. It has none when it is new, or after a
    /// `connect` that found no route.
    #[inline(always)]
    pub fn has_dialled(&self, family: Family) -> bool {
        let socket = self.kernel_socket();
        // SAFETY: the pointers come from references. The reads are volatile because the verifier
        // accepts only whole words.
        let read = |word: &u32| unsafe { core::ptr::read_volatile(word) };
        0 != match family {
            Family::V4 => read(&socket.dst_ip4),
            Family::V6 => read(&socket.dst_ip6[0]) | read(&socket.dst_ip6[3]),
        }
    }

    /// Writes the calling thread's name into `name`, and returns the id of its process.
    #[inline(always)]
    pub fn caller(&self, name: &mut [u8; 16]) -> u32 {
        // SAFETY: the first helper writes at most the size that it is given.
        unsafe {
            bpf_get_current_comm(name.as_mut_ptr().cast(), name.len() as u32);
            (bpf_get_current_pid_tgid() >> 32) as u32
        }
    }

    #[inline(always)]
    pub fn has_source(&self, family: Family, address: &Address) -> bool {
        let socket = self.kernel_socket();
        is_ip_of(address, family, &socket.src_ip4, &socket.src_ip6)
    }

    /// Returns the words of the socket's own IP address, which is unspecified until the socket is
    /// bound or connected.
    #[inline(always)]
    pub fn source(&self, is_ipv4: bool) -> [u32; 4] {
        let socket = self.kernel_socket();
        // SAFETY: the pointers come from references. The reads are volatile because the verifier
        // accepts only whole words.
        let read = |word: &u32| unsafe { core::ptr::read_volatile(word) };
        // Both are read first, or the compiler would read through a pointer that it has selected,
        // which the verifier rejects.
        let [a, b, c, d] = &socket.src_ip6;
        let (ipv4, ipv6) = (read(&socket.src_ip4), [read(a), read(b), read(c), read(d)]);
        if is_ipv4 { Address::mapped(ipv4) } else { ipv6 }
    }

    #[inline(always)]
    pub fn has_destination(&self, family: Family, address: &Address) -> bool {
        let socket = self.kernel_socket();
        is_ip_of(address, family, &socket.dst_ip4, &socket.dst_ip6)
    }

    /// Returns zero if the socket has no port yet. A `connect` picks one only after the hook.
    #[inline(always)]
    pub fn source_port(&self) -> u32 {
        // SAFETY: the pointer comes from a reference. The read is volatile because the verifier
        // accepts only whole words.
        unsafe { core::ptr::read_volatile(&self.kernel_socket().src_port) }
    }

    /// Whether a socket in this socket's network namespace listens on `address`.
    #[inline(always)]
    pub fn finds_a_listener(&self, address: &Address) -> bool {
        super::listener::exists(self.context.as_ptr(), address)
    }

    #[inline(always)]
    pub fn priority(&self) -> u32 {
        self.kernel_socket().priority
    }

    #[inline(always)]
    pub fn mark(&self) -> u32 {
        self.kernel_socket().mark
    }

    #[inline(always)]
    fn kernel_socket(&self) -> &bpf_sock {
        let socket = field!(self.__bindgen_anon_1.sk);
        // SAFETY: these hooks always have a socket.
        unsafe { &*socket }
    }

    #[inline(always)]
    pub fn cookie(&self) -> u64 {
        super::socket_cookie(&self.context)
    }

    #[inline(always)]
    pub fn namespace_cookie(&self) -> u64 {
        // SAFETY: the helper takes this context.
        unsafe { bpf_get_netns_cookie(self.context.as_ptr()) }
    }

    /// Sets the error that the system call returns if the hook then denies it. Returns false on
    /// kernels without `bpf_set_retval`, which came with Linux 5.18.
    #[inline(always)]
    pub fn set_error(&self, errno: i32) -> bool {
        if HAS_SET_RETVAL.load() == 0 {
            return false;
        }
        // SAFETY: the helper takes a plain integer.
        unsafe { bpf_set_retval(-errno) };
        true
    }

    #[inline(always)]
    #[expect(clippy::mut_from_ref, reason = "the storage belongs to the locked socket")]
    pub fn stored<T>(&self, storage: &SkStorage<T>) -> Option<&mut T> {
        // SAFETY: the storage lives as long as the socket, which is locked during every hook that
        // writes to it, and no caller keeps a reference across a second call.
        unsafe { storage.get_ptr_mut(&self.context).as_mut() }
    }

    /// Works like [`Self::stored`], but creates zeroed storage if the socket has none. Returns
    /// `None` if the kernel is out of memory.
    #[inline(always)]
    #[expect(clippy::mut_from_ref, reason = "the storage belongs to the locked socket")]
    pub fn stored_or_new<T>(&self, storage: &SkStorage<T>) -> Option<&mut T> {
        // SAFETY: the reasons given in `stored` apply here too.
        unsafe { storage.get_or_insert_ptr_mut(&self.context, None).as_mut() }
    }
}

/// Compares an IP address with a pair of the kernel socket's fields.
#[inline(always)]
fn is_ip_of(address: &Address, family: Family, ipv4: &u32, [e, f, g, h]: &[u32; 4]) -> bool {
    let [a, b, c, d] = address.ip_words();
    // SAFETY: the pointers come from references. The reads are volatile because the verifier
    // accepts only whole words.
    let differs = |word: &u32, other| unsafe { core::ptr::read_volatile(word) } ^ other;
    0 == match family {
        Family::V4 => differs(ipv4, d),
        Family::V6 => differs(e, a) | differs(f, b) | differs(g, c) | differs(h, d),
    }
}
