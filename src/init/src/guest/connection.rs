//! Opens the byte stream to the launcher.

use std::fs::{self, File};
use std::io;
use std::path::Path;

use jumpjack_init::job::Machine;
use jumpjack_init::vsock;

use crate::system::await_device;

pub fn open(machine: Machine) -> io::Result<File> {
    match machine {
        Machine::MicroVm => await_device(vsock::connect),
        Machine::EmulatedHost => await_device(open_serial_port),
    }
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
