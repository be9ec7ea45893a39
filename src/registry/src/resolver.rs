//! Looking up host names in a statically linked program.

use std::ffi::{c_char, c_int};
use std::sync::Once;

unsafe extern "C" {
    fn __nss_configure_lookup(database: *const c_char, services: *const c_char) -> c_int;
}

/// Keeps glibc to `/etc/hosts` and DNS, which it has built in. Any other service in `nsswitch.conf` is a
/// shared library for the host's own glibc, and loading it can crash a static program.
pub fn use_built_in_services() {
    static ONCE: Once = Once::new();
    ONCE.call_once(|| {
        // SAFETY: both strings end in a NUL and are never freed. Only HTTP clients look up host names,
        // and they are made after this call.
        let status = unsafe { __nss_configure_lookup(c"hosts".as_ptr(), c"files dns".as_ptr()) };
        assert_eq!(status, 0, "glibc knows the database and both services");
    });
}
