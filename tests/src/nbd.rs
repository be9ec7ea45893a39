//! A real NBD server.

use std::path::{Path, PathBuf};
use std::process::{Child, Command};

use crate::eventually;

/// A qemu-nbd that is killed when this is dropped.
pub struct NbdServer {
    command: Command,
    child: Child,
    socket: PathBuf,
}

impl NbdServer {
    /// Serves `image` on a socket beside it, and waits until that listens.
    pub fn start(image: &Path, flags: &str) -> Self {
        let (socket, mut command) = (image.with_extension("nbd"), Command::new("qemu-nbd"));
        command.arg("--socket").arg(&socket);
        command.arg("--pid-file").arg(socket.with_extension("pid"));
        command.args(flags.split(' ')).arg(image);
        let child = spawn(&mut command, &socket);
        Self {
            command,
            child,
            socket,
        }
    }

    /// Of its default export.
    pub fn uri(&self) -> String {
        format!("nbd+unix:///?socket={}", self.socket.display())
    }

    /// Sends it a signal, such as SIGSTOP.
    pub fn signal(&self, signal: i32) {
        // SAFETY: the call takes no pointers, and the child keeps its id until it is waited for.
        let result = unsafe { libc::kill(self.child.id().cast_signed(), signal) };
        assert_eq!(result, 0);
    }

    /// Ends it with SIGKILL, so that it flushes nothing.
    pub fn kill(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }

    /// Kills it, and starts it again.
    pub fn restart(&mut self) {
        self.kill();
        self.child = spawn(&mut self.command, &self.socket);
    }
}

/// Connecting would use up a server that is not persistent, so this waits for the file with its id.
fn spawn(command: &mut Command, socket: &Path) -> Child {
    let pid_file = socket.with_extension("pid");
    let _ = std::fs::remove_file(&pid_file);
    let mut child = command.spawn().expect("qemu-nbd starts");
    eventually("qemu-nbd listens", || {
        assert_eq!(
            child.try_wait().expect("it is our child"),
            None,
            "{command:?}"
        );
        pid_file.exists().then_some(())
    });
    child
}

impl Drop for NbdServer {
    fn drop(&mut self) {
        self.kill();
    }
}
