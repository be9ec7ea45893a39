//! An NBD client that has one request at a time.

use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;

use jumpjack_nbd::{Command, Reply, Request, handshake};
use zerocopy::{FromBytes, IntoBytes};

/// It has no lease.
pub struct NbdClient {
    stream: UnixStream,
    /// Of the export, in bytes.
    pub size: u64,
}

impl NbdClient {
    /// To the default export.
    pub fn connect(socket: &Path) -> Self {
        let stream = UnixStream::connect(socket).expect("it listens");
        let size = handshake::open(&stream, "").expect("it speaks NBD").size();
        Self { stream, size }
    }

    /// The outer error is the connection's.
    fn ask(
        &mut self,
        command: Command,
        offset: u64,
        length: u64,
        data: &[u8],
    ) -> io::Result<io::Result<()>> {
        let request = Request::new(command, 1, offset, length.try_into().expect("it is short"));
        self.stream
            .write_all(&[request.as_bytes(), data].concat())?;
        Reply::read_from_io(&self.stream)?.outcome()
    }

    /// Nothing, if the server answers with an error.
    pub fn read(&mut self, offset: u64, length: u64) -> Option<Vec<u8>> {
        (self
            .ask(Command::Read, offset, length, &[])
            .expect("the server answers"))
        .ok()?;
        let mut bytes = vec![0; length.try_into().expect("it is short")];
        self.stream
            .read_exact(&mut bytes)
            .expect("the data follows");
        Some(bytes)
    }

    /// As [`NbdClient::read`], for the whole export.
    pub fn read_all(&mut self) -> Option<Vec<u8>> {
        let (size, step) = (self.size, 1 << 20);
        let parts = (0..size)
            .step_by(1 << 20)
            .map(|at| self.read(at, (size - at).min(step)));
        parts.collect::<Option<Vec<_>>>().map(|it| it.concat())
    }

    /// It also fails if the server has gone.
    pub fn write(&mut self, offset: u64, data: &[u8]) -> io::Result<()> {
        self.ask(Command::Write, offset, data.len() as u64, data)?
    }

    /// As [`NbdClient::write`].
    pub fn flush(&mut self) -> io::Result<()> {
        self.ask(Command::Flush, 0, 0, &[])?
    }
}
