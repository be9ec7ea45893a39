//! Commands for a running guest, whose init is `probe shell`. One boot can so serve many checks.

use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

use crate::{GUEST_ADDRESS, MMDS_ADDRESS, PATIENCE, eventually};

/// The vsock port at which the guest takes commands.
pub const SHELL_PORT: u32 = 1;

/// The host's end of a guest's vsock device.
#[derive(Clone)]
pub struct Shell {
    socket: PathBuf,
}

impl Shell {
    /// For the device whose `uds_path` is `socket`.
    pub fn at(socket: impl Into<PathBuf>) -> Self {
        Self {
            socket: socket.into(),
        }
    }

    /// The device's `uds_path`.
    pub fn socket(&self) -> &Path {
        &self.socket
    }

    /// A connection to a port of the guest, once something listens there.
    pub fn connect(&self, port: u32) -> UnixStream {
        eventually("the guest listens", || {
            let mut stream = UnixStream::connect(&self.socket).expect("the monitor listens");
            stream.set_read_timeout(Some(PATIENCE)).expect("not zero");
            stream.set_write_timeout(Some(PATIENCE)).expect("not zero");
            let request = format!("CONNECT {port}\n");
            stream.write_all(request.as_bytes()).ok()?;
            // A byte at a time, since what follows the line is the caller's.
            let mut byte = [0];
            while byte != *b"\n" {
                stream.read_exact(&mut byte).ok()?;
            }
            Some(stream)
        })
    }

    /// Runs a script whose every command must succeed, and gives its trimmed output.
    #[track_caller]
    pub fn run(&self, script: &str) -> String {
        let mut stream = self.connect(SHELL_PORT);
        let answer = (stream.write_all(format!("{script}\0").as_bytes()))
            .and_then(|()| io::read_to_string(stream))
            .unwrap_or_else(|error| panic!("{script}: {error}"));
        match answer.split_once('\n') {
            Some(("0", output)) => output.trim().to_owned(),
            _ => panic!("in the guest, {script:?} ended with {answer:?}"),
        }
    }

    /// Runs a script that prints a number.
    #[track_caller]
    pub fn number(&self, script: &str) -> f64 {
        let output = self.run(script);
        (output.parse()).unwrap_or_else(|_| panic!("{script:?} printed {output:?}"))
    }

    /// Starts a command that outlives this connection, and so a snapshot.
    pub fn begin(&self, command: &str) {
        self.run(&format!(
            "mkfifo /job; (set +e; output=$(exec 2>&1; {command}); echo \"$output\" >/job) >/dev/null 2>&1 &"
        ));
    }

    /// Waits for the command of [`Shell::begin`], and gives its output.
    pub fn result(&self) -> String {
        self.run("cat /job; rm /job")
    }

    /// Gives the first interface its address, and a route to MMDS.
    pub fn join_network(&self) {
        self.run(&format!(
            "ip address add {GUEST_ADDRESS}/24 dev eth0; ip link set eth0 up; ip route add {MMDS_ADDRESS} dev eth0"
        ));
    }
}
