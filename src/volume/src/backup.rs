//! A backup: it mirrors the primary's copy, and remembers the latest root.

use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex, Weak};
use std::thread;
use std::time::{Duration, Instant};

use jumpjack_base::lock;
use jumpjack_error::{Error, Result};

use crate::ballots::{Fenced, Witness};
use crate::cipher::{Cipher, random};
use crate::copy::{Access, Copy};
use crate::format::{Ballot, HEADERS, Header, PAGE, Page, Root};
use crate::tls::Tls;
use crate::wire::{self, Answer, MAX_PAGES, Request, Welcome};
use crate::{Event, Log, Volume};

/// Further ones are hung up on.
const MAX_CONNECTIONS: usize = 64;
const HANDSHAKE_PATIENCE: Duration = Duration::from_secs(5);
/// After a power cut, it is sent again what came since its last sync.
const SYNC_PERIOD: Duration = Duration::from_secs(5);

/// It serves until it is stopped or dropped.
pub struct Backup {
    mirror: Arc<Mirror>,
    listener: TcpListener,
}

pub(crate) struct Mirror {
    volume: Volume,
    cipher: Cipher,
    log: Log,
    state: Mutex<State>,
}

struct State {
    witness: Witness,
    copy: Option<Arc<Copy>>,
    /// The last root whose pages it has all been sent, and the last that is on its disk.
    sent: Option<Root>,
    synced: Option<Header>,
    /// Only the connection with this number may write.
    session: u64,
    socket: Option<TcpStream>,
    is_stopped: bool,
    last_failure: Option<Error>,
}

impl Backup {
    /// It keeps its copy in the volume's data folder.
    pub fn start(volume: &Volume, listener: TcpListener, log: Log) -> Result<Self> {
        let mirror = Arc::new(Mirror::open(volume, log).map_err(|it| volume.named(it))?);
        let (tls, clients) = (Tls::new(&volume.key), listener.try_clone()?);
        let (for_clients, for_syncs) = (mirror.clone(), Arc::downgrade(&mirror));
        thread::Builder::new().spawn(move || accept(&clients, &tls, &for_clients))?;
        thread::Builder::new().spawn(move || keep_syncing(&for_syncs))?;
        Ok(Self { mirror, listener })
    }

    /// Leaves its copy on the disk.
    pub fn stop(self) -> Result<()> {
        (self.mirror.sync()).map_err(|it| self.mirror.volume.named(it))
    }
}

impl Drop for Backup {
    fn drop(&mut self) {
        let _ = rustix::net::shutdown(&self.listener, rustix::net::Shutdown::Both);
        let mut state = lock(&self.mirror.state);
        state.is_stopped = true;
        state.end_session();
        state.copy.take().inspect(|it| it.unlock());
    }
}

fn accept(listener: &TcpListener, tls: &Tls, mirror: &Mirror) {
    let open = &AtomicUsize::new(0);
    thread::scope(|scope| {
        while !lock(&mirror.state).is_stopped {
            let Ok((socket, _)) = listener.accept() else {
                // A lack of descriptors passes when other connections close.
                thread::sleep(Duration::from_millis(10));
                continue;
            };
            let serve = move || {
                // A stranger, or a primary that has gone, concerns nobody else.
                let _ = serve_socket(socket, tls, mirror);
                open.fetch_sub(1, SeqCst);
            };
            if open.fetch_add(1, SeqCst) >= MAX_CONNECTIONS
                || thread::Builder::new().spawn_scoped(scope, serve).is_err()
            {
                open.fetch_sub(1, SeqCst);
            }
        }
    });
}

fn serve_socket(socket: TcpStream, tls: &Tls, mirror: &Mirror) -> io::Result<()> {
    rustix::net::sockopt::set_socket_keepalive(&socket, true)?;
    let handle = socket.try_clone()?;
    let mut stream = tls.accept(socket, Instant::now() + HANDSHAKE_PATIENCE)?;
    let served = mirror.serve(&mut stream, Some(handle));
    stream.sock.tcp().shutdown(Shutdown::Both).and(served)
}

fn keep_syncing(mirror: &Weak<Mirror>) {
    loop {
        thread::sleep(SYNC_PERIOD);
        let Some(mirror) = mirror.upgrade() else {
            return;
        };
        if let Err(error) = mirror.sync() {
            mirror.warn(error);
        }
    }
}

