//! QEMU's command line for the emulated host.

use std::ffi::OsString;
use std::os::fd::AsFd;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::Path;
use std::process::Command;

use jumpjack_init::protocol::{ROOT_SHARE, Share, WRITABLE_SHARE};

use super::emulator::{Emulator, needs_idle_cpu};
use super::host_kernel::HostKernel;
use super::{Disk, EmulatedHost, Wire};
use crate::{child, initramfs};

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
    if let Some(card) = &host.card {
        add_network_card(&mut command, &card.wire);
    }
    if !host.folders.is_empty() {
        add_folders(&mut command, &host.folders.shares(), host.memory_mib);
    }
    command
}

fn add_disk(command: &mut Command, index: usize, disk: &Disk) {
    let read_only = if disk.is_read_only { "on" } else { "off" };
    // By default, a full file system would stop the machine for good.
    let options = format!("if=none,id=disk{index},format=raw,werror=report,readonly={read_only}");
    // We hold the image's lock, and QEMU's own would collide with it.
    let options = options + ",file.locking=off" + if disk.is_kept { "" } else { ",cache=unsafe" };
    command
        .arg("-drive")
        .arg(with_path(format!("{options},file="), &disk.image))
        .args(["-device", &format!("virtio-blk-pci,drive=disk{index}")]);
}

/// `wire` must stay open until QEMU has started.
fn add_network_card(command: &mut Command, wire: &Wire) {
    let (kind, descriptor) = match wire {
        Wire::Tap(descriptor) => ("tap", descriptor),
        Wire::Socket(descriptor) => ("socket", descriptor),
    };
    let descriptor = child::inherit(command, descriptor.as_fd());
    command
        .args(["-netdev", &format!("{kind},id=wire,fd={descriptor}")])
        // It needs no boot ROM, which is in another package.
        .args(["-device", "virtio-net-pci,netdev=wire,romfile="]);
}

/// Their servers map the emulated host's memory.
fn add_folders(command: &mut Command, shares: &[Share], memory_mib: u32) {
    let memory = format!("memory-backend-memfd,id=memory,size={memory_mib}M,share=on");
    command.args(["-object", &memory, "-machine", "memory-backend=memory"]);
    for Share { tag, .. } in shares {
        command
            .args(["-chardev", &format!("socket,id={tag},path={tag}")])
            .args([
                "-device",
                &format!("vhost-user-fs-pci,chardev={tag},tag={tag},queue-size=1024"),
            ]);
    }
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
