//! nearside's kernel programs. They need Linux 5.10 and no kernel BTF.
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
    // The verifier rejects any program that can get here.
    loop {}
}
