//! The guest's end of a transfer.

use std::fs::File;
use std::io::{self, Write};
use std::net::{Ipv4Addr, TcpListener};
use std::os::unix::fs::OpenOptionsExt;

use jumpjack_tests::payload::{LENGTH, RECEIVE_PORT, Receiver, SEND_PORT, Sender};
use socket2::Socket;

pub fn send(way: &str) -> io::Result<()> {
    let mut sender = Sender::default();
    if way.starts_with('/') {
        return sender.send(open_drive(way)?, LENGTH);
    }
    serve(way, SEND_PORT, |stream| {
        sender.greet(stream).is_ok() && sender.send(stream, LENGTH).is_ok()
    })
}

pub fn receive(way: &str) -> io::Result<()> {
    let mut receiver = Receiver::default();
    if way.starts_with('/') {
        receiver.receive(open_drive(way)?, usize::MAX)?;
    } else if way == "-" {
        receiver.receive(io::stdin(), usize::MAX)?;
    } else {
        serve(way, RECEIVE_PORT, |stream| {
            // However the connection ends, the position says whether more is to come.
            let _ = (receiver.greet(stream)).and_then(|()| receiver.receive(stream, usize::MAX));
            receiver.position() >= LENGTH
        })?;
    }
    writeln!(io::stdout(), "{}", receiver.checksum())
}

/// Without the page cache, so that each byte crosses the device once.
fn open_drive(path: &str) -> io::Result<File> {
    (File::options().read(true).write(true))
        .custom_flags(libc::O_DIRECT)
        .open(path)
}

/// Takes connections until one finishes the transfer.
fn serve(way: &str, port: u16, mut finishes: impl FnMut(&Socket) -> bool) -> io::Result<()> {
    let listener = match way {
        "tcp" => TcpListener::bind((Ipv4Addr::UNSPECIFIED, port))?.into(),
        "vsock" => crate::listen(port.into())?,
        _ => return Err(io::Error::other("unknown way")),
    };
    while !finishes(&listener.accept()?.0) {}
    Ok(())
}
