//! Keeps the agent's resident size near what it really holds.

/// Returns freed memory to the kernel. glibc keeps it otherwise, and start-up frees a rendezvous_hash.
#[cfg_attr(target_env = "gnu", expect(unsafe_code, reason = "a call into the C library"))]
pub fn release_unused() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it takes the allocator's own locks and touches only free memory.
    unsafe {
        libc::malloc_trim(0);
    }
}
