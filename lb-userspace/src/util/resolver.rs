//! Host names in a statically linked agent.

/// Keeps name lookups to `/etc/hosts` and DNS, which glibc has built in. For any other source in
/// `nsswitch.conf` it would load the machine's library, which is made for another glibc.
#[cfg(all(target_env = "gnu", target_feature = "crt-static"))]
#[expect(unsafe_code, reason = "a call into the C library")]
pub fn use_built_in_sources() {
    use std::ffi::{c_char, c_int};
    unsafe extern "C" {
        fn __nss_configure_lookup(database: *const c_char, sources: *const c_char) -> c_int;
    }
    // SAFETY: both strings end in NUL and are never freed, and no lookup has begun.
    unsafe { __nss_configure_lookup(c"hosts".as_ptr(), c"files dns".as_ptr()) };
}

#[cfg(not(all(target_env = "gnu", target_feature = "crt-static")))]
pub fn use_built_in_sources() {}
