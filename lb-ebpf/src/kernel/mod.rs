//! Safe wrappers around the kernel's helpers and contexts. All of this crate's `unsafe` is here.
#![expect(unsafe_code, reason = "helpers and contexts are raw pointers")]

mod skb;
mod sock_addr;
mod sock_ops;
mod volatile;

use core::mem::MaybeUninit;

use aya_ebpf::{
    EbpfContext, Global,
    btf_maps::PerCpuArray,
    helpers::generated::{
        bpf_get_prandom_u32, bpf_get_socket_cookie, bpf_jiffies64, bpf_ktime_get_boot_ns,
    },
    maps::RingBuf,
    programs::SockContext,
};
pub use skb::Skb;
pub use sock_addr::{Family, Socket};
pub use sock_ops::TcpEvent;
pub use volatile::{Entries, Shared};

#[unsafe(link_section = "license")]
#[unsafe(no_mangle)]
static LICENSE: [u8; 13] = *b"Dual MIT/GPL\0";

/// Set by the agent as it loads the programs. The verifier skips the code that this rules out.
#[unsafe(no_mangle)]
static HAS_SET_RETVAL: Global<u8> = Global::new(0);

#[unsafe(no_mangle)]
static HOOKS_HOST_ONLY: Global<u8> = Global::new(0);

#[unsafe(no_mangle)]
static HAS_IPSEC: Global<u8> = Global::new(0);

#[unsafe(no_mangle)]
static CACHES_FLOWS: Global<u8> = Global::new(0);

/// Random, so that a client cannot choose its backend by its port.
#[unsafe(no_mangle)]
static SEED: Global<u32> = Global::new(0);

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
pub fn caches_flows() -> bool {
    CACHES_FLOWS.load() != 0
}

#[inline(always)]
pub fn seed() -> u32 {
    SEED.load()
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

/// Keeps the compiler from moving loads across it. It would gather them all first, and a program has
/// too few registers for that and too little stack to spill them to.
#[inline(always)]
pub fn compiler_barrier() {
    // SAFETY: it is no instruction at all.
    unsafe { core::arch::asm!("") };
}

/// Keeps a value whole on the stack. The compiler would split it into numbers, and spill each into a
/// slot of 8 bytes.
#[inline(always)]
pub fn keep_on_stack<T>(value: &mut T) -> &mut T {
    // SAFETY: it changes nothing. With no instruction, its line would share another's, which the
    // kernel refuses.
    unsafe { core::arch::asm!("{0} = {0}", in(reg) core::ptr::from_mut(value)) };
    value
}

/// Lets `fill` write a record of zeroes in place, which spares the stack. False if the ring is full.
#[inline(always)]
pub fn send_record<T: Default + 'static>(ring: &RingBuf, fill: impl FnOnce(&mut T)) -> bool {
    let Some(mut record) = ring.reserve::<T>(0) else { return false };
    fill(MaybeUninit::write(&mut record, T::default()));
    record.submit(0);
    true
}

/// Changes this CPU's value, which no other CPU writes.
#[inline(always)]
pub fn update_per_cpu<V>(map: &PerCpuArray<V, 1>, change: impl FnOnce(&mut V)) {
    if let Some(value) = map.get_ptr_mut(0) {
        // SAFETY: the value stays mapped, and the reference ends with the call.
        change(unsafe { &mut *value });
    }
}
