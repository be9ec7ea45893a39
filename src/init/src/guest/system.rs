//! The machine's own settings, its devices' arrival and its end.

use std::fs::{self, Permissions};
use std::io::{self, ErrorKind};
use std::os::fd::AsRawFd;
use std::os::unix::fs::PermissionsExt;
use std::time::{Duration, Instant};

use jumpjack_error::{Context, Result};
use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketType};
use rustix::system::RebootCommand;

const DEVICE_PATIENCE: Duration = Duration::from_secs(20);

pub fn configure() -> Result<()> {
    hide_symbols().context(|| "cannot restrict /proc/kallsyms to root")?;
    raise_loopback().context(|| "cannot bring the loopback interface up")?;
    Ok(rustix::system::sethostname(b"jumpjack").map_err(io::Error::from)?)
}

/// Even with its addresses zeroed, the order of the file gives a shuffled layout away.
fn hide_symbols() -> io::Result<()> {
    match fs::set_permissions("/proc/kallsyms", Permissions::from_mode(0o400)) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        result => result,
    }
}

#[expect(clippy::cast_possible_truncation, reason = "the flag is 1")]
fn raise_loopback() -> io::Result<()> {
    let socket = match rustix::net::socket(AddressFamily::INET, SocketType::DGRAM, None) {
        Err(Errno::AFNOSUPPORT) => return Ok(()),
        result => result?,
    };
    // SAFETY: an ifreq is plain data, for which all zeros is a valid value.
    let mut request: libc::ifreq = unsafe { std::mem::zeroed() };
    request.ifr_name[..2].copy_from_slice(&b"lo".map(u8::cast_signed));
    request.ifr_ifru.ifru_flags = libc::IFF_UP as libc::c_short;
    // SAFETY: this ioctl reads one ifreq, which outlives the call.
    if unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCSIFFLAGS, &request) } != 0 {
        return Err(io::Error::last_os_error());
    }
    Ok(())
}

/// Retries `attempt` for a while, since drivers may find their devices after init has started.
pub fn await_device<T>(attempt: impl Fn() -> io::Result<T>) -> io::Result<T> {
    let start = Instant::now();
    loop {
        match attempt() {
            Err(_) if start.elapsed() < DEVICE_PATIENCE => {
                std::thread::sleep(Duration::from_millis(5))
            }
            result => return result,
        }
    }
}

/// Ends the machine: neither the monitor nor QEMU, as the launcher starts it, survives a reboot.
pub fn shut_down() {
    let _ = rustix::termios::tcdrain(io::stderr());
    // Should this fail, init's exit panics the kernel, to the same effect.
    let _ = rustix::system::reboot(RebootCommand::Restart);
}
