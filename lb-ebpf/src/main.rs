//! nearside's kernel programs. They need Linux 5.10, and do not need the kernel's own BTF.
//!
//! `socket` has the cgroup hooks, which translate addresses in system calls. `tc` has the programs
//! for packets that passed no hook. Both use the backend picker and the maps in `shared`, and reach
//! the kernel only through the safe wrappers in `kernel`.
//!
//! The `inline` attributes are deliberate. They decide how much stack a program needs, which the
//! agent's build script checks, and how many paths the verifier has to walk.
#![no_std]
#![no_main]
#![feature(asm_experimental_arch)]
#![expect(
    clippy::needless_borrows_for_generic_args,
    reason = "a key by value is copied to the stack"
)]

mod kernel;
mod shared;
mod socket;
mod tc;

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    // The verifier rejects any program that can reach this loop, so no loaded program can panic.
    loop {}
}
