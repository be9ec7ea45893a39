//! A server for one export, with a few threads for each connection.

use std::io::{self, BufReader, Read, Write};
use std::net::Shutdown;
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::thread::{self, Scope};
use std::time::Duration;

use jumpjack_base::lock;
use zerocopy::{FromBytes, IntoBytes};

use crate::{Command, Export, Lease, Reply, Request, handshake};

/// More wait in the listener's backlog.
const MAX_CONNECTIONS: usize = 16_384;
/// The requests of one connection that are served at once.
const MAX_WORKERS: usize = 8;
/// The protocol's limit, unless both sides agree on another.
const MAX_REQUEST: usize = 32 << 20;
/// The most of a request that is in memory at once.
const CHUNK: usize = 2 << 20;
const HEADER: usize = size_of::<Reply>();
const PAUSE: Duration = Duration::from_millis(10);
const NOT_PERMITTED: u32 = 1;
const INPUT_OUTPUT: u32 = 5;
const INVALID: u32 = 22;
const NO_SPACE: u32 = 28;

/// What a server exports. An error reaches the client as an I/O error, except that `StorageFull` is
/// passed on, and `NotConnected` says that the server is shutting down.
pub trait Disk: Sync {
    /// In bytes.
    fn size(&self) -> u64;
    /// Fills `buffer` from a range within the size.
    fn read(&self, buffer: &mut [u8], offset: u64) -> io::Result<()>;
    /// For work that a client need not wait for. It follows each reply to a read.
    fn answered(&self) {}
    /// Whether it has [`Disk::write`] and [`Disk::flush`].
    fn is_writable(&self) -> bool {
        false
    }
    /// Writes to a range within the size, unless the lease has lapsed. It may leave anything in `data`.
    fn write(&self, _data: &mut [u8], _offset: u64, _lease: Option<&Lease>) -> io::Result<()> {
        Err(io::ErrorKind::ReadOnlyFilesystem.into())
    }
    /// Makes the finished writes of all connections durable.
    fn flush(&self) -> io::Result<()> {
        Ok(())
    }
    /// A new lease, if it has those.
    fn lease(&self) -> io::Result<Option<Lease>> {
        Ok(None)
    }
    /// Fails if the lease has lapsed. It follows each read and flush under one.
    fn check(&self, _lease: &Lease) -> io::Result<()> {
        Ok(())
    }
}

/// Serves clients until the listener is shut down and they have left.
pub fn serve(listener: &UnixListener, disk: &impl Disk) {
    let open = AtomicUsize::new(0);
    thread::scope(|scope| {
        loop {
            let client = match (open.load(SeqCst) < MAX_CONNECTIONS).then(|| listener.accept()) {
                Some(Ok((client, _))) => client,
                Some(Err(error)) if error.kind() == io::ErrorKind::InvalidInput => return,
                // A lack of descriptors passes when other connections close.
                _ => {
                    thread::sleep(PAUSE);
                    continue;
                }
            };
            let open = &open;
            // Without a thread the client is hung up on, and may come again.
            let _ = thread::Builder::new().spawn_scoped(scope, move || {
                open.fetch_add(1, SeqCst);
                serve_client(&client, disk);
                open.fetch_sub(1, SeqCst);
            });
        }
    });
}

/// Serves one client until it leaves or breaks the protocol, which concerns nobody else.
pub fn serve_client(client: &UnixStream, disk: &impl Disk) {
    let (flag, buffer) = match disk.is_writable() {
        true => (Export::SEND_FLUSH, 64 << 10),
        false => (Export::READ_ONLY, 1 << 10),
    };
    let (export, mut lease) = (
        Export::new(disk.size(), flag | Export::MULTI_CONNECTION),
        None,
    );
    if handshake::accept(client, export, || disk.lease().inspect(|it| lease = *it)).unwrap_or(false)
    {
        let connection = Connection {
            requests: Mutex::new(Some(BufReader::with_capacity(buffer, client))),
            lease,
            replies: Mutex::new(client),
            workers: 1.into(),
            busy: 0.into(),
            disk,
        };
        thread::scope(|scope| connection.work(scope));
    }
}

struct Connection<'a, D> {
    /// Nothing, once no more are taken.
    requests: Mutex<Option<BufReader<&'a UnixStream>>>,
    replies: Mutex<&'a UnixStream>,
    lease: Option<Lease>,
    workers: AtomicUsize,
    busy: AtomicUsize,
    disk: &'a D,
}

