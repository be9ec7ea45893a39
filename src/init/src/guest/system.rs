//! The guest's own settings, its boot markers, waiting for devices, and shutting down.

use std::fs::{self, Permissions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::PermissionsExt;
use std::time::{Duration, Instant};

use jumpjack_error::{Context, Result};
use jumpjack_init::marker;
use jumpjack_init::protocol::BootOptions;
use jumpjack_netif::Interface;
use rustix::system::RebootCommand;

pub const HOST_NAME: &str = "jumpjack";
const DEVICE_TIMEOUT: Duration = Duration::from_secs(20);

pub fn mark(options: BootOptions, byte: u8) {
    if options.is_traced {
        // The launcher tells the user of a trace that has no markers.
        let _ = marker::write(byte);
    }
}

pub fn configure() -> Result<()> {
    hide_symbols().context(|| "cannot restrict /proc/kallsyms to root")?;
    bring_up_loopback().context(|| "cannot bring the loopback interface up")?;
    Ok(rustix::system::sethostname(HOST_NAME.as_bytes()).map_err(io::Error::from)?)
}

/// Even with its addresses zeroed, the order of the file gives a shuffled layout away.
fn hide_symbols() -> io::Result<()> {
    match fs::set_permissions("/proc/kallsyms", Permissions::from_mode(0o400)) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        result => result,
    }
}

fn bring_up_loopback() -> io::Result<()> {
    match Interface::find("lo") {
        Err(error) if error.raw_os_error() == Some(libc::EAFNOSUPPORT) => Ok(()),
        result => result?.bring_up(),
    }
}

/// Retries `attempt` for a while, since drivers may find their devices after init has started.
pub fn await_device<T>(attempt: impl Fn() -> io::Result<T>) -> io::Result<T> {
    let start = Instant::now();
    loop {
        match attempt() {
            Err(_) if start.elapsed() < DEVICE_TIMEOUT => {
                std::thread::sleep(Duration::from_millis(5))
            }
            result => return result,
        }
    }
}

/// Ends the guest: neither the monitor nor QEMU, as the host starts it, survives a reboot.
pub fn shut_down() {
    let _ = rustix::termios::tcdrain(io::stderr());
    // Should this fail, init's exit panics the kernel, to the same effect.
    let _ = rustix::system::reboot(RebootCommand::Restart);
}
