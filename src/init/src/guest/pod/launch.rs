//! One run of the OCI runtime, which starts a process and leaves it to init.

use std::fs::{self, File};
use std::io::{self, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::unix::net::UnixListener;

use jumpjack_error::{Context, Error, Result};
use jumpjack_init::protocol::{
    ContainerId, Launch, POD_SHARE, Process, ProcessId, RUNTIME, Status, Streams,
};
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, recvmsg};
use rustix::process::Pid;

use crate::spawn::{self, Ends};

const STATES: &str = "/run/crun";

/// Where the runtime keeps what it knows of a container.
pub fn state_folder(container: ContainerId) -> String {
    format!("{STATES}/{container}")
}

pub struct Runtime {
    pub pid: Pid,
    folder: String,
    ends: Ends,
    /// The runtime makes a terminal in the container, and sends its other end here.
    console: Option<UnixListener>,
}

impl Runtime {
    pub fn start(id: ProcessId, launch: &Launch) -> Result<Self> {
        let folder = format!("/run/launches/{id}");
        Self::start_in(folder.clone(), launch).inspect_err(|_| drop(fs::remove_dir_all(&folder)))
    }

    fn start_in(folder: String, launch: &Launch) -> Result<Self> {
        for (file, value) in &launch.network_settings {
            fs::write(format!("/proc/sys/net/{file}"), value)
                .context(|| format!("cannot set the sysctl net/{file} to {value:?}"))?;
        }
        for name in &launch.shares {
            // Linux mounts a folder there when it is first entered. If that happened in each container,
            // each would have inodes of its own, and see no other's locks and sockets.
            let _ = fs::read_dir(format!("{POD_SHARE}/{name}"));
        }
        fs::create_dir_all(&folder)?;
        fs::write(format!("{folder}/config.json"), &launch.spec)?;
        let action = match launch.is_exec {
            true => format!("exec --process {folder}/config.json"),
            false => format!("run --bundle {folder}"),
        };
        let mut line = format!(
            "{POD_SHARE}/{RUNTIME} --root {STATES} --log {folder}/log --log-format json {action} --detach --pid-file {folder}/pid"
        );
        let mut console = None;
        if launch.streams.terminal.is_some() {
            console = Some(UnixListener::bind(format!("{folder}/console"))?);
            line += &format!(" --console-socket {folder}/console");
        }
        line += &format!(" {}", launch.container);
        let (pid, ends) = spawn::start(&Process {
            command: line.split(' ').map(Into::into).collect(),
            streams: Streams {
                has_stdin: launch.streams.has_stdin,
                ..Streams::default()
            },
            ..Process::default()
        })?;
        Ok(Self {
            pid,
            folder,
            ends,
            console,
        })
    }

    /// The process that it has left, once it has ended itself.
    pub fn finish(self, status: Status) -> Result<(Pid, Ends)> {
        let read = |name| fs::read_to_string(format!("{}/{name}", self.folder)).unwrap_or_default();
        let (pid, log) = (read("pid"), read("log"));
        let _ = fs::remove_dir_all(&self.folder);
        let pid = (pid.trim().parse().ok().and_then(Pid::from_raw))
            .filter(|_| status == Status::Exited(0))
            .ok_or_else(|| failure(&log, status))?;
        let Some(console) = self.console else {
            return Ok((pid, self.ends));
        };
        let terminal = receive_terminal(&console).context(|| "cannot get the terminal")?;
        let ends = Ends {
            stdin: Some(terminal.try_clone()?),
            stdout: terminal,
            stderr: None,
        };
        Ok((pid, ends))
    }
}

fn failure(log: &str, status: Status) -> Error {
    let records = log
        .lines()
        .flat_map(serde_json::from_str::<serde_json::Value>);
    let errors = records.filter(|it| it["level"] == "error");
    let messages: Vec<_> = (errors.filter_map(|it| Some(it["msg"].as_str()?.to_owned()))).collect();
    match messages.is_empty() {
        true => Error::new(format!("{RUNTIME} ended with status {}", status.code()))
            .help("after status 137, give the container more memory"),
        false => Error::new(messages.join("; ")),
    }
}

fn receive_terminal(console: &UnixListener) -> io::Result<File> {
    console.set_nonblocking(true)?;
    let (connection, _) = console.accept()?;
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let flags = RecvFlags::CMSG_CLOEXEC | RecvFlags::DONTWAIT;
    recvmsg(
        connection,
        &mut [IoSliceMut::new(&mut [0])],
        &mut control,
        flags,
    )?;
    let descriptor = control.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut descriptors) => descriptors.next(),
        _ => None,
    });
    Ok(descriptor.ok_or(io::ErrorKind::UnexpectedEof)?.into())
}
