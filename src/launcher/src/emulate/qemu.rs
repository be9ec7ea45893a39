//! QEMU's command line for the emulated host.

use std::ffi::OsString;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::Path;
use std::process::Command;

use jumpjack_init::job::{ROOT_SHARE, WRITABLE_SHARE};

use super::Emulation;
use crate::initramfs;

/// The launcher's socket, in the scratch folder.
pub const SOCKET: &str = "link";

/// `no_timer_check`: that check measures time, and on a busy host fails for no fault of the timer.
const BOOT_ARGS: &str = "console=ttyS0 quiet panic=-1 no_timer_check";

pub fn command(qemu: &Path, emulation: &Emulation, kernel: &Path, scratch: &Path) -> Command {
    let mut command = Command::new(qemu);
    command
        .current_dir(scratch)
        // Without the defaults there is no network card either.
        .args([
            "-nodefaults",
            "-no-user-config",
            "-no-reboot",
            "-display",
            "none",
        ])
        .args(["-machine", "q35,sata=off,smbus=off", "-accel", "tcg"])
        // The software processor offers AMD-V with nested paging, whatever the real one is.
        // `check=off` drops the list of features that it lacks.
        .args(["-cpu", "EPYC,+svm,+npt,check=off"])
        .args(["-smp", &emulation.cpus.to_string()])
        .args(["-m", &format!("{}M", emulation.memory.mib)])
        .arg("-kernel")
        .arg(kernel)
        .args([
            "-initrd",
            initramfs::FILE,
            "-append",
            BOOT_ARGS,
            "-serial",
            "stdio",
        ])
        .args(["-chardev", &format!("socket,id=link,path={SOCKET}")])
        .args(["-device", "virtio-serial-pci,max_ports=2"])
        .args(["-device", "virtserialport,chardev=link"])
        .arg("-virtfs")
        .arg(share(ROOT_SHARE, Path::new("/"), "on"));
    if let Some(folder) = &emulation.writable_folder {
        command
            .arg("-virtfs")
            .arg(share(WRITABLE_SHARE, folder, "off"));
    }
    command
}

fn share(tag: &str, folder: &Path, read_only: &str) -> OsString {
    let options = "local,security_model=none,multidevs=remap";
    let mut text = format!("{options},mount_tag={tag},readonly={read_only},path=").into_bytes();
    for &byte in folder.as_os_str().as_bytes() {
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
