//! Carrying out the host's requests.

use std::fs;
use std::io::Read;
use std::net::{Ipv4Addr, TcpStream};
use std::thread;
use std::time::Duration;

use jumpjack_error::{Context, Error, Result};
use jumpjack_init::marker::{COMMAND_STARTS, ROOT_IS_READY};
use jumpjack_init::protocol::{
    BootOptions, Link, Report, Request, Role, Root, Setup, StreamId, relay_connection,
};

use crate::state::State;
use crate::storage::Storage;
use crate::supervisor::Supervisor;
use crate::{disk_root, hardening, host_root, network, pod, relay, system};

/// Answers the host until it hangs up.
pub fn serve(options: BootOptions, link: &Link, reader: &mut impl Read) -> Result<()> {
    let out_of_turn = || Error::new("the host's request is out of turn");
    let (Request::SetUp(setup), _) = link.receive(reader)? else {
        return Err(out_of_turn());
    };
    // This and the hardening come before the root, whose links could lead their paths elsewhere.
    system::configure()?;
    let storage = match &setup.root {
        Root::Disk => disk_root::enter(&setup, || {
            let storage = attach_devices(&setup)?;
            for folder in &setup.folders {
                fs::create_dir_all(folder)
                    .context(|| format!("cannot use {folder:?} as the working folder"))?;
            }
            Ok(storage)
        }),
        Root::HardenedDisk => {
            hardening::apply()?;
            disk_root::enter_read_only(&setup)?;
            attach_devices(&setup)
        }
        Root::Host(root) => {
            host_root::enter(root)?;
            setup.network.iter().try_for_each(relay::start)?;
            Storage::set_up(&setup)
        }
        Root::Pod(network) => return pod::serve(network, link, reader),
    }?;
    let mut state = (setup
        .state
        .as_ref()
        .map(|it| State::restore(it, link, reader)))
    .transpose()?;
    let supervisor = Supervisor::new(link.clone(), storage, setup);
    system::mark(options, ROOT_IS_READY);
    link.send(Report::Ready, &[])?;
    while let Ok((request, payload)) = link.receive(reader) {
        match request {
            Request::SetUp(_) | Request::Restore | Request::Launch(..) | Request::Control(..) => {
                return Err(out_of_turn());
            }
            Request::Spawn(id, process) => {
                if process.role == Role::Main {
                    system::mark(options, COMMAND_STARTS);
                }
                supervisor.spawn(id, process)?;
            }
            Request::Signal(id, number) => supervisor.signal(id, number),
            Request::Resize(id, size) => supervisor.resize(id, size)?,
            Request::Connect(number, port) => forward(link, StreamId::Connection(number), port),
            Request::Ping => link.send(Report::Pong, &[])?,
            Request::Invoke(invocation) => {
                invocation.time.map(set_clock).transpose()?;
                supervisor.invoke(invocation, payload)?;
            }
            Request::Compare => state.as_mut().ok_or_else(out_of_turn)?.send_changes(link)?,
            Request::ShutDown(reason) => supervisor.shut_down_function(reason),
        }
    }
    Ok(())
}

/// In a replay, the deadline would else have passed.
fn set_clock(time: Duration) -> Result<()> {
    let set = rustix::time::clock_settime(
        rustix::time::ClockId::Realtime,
        time.try_into().map_err(Error::new)?,
    );
    set.map_err(std::io::Error::from)
        .context(|| "cannot set the clock")
}

fn attach_devices(setup: &Setup) -> Result<Storage> {
    setup.network.iter().try_for_each(network::configure)?;
    Storage::set_up(setup)
}

/// Where nothing listens, the streams close at once, and with them the host's connection.
pub fn forward(link: &Link, id: StreamId, port: u16) {
    let (incoming, outgoing) = (link.incoming(id), link.outgoing(id));
    thread::spawn(move || {
        if let Ok(socket) = TcpStream::connect((Ipv4Addr::LOCALHOST, port)) {
            relay_connection(&socket, incoming, outgoing, || ());
        }
    });
}
