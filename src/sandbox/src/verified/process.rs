//! The reader's own process. It gets its job on standard input, and its listening socket as standard output.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsFd, RawFd};
use std::os::unix::net::UnixListener;
use std::thread;

use jumpjack_error::{Context, Error, Result};
use jumpjack_verified::{Part, Volume};
use serde::{Deserialize, Serialize};

use super::VerifiedImage;
use super::confinement::confine;

/// The launcher's subcommand that calls [`run`].
pub const COMMAND: &str = "read-image";

#[derive(Serialize, Deserialize)]
pub(super) struct Job {
    pub image: VerifiedImage,
    /// It is inherited.
    pub local: Option<RawFd>,
}

/// Each is a line of JSON on standard error.
#[derive(Serialize, Deserialize)]
pub(super) enum Message {
    Ready,
    Warning(Error),
    /// With the number of blocks that were replaced.
    Repaired(u64),
    Ended(Error),
}

fn tell(message: &Message) {
    let line = serde_json::to_string(message).expect("it has no maps") + "\n";
    // Without its supervisor, this process is killed.
    let _ = io::stderr().write_all(line.as_bytes());
}

fn end(why: Error) -> ! {
    tell(&Message::Ended(why));
    std::process::exit(1)
}

/// Serves until it is killed.
pub fn run() -> ! {
    end(serve()
        .err()
        .unwrap_or_else(|| Error::new("its socket was shut down")))
}

fn serve() -> Result<()> {
    crate::use_one_arena();
    crate::raise_file_limit();
    rustix::thread::set_name(c"jumpjack-reader").map_err(io::Error::from)?;
    let Job { image, local } = serde_json::from_reader(io::stdin().lock()).map_err(Error::new)?;
    let listener = UnixListener::from(io::stdout().as_fd().try_clone_to_owned()?);
    let open = |number| {
        let path = format!("/proc/self/fd/{number}");
        (File::options().read(true).write(true).open(path)).context(|| "cannot open the local copy")
    };
    let local = local.map(open).transpose()?;
    let repairs = local.is_some();
    let rights = confine(&image.address, |error| tell(&Message::Warning(error)))?;
    let warn = move |error: &Error| match rights.outdated() {
        // Only a new process can be given the new file.
        Some(path) => end(Error::new(format!("{path:?} has been replaced"))),
        None => tell(&Message::Warning(error.clone())),
    };
    let volume = Volume::open(&image.address, &image.manifest, Part::Disk, local, warn)?;
    let fetch_start_up = volume.plan_start_up();
    tell(&Message::Ready);
    thread::scope(|scope| {
        thread::Builder::new().spawn_scoped(scope, || {
            fetch_start_up();
            if repairs {
                tell(&Message::Repaired(volume.repair_in_the_end()));
            }
        })?;
        jumpjack_nbd::server::serve(&listener, &volume);
        Ok(())
    })
}
