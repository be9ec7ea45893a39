//! A real vhost-user back end.

use std::path::{Path, PathBuf};
use std::process::{Child, Command};

use serde_json::{Value, json};

use crate::eventually;

/// A qemu-storage-daemon that is killed when this is dropped.
pub struct VhostBackEnd {
    child: Child,
    socket: PathBuf,
}

impl VhostBackEnd {
    /// Serves `image` on a socket beside it, and waits until that listens.
    pub fn start(image: &Path, is_writable: bool) -> Self {
        let (socket, pid_file) = (image.with_extension("vhost"), image.with_extension("pid"));
        let export = json!({"type": "vhost-user-blk", "id": "export", "node-name": "disk", "writable": is_writable,
            "addr": {"type": "unix", "path": socket}});
        let mut command = Command::new("qemu-storage-daemon");
        command
            .arg("--blockdev")
            .arg(json!({"driver": "file", "node-name": "disk", "filename": image}).to_string());
        command
            .arg("--export")
            .arg(export.to_string())
            .arg("--pidfile")
            .arg(&pid_file);
        let mut child = command.spawn().expect("qemu-storage-daemon starts");
        eventually("qemu-storage-daemon listens", || {
            assert_eq!(
                child.try_wait().expect("it is our child"),
                None,
                "{command:?}"
            );
            pid_file.exists().then_some(())
        });
        Self { child, socket }
    }

    /// The body of a drive that it serves.
    pub fn drive(&self, id: &str) -> Value {
        json!({"drive_id": id, "is_root_device": false, "socket": self.socket})
    }
}

impl Drop for VhostBackEnd {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
