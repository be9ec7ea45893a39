//! The first process of a microVM or of the emulated host: sets the guest up, starts the processes
//! that the host asks for, and reports how they end.

mod connection;
mod disk_root;
mod drives;
mod etc;
mod function;
mod hardening;
mod host_root;
mod memory;
mod modules;
mod mounts;
mod network;
mod pod;
mod relay;
mod requests;
mod scratch;
mod spawn;
mod state;
mod storage;
mod supervisor;
mod system;

use std::fs;
use std::io::{self, BufReader};
use std::process::ExitCode;
use std::sync::{Arc, Mutex};

use jumpjack_error::{Context, Error, Result};
use jumpjack_init::marker::{self, INIT_STARTS};
use jumpjack_init::protocol::{BOOT_OPTIONS_FILE, BootOptions, Link, MAX_DATA, Report};

fn main() -> ExitCode {
    // Anywhere else, this program would mount over the system's folders and kill every process.
    if std::process::id() != 1 {
        let result = as_command().inspect_err(|error| eprintln!("{}", error.report()));
        return ExitCode::from(u8::from(result.is_err()));
    }
    // Its threads hardly allocate, and an arena for each would cost more than starting them does.
    // SAFETY: this only changes a setting of the allocator, and there is no other thread yet.
    unsafe { libc::mallopt(libc::M_ARENA_MAX, 1) };
    if let Err(error) = run() {
        eprintln!("jumpjack-init: {error}");
    }
    system::shut_down();
    ExitCode::FAILURE
}

/// `/proc/1/exe mark BYTE` gives any root a way to write a marker, and the kernel asks for a module
/// with modprobe's arguments.
fn as_command() -> Result<()> {
    let words: Vec<_> = std::env::args_os().skip(1).collect();
    match &words[..] {
        [action, byte] if action == "mark" => {
            let byte = marker::parse(&byte.to_string_lossy()).map_err(Error::new)?;
            (marker::write(byte).context(|| "cannot write the marker"))
                .help("it takes root, and a kernel with CONFIG_X86_IOPL_IOPERM")
        }
        [quiet, end, name] if quiet == "-q" && end == "--" => {
            modules::load_requested(&name.to_string_lossy())
        }
        _ => Err(
            Error::new("this program only runs as the first process of a guest")
                .help("use jumpjack run; in a guest, `/proc/1/exe mark BYTE` writes a boot marker"),
        ),
    }
}

/// An error that this returns could not be sent to the host, and is left on the console.
fn run() -> Result<()> {
    let options = fs::read(BOOT_OPTIONS_FILE).context(|| "cannot read the boot options")?;
    let options: BootOptions = postcard::from_bytes(&options).map_err(Error::new)?;
    system::mark(options, INIT_STARTS);
    mounts::mount_kernel_folders("/".as_ref())?;
    modules::load_all()?;
    let connection = connection::open(options).context(|| "cannot reach the host")?;
    let link = Link::new(Arc::new(Mutex::new(connection.try_clone()?)));
    let mut reader = BufReader::with_capacity(2 * MAX_DATA, connection);
    if let Err(error) = requests::serve(options, &link, &mut reader) {
        link.send(Report::Failed(error), &[])?;
        // Shutting down now could overtake the report. The host ends the guest.
        io::copy(&mut reader, &mut io::sink())?;
    }
    Ok(())
}
