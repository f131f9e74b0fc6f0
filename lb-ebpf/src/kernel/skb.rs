//! A wrapper around `__sk_buff`, the context of the TC programs.

use core::mem::MaybeUninit;

use aya_ebpf::{
    bindings::{__sk_buff, bpf_xfrm_state},
    helpers::generated::{
        bpf_l4_csum_replace, bpf_redirect, bpf_skb_change_head, bpf_skb_change_tail,
        bpf_skb_get_xfrm_state, bpf_skb_load_bytes, bpf_skb_store_bytes,
    },
    programs::TcContext,
};

use super::{HAS_IPSEC, keep_on_stack, volatile};

/// A packet at a TC hook. Methods that can fail return whether they worked.
#[derive(Clone, Copy)]
pub struct Skb(*mut __sk_buff);

macro_rules! fields {
    ($($name:ident),+) => {$(
        #[inline(always)]
        pub fn $name(self) -> u32 {
            // SAFETY: the kernel passes a valid context, and the verifier checks each access.
            unsafe { (&raw const (*self.0).$name).read_volatile() }
        }
    )+};
}

/// Masks an offset in assembly. The verifier needs to see a bound on a packet offset, and the
/// compiler would remove a plain mask that it can prove to be redundant.
#[inline(always)]
fn bounded(offset: u8) -> usize {
    let mut offset = usize::from(offset);
    // SAFETY: the instruction changes only the register that holds `offset`.
    unsafe { core::arch::asm!("{0} &= 255", inout(reg) offset, options(pure, nomem, nostack)) };
    offset
}

impl Skb {
    fields!(
        len,
        protocol,
        vlan_present,
        ifindex,
        ingress_ifindex,
        pkt_type,
        gso_size,
        priority,
        mark,
        tc_index
    );

    #[inline(always)]
    pub fn set_priority(self, priority: u32) {
        // SAFETY: the kernel passes a valid context, and the verifier checks each access.
        unsafe { (&raw mut (*self.0).priority).write_volatile(priority) };
    }

    /// This does nothing on a kernel that was built without the `tc_index` field.
    #[inline(always)]
    pub fn set_tc_index(self, index: u32) {
        // SAFETY: the kernel passes a valid context, and the verifier checks each access.
        unsafe { (&raw mut (*self.0).tc_index).write_volatile(index) };
    }

    /// Whether IPsec has decrypted the packet, or has left it to the device to encrypt.
    #[inline(always)]
    pub fn has_ipsec_state(self) -> bool {
        let mut state = MaybeUninit::<bpf_xfrm_state>::uninit();
        let size = size_of::<bpf_xfrm_state>() as u32;
        // SAFETY: the helper writes exactly one state, which is never read.
        HAS_IPSEC.load() != 0
            && unsafe { bpf_skb_get_xfrm_state(self.0, 0, state.as_mut_ptr(), size, 0) } == 0
    }

    /// Whether a socket of the host listens on `address`.
    #[inline(always)]
    pub fn finds_a_listener(self, address: &lb_common::Address) -> bool {
        super::listener::exists(self.0.cast(), address)
    }

    #[inline(always)]
    pub fn new(context: &TcContext) -> Self {
        Self(context.skb.skb)
    }

    /// Borrows a header from the packet's linear part, without a helper call. `T` must consist of
    /// plain integers.
    #[inline(always)]
    pub fn peek<T>(&self, offset: usize) -> Option<&T> {
        let context = TcContext::new(self.0);
        let start = context.data() + offset;
        // SAFETY: the header lies within the packet, and callers read it before any helper changes
        // the packet.
        (start + size_of::<T>() <= context.data_end()).then(|| unsafe { &*(start as *const T) })
    }

    /// Copies a header out of the packet, and calls a helper only if the header is not in the
    /// linear part. `T` must consist of plain integers.
    #[inline(always)]
    pub fn load<T: Copy>(self, offset: u32, into: &mut T) -> bool {
        if let Ok(offset) = u8::try_from(offset)
            && let Some(value) = self.peek(bounded(offset))
        {
            volatile::copy_by_words(value, keep_on_stack(into));
            return true;
        }
        let into = core::ptr::from_mut(into).cast();
        // SAFETY: the helper writes exactly one `T`.
        unsafe { bpf_skb_load_bytes(self.0.cast(), offset, into, size_of::<T>() as u32) == 0 }
    }

    #[inline(always)]
    pub fn store<T>(self, offset: u32, value: &T, flags: u32) -> bool {
        self.store_from::<0, T>(offset, value, flags)
    }

    /// Writes the value into the packet, except for its first `SKIPPED` bytes.
    #[inline(always)]
    pub fn store_from<const SKIPPED: usize, T>(self, offset: u32, value: &T, flags: u32) -> bool {
        let rest = core::ptr::from_ref(value).wrapping_byte_add(SKIPPED).cast();
        let size = const { size_of::<T>() - SKIPPED } as u32;
        // SAFETY: the helper reads up to the end of one `T`.
        unsafe { bpf_skb_store_bytes(self.0, offset, rest, size, flags.into()) == 0 }
    }

    #[inline(always)]
    pub fn update_transport_checksum(self, offset: u32, from: u32, to: u32, flags: u32) -> bool {
        // SAFETY: the helper takes this context and plain integers.
        unsafe { bpf_l4_csum_replace(self.0, offset, from.into(), to.into(), flags.into()) == 0 }
    }

    #[inline(always)]
    pub fn push_header(self, size: u32) -> bool {
        // SAFETY: the helper takes this context and plain integers.
        unsafe { bpf_skb_change_head(self.0, size, 0) == 0 }
    }

    #[inline(always)]
    pub fn set_length(self, length: u32) -> bool {
        // SAFETY: the helper takes this context and plain integers.
        unsafe { bpf_skb_change_tail(self.0, length, 0) == 0 }
    }

    /// Sets the device by which the packet leaves. It takes effect only if the program then returns
    /// `TC_ACT_REDIRECT`.
    #[inline(always)]
    pub fn redirect(device: u32) {
        // SAFETY: the helper takes plain integers.
        unsafe { bpf_redirect(device, 0) };
    }
}
