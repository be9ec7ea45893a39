//! Reaching a socket of the real host's from the emulated one.
//!
//! Only the real host can open a connection between the two. So it keeps a spare one open to a port of
//! the emulated host, where the second half takes it and names the socket to join it to.

use std::any::Any;
use std::collections::HashMap;
use std::fs::{self, Permissions};
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{Ipv4Addr, Shutdown, TcpListener, TcpStream};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, Weak};
use std::thread;
use std::time::Duration;

use jumpjack_base::{lock, with_short_path};
use jumpjack_error::{Context, Result};
use jumpjack_init::protocol::{Incoming, Link, Outgoing, Request, StreamId};
use serde::{Deserialize, Serialize};

/// On the emulated host's loopback.
const PORT: u16 = 9003;
/// Forwarded ports count their connections up from 0.
const FIRST_NUMBER: u32 = 1 << 31;
const PAUSE: Duration = Duration::from_millis(50);
const BUFFER: usize = 128 << 10;

/// The first line on a connection.
#[derive(Serialize, Deserialize)]
struct Call {
    socket: PathBuf,
    /// It only keeps the socket's server running, for as long as it is open.
    is_hold: bool,
}

type Server = dyn Any + Send + Sync;

/// In the first half: the sockets that the second may reach, each with what keeps its server running.
#[derive(Clone, Default)]
pub struct Offers(Arc<Mutex<HashMap<PathBuf, Weak<Server>>>>);

impl Offers {
    /// The offer lasts for as long as `server` does.
    pub fn add(&self, socket: &Path, server: &Arc<impl Any + Send + Sync>) {
        let mut all = lock(&self.0);
        all.retain(|_, it| it.strong_count() > 0);
        all.insert(socket.into(), Arc::downgrade(server) as Weak<Server>);
    }

    /// Answers calls for as long as the link lasts.
    pub(crate) fn answer(self, link: Link) {
        for number in FIRST_NUMBER..u32::MAX {
            let id = StreamId::Connection(number);
            let (incoming, outgoing) = (link.incoming(id), link.outgoing(id));
            if link.send(Request::Connect(number, PORT), &[]).is_err() {
                return;
            }
            let (mut incoming, mut line) =
                (BufReader::with_capacity(BUFFER, incoming), String::new());
            let _ = (&mut incoming).take(BUFFER as u64).read_line(&mut line);
            match serde_json::from_str(&line) {
                Ok(call) => {
                    let offers = self.clone();
                    // If it fails, the caller sees its connection close.
                    thread::spawn(move || offers.join(&call, incoming, outgoing));
                }
                // The second half does not listen yet.
                Err(_) => thread::sleep(PAUSE),
            }
        }
    }

    fn join(
        &self,
        call: &Call,
        mut incoming: BufReader<Incoming>,
        outgoing: Outgoing,
    ) -> io::Result<()> {
        let server = lock(&self.0).get(&call.socket).and_then(Weak::upgrade);
        let _server = server.ok_or(io::ErrorKind::NotFound)?;
        if call.is_hold {
            return io::copy(&mut incoming, &mut io::sink()).map(drop);
        }
        let socket = with_short_path(&call.socket, UnixStream::connect)?;
        thread::scope(|scope| {
            scope.spawn(|| outgoing.send_all(&socket));
            let _ = io::copy(&mut incoming, &mut &socket);
            socket.shutdown(Shutdown::Both)
        })
    }
}

/// In the second half: where the spare connections arrive.
#[derive(Clone)]
pub struct Bridge(Arc<TcpListener>);

/// A socket of the emulated host's that leads to one of the real host's, until this is dropped.
pub struct Bridged {
    socket: PathBuf,
    listener: UnixListener,
    _hold: TcpStream,
}

impl Bridge {
    /// A process has one.
    pub fn listen() -> Result<Self> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, PORT));
        Ok(Self(
            listener
                .context(|| "cannot listen for the real host")?
                .into(),
        ))
    }

    /// Has `socket`, in a private folder, lead to the real host's `offered`. The two may have one path.
    pub fn open(&self, offered: &Path, socket: &Path) -> Result<Bridged> {
        let open = || {
            let _hold = self.call(offered, true)?;
            // Seen from here, the real host's socket is a dead file.
            let _ = fs::remove_file(socket);
            let listener = with_short_path(socket, UnixListener::bind)?;
            fs::set_permissions(socket, Permissions::from_mode(0o666))?;
            let (clients, bridge, offered) =
                (listener.try_clone()?, self.clone(), offered.to_owned());
            thread::Builder::new().spawn(move || {
                while let Ok((client, _)) = clients.accept() {
                    let (bridge, offered) = (bridge.clone(), offered.clone());
                    thread::spawn(move || bridge.relay(&client, &offered));
                }
            })?;
            io::Result::Ok(Bridged {
                socket: socket.into(),
                listener,
                _hold,
            })
        };
        open().context(|| format!("cannot reach {offered:?} from the emulated host"))
    }

    fn call(&self, offered: &Path, is_hold: bool) -> io::Result<TcpStream> {
        let line = serde_json::to_string(&Call {
            socket: offered.into(),
            is_hold,
        })? + "\n";
        let (mut stream, _) = self.0.accept()?;
        stream.set_nodelay(true)?;
        stream.write_all(line.as_bytes()).map(|()| stream)
    }

    fn relay(&self, client: &UnixStream, offered: &Path) -> io::Result<()> {
        let server = self.call(offered, false)?;
        thread::scope(|scope| {
            scope.spawn(|| {
                let _ = pump(client, &server);
                server.shutdown(Shutdown::Both)
            });
            let _ = pump(&server, client);
            client.shutdown(Shutdown::Both)
        })
    }
}

/// `io::copy` would splice in small pieces, each of which is slow here.
fn pump(mut from: impl Read, mut to: impl Write) -> io::Result<()> {
    let mut buffer = vec![0; BUFFER];
    while let count @ 1.. = from.read(&mut buffer)? {
        to.write_all(&buffer[..count])?;
    }
    Ok(())
}

impl Drop for Bridged {
    fn drop(&mut self) {
        // That ends the thread which accepts.
        let _ = rustix::net::shutdown(&self.listener, rustix::net::Shutdown::Both);
        let _ = fs::remove_file(&self.socket);
    }
}
