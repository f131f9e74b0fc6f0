//! Keeps the agent's resident memory close to what it really uses.

/// Returns freed memory to the kernel. glibc's allocator would otherwise keep it, and the agent
/// frees a lot of memory after it has started.
#[cfg_attr(target_env = "gnu", expect(unsafe_code, reason = "a call into the C library"))]
pub fn release_unused() {
    #[cfg(target_env = "gnu")]
    // SAFETY: `malloc_trim` takes the allocator's own locks and touches only free memory.
    unsafe {
        libc::malloc_trim(0);
    }
}
