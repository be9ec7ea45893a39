//! Whether this host's own KVM can boot Linux, and whether it is the emulated host.

use std::fs::{self, File};
use std::io;

use jumpjack_error::{Error, ErrorKind, Result};

/// Fails with the reason why it cannot.
pub fn check() -> Result<()> {
    check_processor()?;
    check_device()
}

/// A /dev/kvm without the processor's help is a software back end, on which Linux does not boot.
pub fn check_processor() -> Result<()> {
    if has_virtualization(&fs::read_to_string("/proc/cpuinfo").unwrap_or_default()) {
        return Ok(());
    }
    Err(Error::new("the processor offers neither VT-x nor AMD-V").with_kind(ErrorKind::Unsupported).help(
        "turn virtualization on in the firmware or, in a virtual machine, nested virtualization",
    ))
}

fn has_virtualization(cpuinfo: &str) -> bool {
    let flags = cpuinfo.lines().find(|line| line.starts_with("flags"));
    flags.is_some_and(|line| {
        line.split_whitespace()
            .any(|flag| matches!(flag, "vmx" | "svm"))
    })
}

/// Whether this user may open `/dev/kvm`.
pub fn check_device() -> Result<()> {
    let Err(error) = File::options().read(true).write(true).open("/dev/kvm") else {
        return Ok(());
    };
    let help = match error.kind() {
        io::ErrorKind::PermissionDenied => {
            "join its group with `sudo usermod -aG kvm $USER`, and log in again"
        }
        _ => "load the kvm_intel or kvm_amd module; give a container --device /dev/kvm",
    };
    Err(Error::from(error)
        .context("cannot open /dev/kvm")
        .help(help))
}

/// Whether this program runs on QEMU's software processor.
pub fn is_emulated() -> bool {
    std::arch::x86_64::__cpuid(0x4000_0000).ebx.to_le_bytes() == *b"TCGT"
}

/// The kernel parameter that a guest needs on this host, if any.
///
/// An old QEMU, which shows by its lack of XSAVE, can corrupt the flags after `cmpxchg16b`, and an
/// interrupt just then crashes the guest. Bit 141 is that instruction. Programs can still use it.
pub(crate) fn workaround() -> Option<&'static str> {
    (is_emulated() && !std::is_x86_feature_detected!("xsave")).then_some("clearcpuid=141")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_whole_flag_counts() {
        assert!(has_virtualization(
            "processor\t: 0\nflags\t\t: fpu vmx sse\n"
        ));
        assert!(has_virtualization("flags\t\t: fpu svm\n"));
        assert!(!has_virtualization(
            "model name\t: svm\nflags\t\t: fpu svm_lock\n"
        ));
    }
}
