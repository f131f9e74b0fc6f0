//! Makes host name lookups safe in a statically linked agent.

/// Restricts name lookups to `/etc/hosts` and DNS, which glibc has built in. For any other source
/// in `nsswitch.conf`, glibc would load an NSS library from the machine, and that library was built
/// for a different glibc.
#[cfg(all(target_env = "gnu", target_feature = "crt-static"))]
#[expect(unsafe_code, reason = "a call into the C library")]
pub fn use_built_in_sources() {
    use std::ffi::{c_char, c_int};
    unsafe extern "C" {
        fn __nss_configure_lookup(database: *const c_char, sources: *const c_char) -> c_int;
    }
    // SAFETY: Both strings end in NUL and are never freed, and no lookup has started yet.
    unsafe { __nss_configure_lookup(c"hosts".as_ptr(), c"files dns".as_ptr()) };
}

#[cfg(not(all(target_env = "gnu", target_feature = "crt-static")))]
pub fn use_built_in_sources() {}
