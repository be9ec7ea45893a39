//! What KVM is asked for on every architecture: a VM, its memory slots and its ioeventfds.

use std::io;

use jumpjack_base::PhysAddr;
use jumpjack_error::{Context, Error, Result};
use kvm_bindings::kvm_userspace_memory_region;
use kvm_ioctls::{IoEventAddress, Kvm, NoDatamatch, VmFd};

use crate::Wakeup;

const ASK_THE_DOCTOR: &str = "`jumpjack doctor` says what this host lacks";

/// Describes a failed KVM call, as `cannot ...`.
pub(crate) fn failed(doing: &str) -> impl FnOnce(kvm_ioctls::Error) -> Error {
    move |errno| {
        Error::from(io::Error::from(errno))
            .context(format!("KVM cannot {doing}"))
            .help(ASK_THE_DOCTOR)
    }
}

/// An ioeventfd: a register whose writes KVM turns into a wake-up, with no exit to the monitor.
pub(crate) struct IoEvent<'a> {
    pub address: PhysAddr,
    /// If there is one, a write of any other value does exit.
    pub value: Option<u32>,
    pub wakeup: &'a Wakeup,
}

pub(crate) fn create_vm(kvm: &Kvm, slots: &[kvm_userspace_memory_region]) -> Result<VmFd> {
    let vm = until_uninterrupted(|| kvm.create_vm()).map_err(failed("create a VM"))?;
    for &slot in slots {
        // SAFETY: the slots describe the guest's own mappings. KVM touches them only while a vCPU
        // runs, and each vCPU's thread keeps them alive.
        unsafe { set_slot(&vm, slot) }?;
    }
    Ok(vm)
}

/// Gives the guest a slot, or takes it away if it has no size.
///
/// # Safety
/// Its bytes must stay mapped, and hold nothing of the monitor's, for as long as a vCPU can reach them.
pub(crate) unsafe fn set_slot(vm: &VmFd, slot: kvm_userspace_memory_region) -> Result<()> {
    // SAFETY: the caller promises it.
    unsafe { vm.set_user_memory_region(slot) }.map_err(failed("take the guest's memory"))
}

pub(crate) fn add_io_events<'a>(
    vm: &VmFd,
    io_events: impl Iterator<Item = IoEvent<'a>>,
) -> Result<()> {
    for io_event in io_events {
        let address = IoEventAddress::Mmio(io_event.address.0);
        let event = io_event.wakeup.event();
        match io_event.value {
            Some(value) => vm.register_ioevent(event, &address, value),
            None => vm.register_ioevent(event, &address, NoDatamatch),
        }
        .map_err(failed("connect a device"))?;
    }
    Ok(())
}

/// Making a VM locks every mapping of the process. That gives up whenever the thread has work
/// pending, as on a busy host, even if no signal comes.
fn until_uninterrupted<T>(
    mut call: impl FnMut() -> std::result::Result<T, kvm_ioctls::Error>,
) -> std::result::Result<T, kvm_ioctls::Error> {
    loop {
        match call() {
            Err(errno) if errno.errno() == libc::EINTR => {}
            result => return result,
        }
    }
}

pub(crate) fn open() -> Result<Kvm> {
    Kvm::new().map_err(io::Error::from).or_else(|error| {
        let help = match error.kind() {
            io::ErrorKind::PermissionDenied => "join the group that owns /dev/kvm (usually kvm) and log in again, or use `jumpjack emulate`",
            _ => "turn on virtualization and load the kvm module, or use `jumpjack emulate`; `jumpjack doctor` says more",
        };
        Err(error).context(|| "cannot open /dev/kvm").help(help)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_interrupted_call_is_made_again() {
        let mut errors = [libc::EINTR, libc::EINTR, libc::ENOMEM, libc::EINTR].into_iter();
        let call = || Err::<(), _>(kvm_ioctls::Error::new(errors.next().unwrap()));
        assert_eq!(until_uninterrupted(call).unwrap_err().errno(), libc::ENOMEM);
    }
}
