//! The first process of a microVM or of the emulated host: sets the machine up, runs one command
//! for the launcher, and reports how it ended. Or it serves a function.

mod command;
mod connection;
mod disk_root;
mod drives;
mod etc;
mod function;
mod host_root;
mod memory;
mod modules;
mod mounts;
mod network;
mod relay;
mod serve;
mod system;

use std::fs::{self, File};
use std::io;
use std::process::ExitCode;

use jumpjack_error::{Context, Error, Result};
use jumpjack_init::job::{JOB_FILE, Job, Machine};
use jumpjack_init::marker::{self, INIT_STARTS, ROOT_IS_READY};
use jumpjack_init::wire::{Link, Message};

use drives::Drives;

fn main() -> ExitCode {
    // Anywhere else, this program would mount over the system's folders and kill every process.
    if std::process::id() != 1 {
        let result = as_command().inspect_err(|error| eprintln!("{}", error.report()));
        return ExitCode::from(u8::from(result.is_err()));
    }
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

fn mark(job: &Job, byte: u8) {
    if job.is_traced {
        // The launcher tells the user of a trace that has no markers.
        let _ = marker::write(byte);
    }
}

/// An error that this returns could not be told to the launcher, and is left on the console.
fn run() -> Result<()> {
    if fs::exists(jumpjack_init::function::MARK_FILE)? {
        return function::run();
    }
    let job = Job::decode(&fs::read(JOB_FILE).context(|| "cannot read the job")?)?;
    mark(&job, INIT_STARTS);
    mounts::mount_kernel_folders("/".as_ref())?;
    modules::load_all()?;
    let mut connection = connection::open(job.machine).context(|| "cannot reach the launcher")?;
    let link = Link::new(connection.try_clone()?);
    if let Err(error) = set_up_and_serve(&job, &link, &connection) {
        link.send(Message::Failed(error.in_one_line()))?;
        // Shutting down now could overtake the message. The launcher ends the machine.
        io::copy(&mut connection, &mut io::sink())?;
    }
    Ok(())
}

fn set_up_and_serve(job: &Job, link: &Link, connection: &File) -> Result<()> {
    let mut account = None;
    let drives = match job.machine {
        Machine::MicroVm => disk_root::enter(job, || {
            job.network.iter().try_for_each(network::configure)?;
            account = command::find_account(job)?;
            let drives = Drives::set_up(&job.drives)?;
            job.working_folder.iter().try_for_each(|folder| {
                (fs::create_dir_all(folder).and_then(|()| std::env::set_current_dir(folder)))
                    .context(|| format!("cannot use {folder:?} as the working folder"))
            })?;
            Ok(drives)
        })?,
        Machine::EmulatedHost => {
            host_root::enter(job)?;
            job.network.iter().try_for_each(relay::start)?;
            Drives::set_up(&job.drives)?
        }
    };
    system::configure()?;
    mark(job, ROOT_IS_READY);
    serve::serve((job, account), drives, link, connection)
}
