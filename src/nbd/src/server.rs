//! A server for one read-only export, with a few threads for each connection.

use std::io::{self, BufReader, Read, Write};
use std::net::Shutdown;
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::thread::{self, Scope};
use std::time::Duration;

use jumpjack_base::lock;
use zerocopy::{FromBytes, IntoBytes};

use crate::{Command, Export, Reply, Request, handshake};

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

/// What a server exports.
pub trait Disk: Sync {
    /// In bytes.
    fn size(&self) -> u64;
    /// Fills `buffer` from a range within the size. Any error reaches the client as an I/O error.
    fn read(&self, buffer: &mut [u8], offset: u64) -> io::Result<()>;
    /// For work that a client need not wait for. It follows each reply to a read.
    fn answered(&self) {}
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
    let export = Export::new(disk.size(), Export::READ_ONLY | Export::MULTI_CONNECTION);
    if handshake::accept(client, export).unwrap_or(false) {
        let connection = Connection {
            requests: Mutex::new(Some(BufReader::with_capacity(1024, client))),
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
    workers: AtomicUsize,
    busy: AtomicUsize,
    disk: &'a D,
}

impl<D: Disk> Connection<'_, D> {
    /// The workers take turns to read a request. The last idle one starts another before it answers.
    fn work<'scope>(&'scope self, scope: &'scope Scope<'scope, '_>) {
        while let Some(request) = self.next_request() {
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

    fn next_request(&self) -> Option<Request> {
        let mut requests = lock(&self.requests);
        let mut stream = requests.take()?;
        let request = Request::read_from_io(&mut stream).ok()?;
        match request.command() {
            Some(Command::Disconnect) => return None,
            None if !request.is_whole() => return None,
            Some(Command::Write) => {
                let mut data = (&mut stream).take(request.length.get().into());
                io::copy(&mut data, &mut io::sink()).ok()?;
            }
            _ => {}
        }
        *requests = Some(stream);
        Some(request)
    }

    fn answer(&self, request: &Request) -> io::Result<()> {
        let (offset, length) = (request.offset.get(), request.length.get() as usize);
        let end = offset.checked_add(length as u64);
        let fits = length <= MAX_REQUEST && end.is_some_and(|end| end <= self.disk.size());
        let error = match request.command() {
            Some(Command::Read) if fits => match self.read(request.cookie.get(), offset, length) {
                Ok(sent) => return sent,
                Err(_) => INPUT_OUTPUT,
            },
            Some(Command::Write | Command::Trim) => NOT_PERMITTED,
            Some(Command::Flush) => 0,
            _ => INVALID,
        };
        lock(&self.replies).write_all(Reply::new(request.cookie.get(), error).as_bytes())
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
            self.disk.read(&mut reply[..size], offset)?;
        }
        reply[..HEADER].copy_from_slice(Reply::new(cookie, 0).as_bytes());
        self.disk.read(&mut reply[HEADER..], offset)?;
        let mut client = lock(&self.replies);
        Ok(client.write_all(&reply).and_then(|()| {
            later.try_for_each(|(offset, size)| {
                self.disk.read(&mut reply[..size], offset)?;
                client.write_all(&reply[..size])
            })
        }))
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
