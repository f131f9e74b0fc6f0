use aya_ebpf::{
    bindings::{__sk_buff, BPF_F_INGRESS},
    helpers::generated::{
        bpf_fib_lookup, bpf_l3_csum_replace, bpf_l4_csum_replace, bpf_redirect, bpf_redirect_neigh,
        bpf_skb_change_head, bpf_skb_load_bytes, bpf_skb_store_bytes,
    },
    programs::TcContext,
};

/// A packet at a TC hook. Methods that can fail return whether they worked.
#[derive(Clone, Copy)]
pub struct Skb(*mut __sk_buff);

/// `bpf_fib_lookup`, without its unions.
#[repr(C)]
pub struct Route {
    pub family: u8,
    pub protocol: u8,
    pub ports: [u16; 2],
    pub length: u16,
    pub device: u32,
    pub tos: u32,
    pub source: [u32; 4],
    /// The next hop, after a lookup.
    pub destination: [u32; 4],
    pub link_layer: [u32; 4],
}

macro_rules! fields {
    ($($name:ident),+) => {$(
        #[inline(always)]
        pub fn $name(self) -> u32 {
            // SAFETY: the kernel passes a valid context, and the verifier checks each access.
            unsafe { (&raw const (*self.0).$name).read_volatile() }
        }
    )+};
}

impl Skb {
    fields!(priority);
    fields!(len, protocol, vlan_present, ifindex, ingress_ifindex, pkt_type, gso_size, tc_index);

    /// Leaves a note in `tc_index` for the next hook. False on kernels without that field.
    #[inline(always)]
    pub fn set_tag(self, tag: u32) -> bool {
        // SAFETY: as for reading a field.
        unsafe { (&raw mut (*self.0).tc_index).write_volatile(tag) };
        self.tc_index() == tag
    }

    /// The verdict that makes a packet that is leaving come in by the same device.
    #[inline(always)]
    pub fn redirect_to_ingress(self) -> i32 {
        // SAFETY: the helper takes plain integers.
        unsafe { bpf_redirect(self.ifindex(), BPF_F_INGRESS.into()) as i32 }
    }

    #[inline(always)]
    pub fn new(context: &TcContext) -> Self {
        Self(context.skb.skb)
    }

    /// A header in the packet's linear part, without a helper call. `T` must be plain integers.
    #[inline(always)]
    pub fn peek<T>(&self, offset: usize) -> Option<&T> {
        let context = TcContext::new(self.0);
        let start = context.data() + offset;
        // SAFETY: it lies within the packet, and is only read before any helper changes that.
        (start + size_of::<T>() <= context.data_end()).then(|| unsafe { &*(start as *const T) })
    }

    /// `T` must be plain integers.
    #[inline(always)]
    pub fn load<T>(self, offset: u32, into: &mut T) -> bool {
        let into = core::ptr::from_mut(into).cast();
        // SAFETY: the helper writes exactly one `T`.
        unsafe { bpf_skb_load_bytes(self.0.cast(), offset, into, size_of::<T>() as u32) == 0 }
    }

    #[inline(always)]
    pub fn store<T>(self, offset: u32, value: &T, flags: u32) -> bool {
        let (value, size) = (core::ptr::from_ref(value).cast(), size_of::<T>() as u32);
        // SAFETY: the helper reads exactly one `T`.
        unsafe { bpf_skb_store_bytes(self.0, offset, value, size, flags.into()) == 0 }
    }

    #[inline(always)]
    pub fn mend_ip_checksum(self, offset: u32, from: u32, to: u32, size: u32) -> bool {
        // SAFETY: the helper takes this context and plain integers.
        unsafe { bpf_l3_csum_replace(self.0, offset, from.into(), to.into(), size.into()) == 0 }
    }

    #[inline(always)]
    pub fn mend_transport_checksum(self, offset: u32, from: u32, to: u32, flags: u32) -> bool {
        // SAFETY: the helper takes this context and plain integers.
        unsafe { bpf_l4_csum_replace(self.0, offset, from.into(), to.into(), flags.into()) == 0 }
    }

    #[inline(always)]
    pub fn push_header(self, size: u32) -> bool {
        // SAFETY: the helper takes this context and plain integers.
        unsafe { bpf_skb_change_head(self.0, size, 0) == 0 }
    }

    /// Returns a `BPF_FIB_LKUP_RET_*` value, or a negative error.
    #[inline(always)]
    pub fn look_up(self, route: &mut Route) -> i32 {
        let route = core::ptr::from_mut(route).cast();
        // SAFETY: `Route` has the layout and size that the helper expects.
        unsafe { bpf_fib_lookup(self.0.cast(), route, size_of::<Route>() as i32, 0) as i32 }
    }

    /// The verdict that sends the packet along a route that was looked up.
    #[inline(always)]
    pub fn redirect(route: &Route) -> i32 {
        let [a, b, c, d] = route.destination;
        let mut next_hop = [route.family.into(), a, b, c, d];
        let size = size_of_val(&next_hop) as i32;
        // SAFETY: the array has the layout of `bpf_redir_neigh`.
        unsafe { bpf_redirect_neigh(route.device, next_hop.as_mut_ptr().cast(), size, 0) as i32 }
    }
}
