//! Asks the kernel whether a socket listens on an address.

use core::ffi::c_void;

use aya_ebpf::helpers::generated::{bpf_sk_lookup_tcp, bpf_sk_lookup_udp, bpf_sk_release};
use lb_common::{Address, Protocol};

/// `BPF_F_CURRENT_NETNS`, the namespace of the packet's device or of the calling socket.
const CURRENT_NAMESPACE: u64 = u64::MAX;

/// Whether a TCP listener or an unconnected UDP socket would get a packet for `address`.
#[inline(never)]
pub(super) fn exists(context: *mut c_void, address: &Address) -> bool {
    // This is `bpf_sock_tuple`: two addresses and then two ports, each with the source first. The
    // source stays zero, so that no connected socket matches.
    let mut tuple = [0_u32; 9];
    let [high, low] = address.port.to_be_bytes();
    let ([a, b, c, d], ports) = (address.ip_words(), u32::from_ne_bytes([0, 0, high, low]));
    let size = if address.is_ipv4() {
        (tuple[1], tuple[2]) = (d, ports);
        12
    } else {
        (tuple[4], tuple[5], tuple[6], tuple[7], tuple[8]) = (a, b, c, d, ports);
        36
    };
    let tuple = tuple.as_mut_ptr().cast();
    // SAFETY: the helpers read `size` bytes of the tuple, and the verifier checks the context. The
    // socket is released at once, and is never read.
    unsafe {
        let socket = if address.has_protocol(Protocol::Tcp) {
            bpf_sk_lookup_tcp(context, tuple, size, CURRENT_NAMESPACE, 0)
        } else {
            bpf_sk_lookup_udp(context, tuple, size, CURRENT_NAMESPACE, 0)
        };
        if socket.is_null() {
            return false;
        }
        bpf_sk_release(socket.cast());
    }
    true
}
