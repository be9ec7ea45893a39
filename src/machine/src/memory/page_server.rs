//! Noticing that a page server has died. Nothing would ever answer the guest's page faults then.

use std::io::{self, Read};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

use jumpjack_error::{Error, ErrorKind, Result};
use rustix::event::PollFlags;
use rustix::io::Errno;
use rustix::process::{Pid, PidfdFlags, pidfd_open};

use crate::exit::Ending;
use crate::{check_call, wait};

pub(crate) struct PageServer {
    path: PathBuf,
    socket: UnixStream,
    /// A pidfd of the process that listens. `ESRCH` means that it had ended already.
    process: io::Result<OwnedFd>,
}

impl PageServer {
    pub(super) fn new(path: &Path, socket: UnixStream) -> Self {
        Self {
            path: path.into(),
            process: peer_process(&socket),
            socket,
        }
    }

    /// Fails once the server is dead, and returns if the machine ends first.
    ///
    /// Both its socket and its process must be gone: a server may close the one after the handshake,
    /// or leave its work to a child that keeps the socket.
    pub fn watch(mut self, ending: &Ending) -> Result<()> {
        let await_readable = |source: BorrowedFd| loop {
            match wait([source, ending.as_fd()].map(|it| (it, PollFlags::IN)), None)? {
                [false, false] => {}
                [_, has_ended] => return Ok::<_, Error>(!has_ended),
            }
        };
        while await_readable(self.socket.as_fd())?
            && matches!(self.socket.read(&mut [0; 256]), Ok(1..))
        {}
        let path = self.path.display();
        let is_dead = match &self.process {
            _ if ending.is_stopping() => false,
            Ok(process) => await_readable(process.as_fd())?,
            Err(error) if error.raw_os_error() == Some(libc::ESRCH) => true,
            Err(error) => {
                log::warn!(
                    "the page server at \"{path}\" has hung up, and the monitor cannot see whether it still runs: {error}"
                );
                false
            }
        };
        if !is_dead {
            return Ok(());
        }
        Err(Error::new(format!(
            "the page server at \"{path}\" has died, so the guest cannot go on"
        ))
        .with_kind(ErrorKind::Unavailable)
        .help("start a new page server, and load the snapshot again"))
    }
}

fn peer_process(socket: &UnixStream) -> io::Result<OwnedFd> {
    // Since Linux 6.5. It also reaches a process outside the monitor's PID namespace.
    if let Ok([descriptor, ..]) = socket_option(socket, libc::SO_PEERPIDFD) {
        // SAFETY: the descriptor is new, so nothing else owns it.
        return Ok(unsafe { OwnedFd::from_raw_fd(descriptor) });
    }
    let [pid, _user, _group] = socket_option(socket, libc::SO_PEERCRED)?;
    let pid =
        Pid::from_raw(pid).ok_or_else(|| io::Error::other("it is in another PID namespace"))?;
    pidfd_open(pid, PidfdFlags::empty()).map_err(Errno::into)
}

/// For an option whose value is up to three integers.
fn socket_option(socket: &UnixStream, option: i32) -> io::Result<[i32; 3]> {
    let (mut value, mut length) = ([0; 3], 12);
    // SAFETY: the call writes at most `length` bytes of the value, and the length itself.
    let result = unsafe {
        libc::getsockopt(
            socket.as_raw_fd(),
            libc::SOL_SOCKET,
            option,
            value.as_mut_ptr().cast(),
            &raw mut length,
        )
    };
    check_call(result).map(|_| value)
}
