//! Safe wrappers around the kernel's helpers and contexts. All of this crate's `unsafe` is here.
#![expect(unsafe_code, reason = "helpers and contexts are raw pointers")]

mod skb;
mod sock_addr;
mod sock_ops;

use core::mem::MaybeUninit;

use aya_ebpf::{
    EbpfContext, Global,
    btf_maps::{Array, HashMap, LruHashMap, PerCpuArray},
    helpers::generated::{
        bpf_get_prandom_u32, bpf_get_socket_cookie, bpf_jiffies64, bpf_ktime_get_boot_ns,
    },
    maps::RingBuf,
    programs::SockContext,
};
pub use skb::{Route, Skb};
pub use sock_addr::{Family, Socket};
pub use sock_ops::TcpEvent;

#[unsafe(link_section = "license")]
#[unsafe(no_mangle)]
static LICENSE: [u8; 13] = *b"Dual MIT/GPL\0";

/// Set by the agent as it loads the programs. The verifier skips the code that this rules out.
#[unsafe(no_mangle)]
static HAS_SET_RETVAL: Global<u8> = Global::new(0);

#[unsafe(no_mangle)]
static HOOKS_HOST_ONLY: Global<u8> = Global::new(0);

#[unsafe(no_mangle)]
static MAX_FLOWS: Global<u32> = Global::new(1);

/// In 1,024ths of a millisecond.
#[unsafe(no_mangle)]
static TICK_LENGTH: Global<u32> = Global::new(0);

#[unsafe(no_mangle)]
static WATCHES_BACKENDS: Global<u8> = Global::new(0);

#[inline(always)]
pub fn watches_backends() -> bool {
    WATCHES_BACKENDS.load() != 0
}

#[inline(always)]
pub fn hooks_host_only() -> bool {
    HOOKS_HOST_ONLY.load() != 0
}

#[inline(always)]
pub fn max_flows() -> u32 {
    MAX_FLOWS.load().max(1)
}

#[inline(always)]
pub fn random() -> u32 {
    // SAFETY: the helper takes no arguments.
    unsafe { bpf_get_prandom_u32() }
}

#[inline(always)]
pub fn seconds_since_boot() -> u32 {
    // SAFETY: the helper takes no arguments.
    (unsafe { bpf_ktime_get_boot_ns() } / 1_000_000_000) as u32
}

/// By the kernel's tick, which the verifier makes one load of. It wraps, and starts anywhere.
#[inline(always)]
pub fn milliseconds() -> u32 {
    // SAFETY: the helper takes no arguments.
    (unsafe { bpf_jiffies64() }.wrapping_mul(TICK_LENGTH.load().into()) >> 10) as u32
}

#[inline(always)]
pub fn socket_cookie(context: &impl EbpfContext) -> u64 {
    // SAFETY: the verifier checks that the helper takes this kind of context.
    unsafe { bpf_get_socket_cookie(context.as_ptr()) }
}

#[inline(always)]
pub fn tcp_state(context: &SockContext) -> u32 {
    // SAFETY: the kernel passes a valid context.
    unsafe { (*context.sock).state }
}

/// Adds atomically, and then reads in a second step.
#[inline(always)]
pub fn add_then_read(counter: &mut u32, amount: i64) -> u32 {
    let counter = core::ptr::from_mut(counter);
    // SAFETY: the pointer comes from a reference.
    unsafe {
        core::arch::asm!("lock *(u32 *)({0} + 0) += {1}", in(reg) counter, in(reg) amount);
        counter.read_volatile()
    }
}

#[inline(always)]
pub fn increment(counter: &mut u64) {
    let counter = core::ptr::from_mut(counter);
    // SAFETY: the pointer comes from a reference.
    unsafe { core::arch::asm!("lock *(u64 *)({0} + 0) += {1}", in(reg) counter, in(reg) 1_u64) };
}

/// Lets `fill` write a record of zeroes in place, which spares the stack. False if the ring is full.
#[inline(always)]
pub fn send_record<T: Default + 'static>(ring: &RingBuf, fill: impl FnOnce(&mut T)) -> bool {
    let Some(mut record) = ring.reserve::<T>(0) else { return false };
    fill(MaybeUninit::write(&mut record, T::default()));
    record.submit(0);
    true
}

/// Linux 5.10 has no compare-and-swap. Of two that add at once, at most one reads 1.
#[inline(always)]
pub fn try_claim(claims: &mut u32) -> bool {
    *claims == 0 && {
        let is_ours = add_then_read(claims, 1) == 1;
        if !is_ours {
            add_then_read(claims, -1);
        }
        is_ours
    }
}

/// The kernel reuses a replaced entry's memory at once, so take what you need right after a lookup.
pub trait Entries<K, V> {
    #[expect(clippy::mut_from_ref, reason = "entries are the kernel's, shared between CPUs")]
    fn lookup_mut(&self, key: &K) -> Option<&mut V>;

    #[inline(always)]
    fn lookup(&self, key: &K) -> Option<&V> {
        self.lookup_mut(key).map(|value| &*value)
    }
}

macro_rules! impl_entries {
    ($($map:ident),+) => {$(
        impl<K, V, const N: usize, const F: usize> Entries<K, V> for $map<K, V, N, F> {
            #[inline(always)]
            fn lookup_mut(&self, key: &K) -> Option<&mut V> {
                // SAFETY: the entry stays mapped while the program runs, and whatever another CPU
                // writes to it, any bytes are a valid `V`.
                self.get_ptr_mut(key).map(|value| unsafe { &mut *value })
            }
        }
    )+};
}
impl_entries!(HashMap, LruHashMap);

macro_rules! impl_array_entries {
    ($($map:ident),+) => {$(
        impl<V, const N: usize, const F: usize> Entries<u32, V> for $map<V, N, F> {
            #[inline(always)]
            fn lookup_mut(&self, index: &u32) -> Option<&mut V> {
                // SAFETY: as for the hash maps.
                self.get_ptr_mut(*index).map(|value| unsafe { &mut *value })
            }
        }
    )+};
}
impl_array_entries!(Array, PerCpuArray);
