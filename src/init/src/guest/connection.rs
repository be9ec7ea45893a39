//! Opens the byte stream to the launcher.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::path::Path;

use jumpjack_init::job::{Machine, VSOCK_PORT};
use rustix::net::{AddressFamily, SocketFlags, SocketType, socket_with};

use crate::system::await_device;

pub fn open(machine: Machine) -> io::Result<File> {
    match machine {
        Machine::MicroVm => await_device(connect_vsock),
        Machine::EmulatedHost => await_device(open_serial_port),
    }
}

#[expect(clippy::cast_possible_truncation, reason = "both constants are small")]
fn connect_vsock() -> io::Result<File> {
    let socket = socket_with(
        AddressFamily::VSOCK,
        SocketType::STREAM,
        SocketFlags::CLOEXEC,
        None,
    )?;
    let address = libc::sockaddr_vm {
        svm_family: libc::AF_VSOCK as libc::sa_family_t,
        svm_reserved1: 0,
        svm_port: VSOCK_PORT,
        svm_cid: libc::VMADDR_CID_HOST,
        svm_zero: [0; 4],
    };
    let length = size_of_val(&address) as libc::socklen_t;
    // SAFETY: the address outlives the call, and `length` is its size.
    if unsafe { libc::connect(socket.as_raw_fd(), (&raw const address).cast(), length) } != 0 {
        return Err(io::Error::last_os_error());
    }
    Ok(socket.into())
}

/// There is one port, but its name depends on the order in which the devices were found.
fn open_serial_port() -> io::Result<File> {
    let mut ports = fs::read_dir("/sys/class/virtio-ports")?;
    let port = ports.next().ok_or(io::ErrorKind::NotFound)??;
    File::options()
        .read(true)
        .write(true)
        .open(Path::new("/dev").join(port.file_name()))
}
