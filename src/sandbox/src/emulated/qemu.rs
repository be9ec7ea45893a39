//! QEMU's command line for the emulated host.

use std::ffi::OsString;
use std::fs::File;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use jumpjack_init::protocol::{ROOT_SHARE, WRITABLE_SHARE};
use rustix::io::{FdFlags, fcntl_setfd};

use super::emulator::{Emulator, needs_idle_cpu};
use super::host_kernel::HostKernel;
use super::{Disk, EmulatedHost};
use crate::initramfs;

/// Our socket, in QEMU's folder.
pub const SOCKET: &str = "link";

pub fn command(
    emulator: &Emulator,
    host: &EmulatedHost,
    kernel: &HostKernel,
    folder: &Path,
) -> Command {
    let mut command = emulator.command(host.cpus);
    let mut boot_args = kernel.command_line.as_str().to_owned();
    if needs_idle_cpu(host.cpus) {
        boot_args.insert_str(0, "isolcpus=0 ");
    }
    command
        .current_dir(folder)
        // Without the defaults there is no network card either.
        .args(["-nodefaults", "-no-user-config", "-no-reboot"])
        .args(["-display", "none", "-serial", "stdio"])
        .args(["-machine", "q35,sata=off,smbus=off", "-accel", "tcg"])
        .args(["-m", &format!("{}M", host.memory_mib)])
        .arg("-kernel")
        .arg(&kernel.image)
        .args(["-initrd", initramfs::FILE, "-append", &boot_args])
        .args(["-chardev", &format!("socket,id=link,path={SOCKET}")])
        .args(["-device", "virtio-serial-pci,max_ports=2"])
        .args(["-device", "virtserialport,chardev=link"])
        .arg("-virtfs")
        .arg(share(ROOT_SHARE, Path::new("/"), "on"));
    if let Some(folder) = &host.writable_folder {
        command
            .arg("-virtfs")
            .arg(share(WRITABLE_SHARE, folder, "off"));
    }
    if host.counts_instructions {
        // Idle time stays real. If it were skipped, waiting for the real host would run out timeouts.
        command.args(["-icount", "shift=0,sleep=on"]);
    }
    for (index, disk) in host.disks.iter().enumerate() {
        add_disk(&mut command, index, disk);
    }
    if let Some(tap) = &host.tap {
        add_network_card(&mut command, &tap.file);
    }
    command
}

fn add_disk(command: &mut Command, index: usize, disk: &Disk) {
    let read_only = if disk.is_read_only { "on" } else { "off" };
    // By default, a full file system would stop the machine for good.
    let options = format!("if=none,id=disk{index},format=raw,werror=report,readonly={read_only}");
    // We hold the image's lock, and QEMU's own would collide with it.
    let options = options + ",file.locking=off";
    command
        .arg("-drive")
        .arg(with_path(format!("{options},file="), &disk.image))
        .args(["-device", &format!("virtio-blk-pci,drive=disk{index}")]);
}

/// `tap` must stay open until QEMU has started.
fn add_network_card(command: &mut Command, tap: &File) {
    let descriptor = tap.as_raw_fd();
    command
        .args(["-netdev", &format!("tap,id=tap,fd={descriptor}")])
        // It needs no boot ROM, which is in another package.
        .args(["-device", "virtio-net-pci,netdev=tap,romfile="]);
    let inherit = move || {
        // SAFETY: the caller keeps it open.
        let tap = unsafe { BorrowedFd::borrow_raw(descriptor) };
        Ok(fcntl_setfd(tap, FdFlags::empty())?)
    };
    // SAFETY: the closure only makes a system call, which is allowed between fork and exec.
    unsafe { command.pre_exec(inherit) };
}

fn share(tag: &str, folder: &Path, read_only: &str) -> OsString {
    let options = "local,security_model=none,multidevs=remap";
    with_path(
        format!("{options},mount_tag={tag},readonly={read_only},path="),
        folder,
    )
}

fn with_path(options: String, path: &Path) -> OsString {
    let mut text = options.into_bytes();
    for &byte in path.as_os_str().as_bytes() {
        // A single comma would start another option.
        if byte == b',' {
            text.push(b',');
        }
        text.push(byte);
    }
    OsString::from_vec(text)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_folder_name_cannot_add_an_option() {
        let option = share("tag", Path::new("/a,readonly=off"), "on");
        assert!(
            option
                .as_bytes()
                .ends_with(b",readonly=on,path=/a,,readonly=off")
        );
    }
}