impl<D: Disk> Connection<'_, D> {
    /// The workers take turns to read a request. The last idle one starts another before it answers.
    fn work<'scope>(&'scope self, scope: &'scope Scope<'scope, '_>) {
        let mut data = Vec::new();
        while let Some(request) = self.next_request(&mut data) {
            let busy = self.busy.fetch_add(1, SeqCst) + 1;
            let grow = |workers| (workers <= busy && workers < MAX_WORKERS).then_some(workers + 1);
            if self.workers.try_update(SeqCst, SeqCst, grow).is_ok() {
                // With fewer workers it is only slower.
                let _ = thread::Builder::new().spawn_scoped(scope, || self.work(scope));
            }
            if self.answer(&request).is_err() {
                let _ = lock(&self.replies).shutdown(Shutdown::Both);
            }
            self.disk.answered();
            self.busy.fetch_sub(1, SeqCst);
        }
    }

    /// The next one that is no write. A disk takes one write at a time, so each is done here, with no
    /// other thread to wake.
    fn next_request(&self, data: &mut Vec<u8>) -> Option<Request> {
        let mut requests = lock(&self.requests);
        let mut stream = requests.take()?;
        loop {
            let request = Request::read_from_io(&mut stream).ok()?;
            match request.command() {
                Some(Command::Disconnect) => return None,
                None if !request.is_whole() => return None,
                Some(Command::Write) => {
                    let error = self.write(&request, &mut stream, data).ok()?;
                    self.reply(&request, error).ok()?;
                }
                _ => {
                    *requests = Some(stream);
                    return Some(request);
                }
            }
        }
    }

    fn fits(&self, request: &Request) -> bool {
        let end = request
            .offset
            .get()
            .checked_add(request.length.get().into());
        request.length.get() as usize <= MAX_REQUEST && end.is_some_and(|it| it <= self.disk.size())
    }

    /// Takes all of its data from the `stream`, and gives the reply's error.
    fn write(
        &self,
        request: &Request,
        mut stream: impl Read,
        data: &mut Vec<u8>,
    ) -> io::Result<u32> {
        let mut error = match (self.disk.is_writable(), self.fits(request)) {
            (false, _) => NOT_PERMITTED,
            (true, false) => NO_SPACE,
            (true, true) => 0,
        };
        let length = request.length.get() as usize;
        for done in (0..length).step_by(CHUNK) {
            let size = CHUNK.min(length - done);
            data.resize(size.max(data.len()), 0);
            stream.read_exact(&mut data[..size])?;
            if error == 0 {
                let offset = request.offset.get() + done as u64;
                error = number(
                    self.disk
                        .write(&mut data[..size], offset, self.lease.as_ref()),
                );
            }
        }
        Ok(error)
    }

    fn answer(&self, request: &Request) -> io::Result<()> {
        let (offset, length) = (request.offset.get(), request.length.get() as usize);
        let error = match request.command() {
            Some(Command::Read) if self.fits(request) => {
                match self.read(request.cookie.get(), offset, length) {
                    Ok(sent) => return sent,
                    Err(error) => number(Err(error)),
                }
            }
            Some(Command::Trim) if !self.disk.is_writable() => NOT_PERMITTED,
            Some(Command::Flush) => number(self.disk.flush().and_then(|()| self.check_lease())),
            _ => INVALID,
        };
        self.reply(request, error)
    }

    fn reply(&self, request: &Request, error: u32) -> io::Result<()> {
        lock(&self.replies).write_all(Reply::new(request.cookie.get(), error).as_bytes())
    }

    fn check_lease(&self) -> io::Result<()> {
        self.lease.iter().try_for_each(|it| self.disk.check(it))
    }

    fn read_chunk(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        self.disk
            .read(buffer, offset)
            .and_then(|()| self.check_lease())
    }

    /// The outer error is the disk's, before anything was sent.
    ///
    /// A reply gives its result before its data. So all but the first chunk are read twice: to know that
    /// they can be, and then to send them.
    fn read(&self, cookie: u64, offset: u64, length: usize) -> io::Result<io::Result<()>> {
        let mut reply = vec![0; HEADER + length.min(CHUNK)];
        let later = (CHUNK..length).step_by(CHUNK);
        let mut later = later.map(|done| (offset + done as u64, CHUNK.min(length - done)));
        for (offset, size) in later.clone() {
            self.read_chunk(&mut reply[..size], offset)?;
        }
        reply[..HEADER].copy_from_slice(Reply::new(cookie, 0).as_bytes());
        self.read_chunk(&mut reply[HEADER..], offset)?;
        let mut client = lock(&self.replies);
        Ok(client.write_all(&reply).and_then(|()| {
            later.try_for_each(|(offset, size)| {
                self.read_chunk(&mut reply[..size], offset)?;
                client.write_all(&reply[..size])
            })
        }))
    }
}

/// As a reply gives it.
fn number(result: io::Result<()>) -> u32 {
    match result.map_err(|error| error.kind()) {
        Ok(()) => 0,
        Err(io::ErrorKind::StorageFull) => NO_SPACE,
        Err(io::ErrorKind::NotConnected) => Reply::SHUTDOWN,
        Err(_) => INPUT_OUTPUT,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each byte is the number of its MiB. The last cannot be read.
    struct Counting;

    impl Disk for Counting {
        fn size(&self) -> u64 {
            40 << 20
        }

        fn read(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
            if offset + buffer.len() as u64 == self.size() {
                return Err(io::Error::other("damaged"));
            }
            for (byte, at) in buffer.iter_mut().zip(offset..) {
                *byte = (at >> 20).try_into().unwrap();
            }
            Ok(())
        }
    }

    #[test]
    fn each_request_gets_its_data_or_its_error_and_the_connection_goes_on() {
        let (mut client, server) = UnixStream::pair().unwrap();
        let served = thread::spawn(move || serve_client(&server, &Counting));
        assert!(handshake::open(&client, "").unwrap().has(Export::READ_ONLY));
        for (command, offset, length, error) in [
            (Command::Write, 0, 5000, NOT_PERMITTED),
            (Command::Read, u64::MAX, 2, INVALID),
            (Command::Read, 0, 33 << 20, INVALID),
            (Command::Read, 35 << 20, 5 << 20, INPUT_OUTPUT),
            (Command::Read, 1 << 20, 5 << 20, 0),
        ] {
            client
                .write_all(Request::new(command, 7, offset, length).as_bytes())
                .unwrap();
            if command == Command::Write {
                client.write_all(&[1; 5000]).unwrap();
            }
            let reply = Reply::read_from_io(&client).unwrap();
            assert_eq!(reply.as_bytes(), Reply::new(7, error).as_bytes());
        }
        client
            .write_all(Request::new(Command::Disconnect, 0, 0, 0).as_bytes())
            .unwrap();
        let mut data = Vec::new();
        client.read_to_end(&mut data).unwrap();
        assert!(data == [1, 2, 3, 4, 5].map(|it| vec![it; 1 << 20]).concat());
        served.join().unwrap();
    }
}
