//! Opens the byte stream to the host.

use std::fs::{self, File};
use std::io;
use std::path::Path;

use jumpjack_init::protocol::BootOptions;
use jumpjack_init::vsock;
use rustix::event::{PollFd, PollFlags, poll};

use crate::system::await_device;

pub fn open(options: BootOptions) -> io::Result<File> {
    match options.uses_serial_port {
        true => await_device(open_serial_port),
        false => await_device(vsock::connect),
    }
}

/// There is one port, but its name depends on the order in which the devices were found.
fn open_serial_port() -> io::Result<File> {
    let mut ports = fs::read_dir("/sys/class/virtio-ports")?;
    let port = ports.next().ok_or(io::ErrorKind::NotFound)??;
    let path = Path::new("/dev").join(port.file_name());
    let port = File::options().read(true).write(true).open(path)?;
    // Until the driver knows that the host's end is open, a read would give an end of file.
    await_device(|| {
        let mut polled = [PollFd::new(&port, PollFlags::OUT)];
        poll(&mut polled, None)?;
        let is_open = !polled[0].revents().contains(PollFlags::HUP);
        is_open
            .then_some(())
            .ok_or(io::ErrorKind::NotConnected.into())
    })?;
    Ok(port)
}