/// Why a connection ends.
enum Ending {
    Told(Answer),
    Broken(io::Error),
}

impl From<io::Error> for Ending {
    fn from(error: io::Error) -> Self {
        Self::Broken(error)
    }
}

impl From<Fenced> for Ending {
    fn from(Fenced: Fenced) -> Self {
        Self::Told(Answer::Fenced)
    }
}

impl From<Error> for Ending {
    fn from(error: Error) -> Self {
        Self::Told(Answer::Failed(error))
    }
}

impl Mirror {
    pub(crate) fn open(volume: &Volume, log: Log) -> Result<Self> {
        let mut state = State {
            witness: Witness::new(random()),
            copy: None,
            sent: None,
            synced: None,
            session: 0,
            socket: None,
            is_stopped: false,
            last_failure: None,
        };
        state.reopen(volume)?;
        let (volume, cipher) = (volume.clone(), Cipher::new(&volume.key));
        Ok(Self {
            volume,
            cipher,
            log,
            state: state.into(),
        })
    }

    /// Serves a peer that has proved the key. A later primary shuts the `socket` down.
    pub(crate) fn serve(
        &self,
        mut peer: impl Read + Write,
        socket: Option<TcpStream>,
    ) -> io::Result<()> {
        let Err(ending) = self.converse(&mut peer, socket);
        match ending {
            Ending::Broken(error) => Err(error),
            Ending::Told(answer) => {
                if let Answer::Failed(error) = &answer {
                    self.warn(error.clone());
                }
                wire::send(&mut peer, &answer).and_then(|()| peer.flush())?;
                // A close with unread data would reset the connection, and lose the answer.
                io::copy(&mut peer.take(64 << 20), &mut io::sink()).map(drop)
            }
        }
    }

    fn converse(
        &self,
        mut peer: impl Read + Write,
        socket: Option<TcpStream>,
    ) -> Result<std::convert::Infallible, Ending> {
        let Request::Hello(ballot) = wire::receive(&mut peer)? else {
            return Err(wire::malformed().into());
        };
        let (session, copy, welcome) = self.greet(ballot, socket)?;
        let (mut answer, mut buffer) = (
            Some(Answer::Welcome(welcome.into())),
            vec![0; MAX_PAGES * PAGE],
        );
        let mut payload = 0;
        loop {
            if let Some(answer) = answer {
                wire::send(&mut peer, &answer)?;
                peer.write_all(&buffer[..std::mem::take(&mut payload)])?;
                peer.flush()?;
            }
            let writing = || {
                Some(lock(&self.state))
                    .filter(|it| Some(it.session) == session)
                    .ok_or_else(wire::malformed)
            };
            answer = match wire::receive(&mut peer)? {
                Request::Store { slot, count } => {
                    let fits = slot >= HEADERS
                        && slot.saturating_add(count.into()) <= copy.geometry.slots();
                    let sealed = buffer.get_mut(..usize::from(count) * PAGE).filter(|_| fits);
                    let sealed = sealed.ok_or_else(wire::malformed)?;
                    peer.read_exact(sealed)?;
                    let _state = writing()?;
                    copy.write_slots(slot, sealed).map_err(|it| it.1)?;
                    None
                }
                Request::Commit(root) => writing()?
                    .commit(root, &copy)
                    .map(|()| Some(Answer::Done))?,
                Request::Ping => writing()
                    .map(drop)
                    .map(|()| check_in_place(&copy))?
                    .map(|()| Some(Answer::Done))?,
                Request::Sync => self.sync().map(|()| Some(Answer::Done))?,
                Request::Fetch(pages) => {
                    payload = read(&copy, &pages, &mut buffer)?.len();
                    Some(Answer::Done)
                }
                Request::Check(pages) => {
                    let sealed = read(&copy, &pages, &mut buffer)?.chunks_mut(PAGE);
                    let opens = pages
                        .iter()
                        .zip(sealed)
                        .map(|(page, bytes)| self.cipher.open(page, bytes));
                    Some(Answer::Damaged(
                        (0..).zip(opens).filter(|it| !it.1).map(|it| it.0).collect(),
                    ))
                }
                Request::Hello(_) => return Err(wire::malformed().into()),
            };
        }
    }

