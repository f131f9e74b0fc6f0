//! nearside's kernel programs. They need Linux 5.10 and no kernel BTF.
#![no_std]
#![no_main]
#![feature(asm_experimental_arch)]

mod datagrams;
mod kernel;
mod maps;
mod pick;
mod socket;
mod streams;

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    // The verifier rejects any program that can get here.
    loop {}
}
