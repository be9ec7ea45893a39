//! A sandbox of the function server: one Lambda runtime, as an ordinary user, until it ends.

mod api;
mod host;
mod runtime;
mod secrecy;

use std::net::TcpListener;
use std::sync::Arc;
use std::thread;

use jumpjack_error::{Context, Result};
use jumpjack_init::function::{Kind, RUNTIME_API};
use jumpjack_init::job::{Job, Machine};

use crate::{command, connection, disk_root, memory, modules, mounts, network, system};
use host::Host;

pub fn run() -> Result<()> {
    mounts::mount_kernel_folders("/".as_ref())?;
    modules::load_all()?;
    let host = Arc::new(Host::new(connection::open(Machine::MicroVm)?)?);
    if let Err(error) = serve(&host) {
        let report = error
            .report()
            .replacen("error: ", "", 1)
            .replacen("\nhelp: ", "\n", 1);
        host.send(Kind::Failed, &[report.as_bytes()])?;
    }
    // Shutting down now could overtake the last frame. The server ends the machine.
    loop {
        thread::park();
    }
}

fn serve(host: &Arc<Host>) -> Result<()> {
    let job = Job::decode(&host.receive(Kind::Start)?)?;
    // Before the image is there, whose links could lead their paths elsewhere.
    secrecy::keep_the_layout()?;
    system::configure()?;
    disk_root::enter_read_only(&job)?;
    job.network.iter().try_for_each(network::configure)?;

    let listener = (TcpListener::bind(RUNTIME_API))
        .context(|| format!("cannot listen on {RUNTIME_API}"))
        .help("use a kernel with CONFIG_INET")?;
    let pid = runtime::start(&job, host.output()?)?;
    let (for_api, for_output) = (host.clone(), host.clone());
    thread::spawn(move || api::serve(&listener, for_api));
    thread::spawn(move || for_output.pass_output());
    thread::spawn(|| {
        memory::await_starvation();
        command::kill_all();
    });
    let (status, ran_out_of_memory) = runtime::wait(pid)?;
    Ok(host.send(
        Kind::Ended,
        &[&status.to_le_bytes(), &[ran_out_of_memory.into()]],
    )?)
}

/// What is before the first `separator`, and what is after it.
fn cut(bytes: &[u8], separator: u8) -> Option<(&[u8], &[u8])> {
    let at = bytes.iter().position(|&byte| byte == separator)?;
    Some((&bytes[..at], &bytes[at + 1..]))
}

/// A panic ends init, and with it the machine, so nothing is ever poisoned.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(|poison| poison.into_inner())
}