    fn greet(
        &self,
        ballot: Option<Ballot>,
        socket: Option<TcpStream>,
    ) -> Result<(Option<u64>, Arc<Copy>, Welcome), Ending> {
        let mut state = lock(&self.state);
        if state.is_stopped {
            return Err(Ending::Broken(io::ErrorKind::NotConnected.into()));
        }
        if let Some(ballot) = ballot {
            state.witness.promise(ballot)?;
            state.end_session();
            state.socket = socket;
        }
        let copy = state.reopen(&self.volume)?;
        let mut headers = copy.headers();
        // While it runs, what it has been sent is there, synced or not. Unless the file has been rolled back.
        match headers.first_mut() {
            Some(newest) if Some(newest.root) == state.sent => {
                newest.whole = newest.root.entry.nonce
            }
            newest => {
                (state.sent, state.synced) =
                    (None, newest.copied().filter(|_| state.synced.is_some()))
            }
        }
        if state.sent.is_none() && state.synced.is_none() {
            headers
                .iter_mut()
                .for_each(|it| it.whole = Default::default());
        }
        let witness = state.witness.clone();
        Ok((
            ballot.map(|_| state.session),
            copy,
            Welcome { witness, headers },
        ))
    }

    fn sync(&self) -> Result<()> {
        let state = lock(&self.state);
        let (Some(copy), Some(root)) = (state.copy.clone(), state.sent) else {
            return Ok(());
        };
        let header = Header {
            root,
            whole: root.entry.nonce,
        };
        if state.synced == Some(header) {
            return Ok(());
        }
        drop(state);
        let synced = copy.sync();
        let mut state = lock(&self.state);
        if !state.copy.as_ref().is_some_and(|it| Arc::ptr_eq(it, &copy)) || state.sent.is_none() {
            return synced;
        }
        if synced.is_err() {
            // Linux reports lost writes to one sync only, so it must be sent everything again.
            (state.sent, state.synced) = (None, None);
            state.end_session();
            return synced;
        }
        state.synced = Some(header);
        state.write_header(&copy)
    }

    /// A primary that keeps trying would repeat it.
    fn warn(&self, error: Error) {
        if lock(&self.state)
            .last_failure
            .replace(error.clone())
            .as_ref()
            != Some(&error)
        {
            (self.log)(Event::Warning(self.volume.named(error)));
        }
    }
}

impl State {
    fn end_session(&mut self) {
        self.session += 1;
        self.socket
            .take()
            .inspect(|it| drop(it.shutdown(Shutdown::Both)));
    }

    fn reopen(&mut self, volume: &Volume) -> Result<Arc<Copy>> {
        if let Some(copy) = self.copy.clone().filter(|it| it.is_in_place()) {
            return Ok(copy);
        }
        let copy = Arc::new(volume.open_copy(Access::Create)?);
        copy.lock()?;
        (self.sent, self.synced) = (None, copy.headers().first().copied());
        Ok(self.copy.insert(copy).clone())
    }

    fn commit(&mut self, root: Root, copy: &Copy) -> Result<(), Ending> {
        if self.sent != Some(root) {
            check_in_place(copy)?;
            self.witness.accept(root)?;
            self.sent = Some(root);
            self.write_header(copy)?;
        }
        Ok(())
    }

    fn write_header(&self, copy: &Copy) -> Result<()> {
        let root = self.sent.expect("there has been a commit");
        copy.write_header(&Header {
            root,
            whole: Header::holds_of(self.synced.as_ref(), &root),
        })
    }
}

fn check_in_place(copy: &Copy) -> Result<()> {
    let replaced = || {
        Error::new(format!(
            "{:?} has been deleted or replaced, and is filled again",
            copy.path
        ))
    };
    copy.is_in_place().then_some(()).ok_or_else(replaced)
}

fn read<'a>(copy: &Copy, pages: &[Page], buffer: &'a mut [u8]) -> io::Result<&'a mut [u8]> {
    let sealed = (buffer.get_mut(..pages.len() * PAGE))
        .filter(|_| pages.iter().all(|it| copy.geometry.has(it)));
    let sealed = sealed.ok_or_else(wire::malformed)?;
    copy.read(pages, sealed);
    Ok(sealed)
}
