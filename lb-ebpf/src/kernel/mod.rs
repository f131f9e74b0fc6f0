//! Safe wrappers around the kernel's helpers and contexts. All of this crate's `unsafe` code is
//! here.
//!
//! `sock_addr`, `sock_ops` and `skb` each wrap one kind of program context, and `volatile` guards
//! access to the map values that CPUs share. This file has the settings that the agent fills in,
//! the clocks, and ways to steer the compiler and the verifier.
#![expect(unsafe_code, reason = "helpers and contexts are raw pointers")]

mod listener;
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

/// The agent sets this global and those below as it loads the programs. They are read-only from
/// then on, so the verifier skips any code that they rule out.
#[unsafe(no_mangle)]
static HAS_SET_RETVAL: Global<u8> = Global::new(0);

#[unsafe(no_mangle)]
static HOOKS_HOST_ONLY: Global<u8> = Global::new(0);

#[unsafe(no_mangle)]
static HAS_IPSEC: Global<u8> = Global::new(0);

#[unsafe(no_mangle)]
static CACHES_FLOWS: Global<u8> = Global::new(0);

/// The seed of the flow hash is random, so that a client cannot select its backend by choosing its
/// port.
#[unsafe(no_mangle)]
static SEED: Global<u32> = Global::new(0);

/// The length of a kernel tick, in units of 1/1024 ms.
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

/// Reads the kernel's tick counter, which the verifier turns into a single load.
#[inline(always)]
fn jiffies() -> u64 {
    // SAFETY: the helper takes no arguments.
    unsafe { bpf_jiffies64() }
}

/// Returns a number that goes up by one every 1 to 10 ms, and wraps.
#[inline(always)]
pub fn ticks() -> u32 {
    jiffies() as u32
}

/// Returns a coarse time. The value wraps and has no fixed start, so only differences mean
/// anything.
#[inline(always)]
pub fn milliseconds() -> u32 {
    (jiffies().wrapping_mul(TICK_LENGTH.load().into()) >> 10) as u32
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

/// Keeps the compiler from moving loads across this point. Otherwise it would do all loads first,
/// and a BPF program has too few registers to hold the values and too little stack to spill them
/// to.
#[inline(always)]
pub fn compiler_barrier() {
    // SAFETY: the block contains no instruction.
    unsafe { core::arch::asm!("") };
}

/// Forces a value to stay in one piece on the stack. Otherwise the compiler would split it into its
/// fields, and spill each into an 8-byte slot of its own.
#[inline(always)]
pub fn keep_on_stack<T>(value: &mut T) -> &mut T {
    // SAFETY: the instruction moves a register to itself. An empty block would share its offset in
    // the line information with the next instruction, and the kernel rejects that.
    unsafe { core::arch::asm!("{0} = {0}", in(reg) core::ptr::from_mut(value)) };
    value
}

/// Returns the number unchanged, but makes the verifier forget what it knows of it.
///
/// The verifier walks the rest of a program once for each set of values that it has seen, and keeps
/// about 12 KiB for each step of that. So a flag or an index that is a constant on each of several
/// paths multiplies the time and the memory that the agent's start takes.
#[inline(always)]
pub fn untracked(number: u64) -> u64 {
    xor_twice(number, jiffies())
}

/// Does the same as [`untracked`] for a value on the stack. The verifier of Linux 5.10 rejects the
/// program if the value has padding.
#[inline(always)]
pub fn untrack<T>(value: &mut T) {
    const { assert!(align_of::<T>() == size_of::<u64>()) };
    let (words, unknown) = (core::ptr::from_mut(value).cast::<u64>(), jiffies());
    for index in 0..size_of::<T>() / size_of::<u64>() {
        // SAFETY: the word is aligned and within the value, and keeps its bits.
        unsafe {
            let word = words.add(index);
            word.write_volatile(xor_twice(word.read_volatile(), unknown));
        }
    }
}

#[inline(always)]
fn xor_twice(mut number: u64, unknown: u64) -> u64 {
    // SAFETY: the instructions change only the register of `number`.
    unsafe {
        core::arch::asm!("{0} ^= {1}", "{0} ^= {1}", inout(reg) number, in(reg) unknown);
    }
    number
}

/// Reserves a zeroed record in the ring and lets `fill` write it in place, which saves stack.
/// Returns false if the ring is full.
#[inline(always)]
pub fn send_record<T: Default + 'static>(ring: &RingBuf, fill: impl FnOnce(&mut T)) -> bool {
    let Some(mut record) = ring.reserve::<T>(0) else { return false };
    fill(MaybeUninit::write(&mut record, T::default()));
    record.submit(0);
    true
}

/// Changes this CPU's value of a per-CPU map. No other CPU writes that value, so it needs no
/// atomics.
#[inline(always)]
pub fn update_per_cpu<V>(map: &PerCpuArray<V, 1>, change: impl FnOnce(&mut V)) {
    if let Some(value) = map.get_ptr_mut(0) {
        // SAFETY: the value stays mapped, and the reference ends with the call.
        change(unsafe { &mut *value });
    }
}
