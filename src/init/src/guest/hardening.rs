//! Keeping privileges and the kernel's layout from untrusted code, whichever way the kernel was configured.

use std::fs;
use std::io::ErrorKind;

use jumpjack_error::{Context, Result};
use rustix::thread::{UnshareFlags, unshare_unsafe};

/// A kernel that lacks one of these also lacks what it guards.
const SETTINGS: [(&str, &str); 8] = [
    ("kernel/modules_disabled", "1"),
    ("kernel/kptr_restrict", "2"),
    ("kernel/dmesg_restrict", "1"),
    ("kernel/perf_event_paranoid", "3"),
    ("kernel/unprivileged_bpf_disabled", "1"),
    ("kernel/io_uring_disabled", "2"),
    // In a namespace of its own, a user reaches much that is meant for root.
    ("user/max_user_namespaces", "0"),
    // A wrong guess at an address ends the guest.
    ("kernel/panic_on_oops", "1"),
];

/// Call it while init has one thread, and before the image is mounted.
pub fn apply() -> Result<()> {
    // The kernel runs helpers such as /sbin/modprobe as root. This way it looks for them in the
    // initramfs, and never in the image.
    // SAFETY: only unsharing the table of descriptors is unsafe.
    (unsafe { unshare_unsafe(UnshareFlags::NEWNS) }.map_err(std::io::Error::from))
        .context(|| "cannot make a mount namespace")?;
    // Every process that this thread starts inherits it.
    rustix::thread::set_no_new_privs(true).map_err(std::io::Error::from)?;
    restrict_kernel()
}

/// The part that leaves set-user-ID programs working.
pub fn restrict_kernel() -> Result<()> {
    SETTINGS.iter().try_for_each(|(name, value)| {
        match fs::write(format!("/proc/sys/{name}"), value) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            result => result.context(|| format!("cannot set {name} to {value}")),
        }
    })
}
