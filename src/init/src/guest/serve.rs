//! Init's side of the conversation with the launcher.

use std::fs::File;
use std::io::{self, BufReader};
use std::net::{Ipv4Addr, TcpStream};
use std::thread;

use jumpjack_error::{Context, Error, Result};
use jumpjack_init::account::Account;
use jumpjack_init::job::{Job, Machine};
use jumpjack_init::marker::COMMAND_STARTS;
use jumpjack_init::wire::{
    Incoming, Link, MAX_PAYLOAD, Message, Status, StreamId, relay_connection,
};
use rustix::process::Pid;

use crate::command::{self, Ends};
use crate::drives::Drives;
use crate::memory;

/// Runs the job, and answers the launcher until it hangs up.
pub fn serve(
    (job, account): (&Job, Option<Account>),
    drives: Drives,
    link: &Link,
    connection: &File,
) -> Result<()> {
    let mut connection = BufReader::with_capacity(2 * MAX_PAYLOAD, connection);
    let stdin = link.incoming(StreamId::STDIN);
    link.send(Message::Ready)?;
    let Message::Start(streams) = link.receive(&mut connection)? else {
        return Err(Error::new("the launcher spoke out of turn"));
    };
    let (ours, theirs) = command::open_streams(streams).context(|| "cannot make the streams")?;
    let terminal = streams
        .terminal
        .map(|_| ours.stdout.try_clone())
        .transpose()?;
    crate::mark(job, COMMAND_STARTS);
    let started = command::start(job, account, theirs);
    relay_streams(link, stdin, ours);
    match &started {
        Ok(pid) => report_end(link.clone(), *pid, drives, job.writable_folder.is_some()),
        Err(error) => {
            drives.write_out()?;
            let errno = error.raw_os_error().unwrap_or(libc::EINVAL);
            link.send(Message::Ended(Status::NotStarted(errno.to_le_bytes()[0])))?;
        }
    }
    if job.machine == Machine::MicroVm {
        let link = link.clone();
        thread::spawn(move || {
            memory::await_starvation();
            link.send(Message::OutOfMemory)
        });
    }
    while let Ok(message) = link.receive(&mut connection) {
        match (message, &started, &terminal) {
            (Message::Ping, ..) => link.send(Message::Pong)?,
            (Message::Connect(id, port), ..) => forward(link, id, port),
            (Message::Signal(number), Ok(pid), _) => command::signal(*pid, number),
            (Message::Resize(size), _, Some(terminal)) => command::resize(terminal, size)?,
            _ => {}
        }
    }
    Ok(())
}

/// When a copy fails, both its ends close, and so the failure travels on as it would in a pipeline.
fn relay_streams(link: &Link, mut stdin: Incoming, mut ends: Ends) {
    thread::spawn(move || io::copy(&mut stdin, &mut ends.stdin));
    for (id, source) in [
        (StreamId::STDOUT, Some(ends.stdout)),
        (StreamId::STDERR, ends.stderr),
    ] {
        let stream = link.outgoing(id);
        if let Some(source) = source {
            thread::spawn(move || stream.send_all(source));
        }
    }
}

fn report_end(link: Link, pid: Pid, drives: Drives, must_flush: bool) {
    thread::spawn(move || {
        let status = command::wait(pid).context(|| "cannot wait for the command");
        if must_flush {
            rustix::fs::sync();
        }
        if memory::has_run_out() {
            link.send(Message::OutOfMemory)?;
        }
        link.send(match drives.write_out().and(status) {
            Ok(status) => Message::Ended(status),
            Err(error) => Message::Failed(error.to_string()),
        })
    });
}

/// Where nothing listens, the streams close at once, and with them the launcher's connection.
fn forward(link: &Link, id: StreamId, port: u16) {
    let (incoming, outgoing) = (link.incoming(id), link.outgoing(id));
    thread::spawn(move || {
        if let Ok(socket) = TcpStream::connect((Ipv4Addr::LOCALHOST, port)) {
            relay_connection(&socket, incoming, outgoing, || ());
        }
    });
}
