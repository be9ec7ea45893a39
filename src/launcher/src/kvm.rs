//! Whether this host's own KVM can boot Linux.

use std::fs::{self, File};
use std::io::ErrorKind;

use jumpjack_error::{Error, Result};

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
    Err(Error::new("the processor offers neither VT-x nor AMD-V").help(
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

pub fn check_device() -> Result<()> {
    let Err(error) = File::options().read(true).write(true).open("/dev/kvm") else {
        return Ok(());
    };
    let help = match error.kind() {
        ErrorKind::PermissionDenied => {
            "join its group with `sudo usermod -aG kvm $USER`, and log in again"
        }
        _ => "load the kvm_intel or kvm_amd module; give a container --device /dev/kvm",
    };
    Err(Error::new(error).context("cannot open /dev/kvm").help(help))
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
