//! The files in `/etc` that a container's runtime supplies, and that an image may therefore lack.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Read, Write};
use std::path::Path;

use jumpjack_error::{Context, Result};
use jumpjack_init::protocol::Network;
use rustix::mount::{UnmountFlags, unmount};

use crate::system::HOST_NAME;

pub const FOLDER: &str = "/etc";
const MAX_FILE: u64 = 16 << 20;

/// Each one's name and content.
pub struct Files(Vec<(&'static str, Vec<u8>)>);

/// A file of the image, or nothing. Init is root, so a link must not lead it to a file of the kernel's.
pub fn read(name: &str) -> Vec<u8> {
    let read = || -> io::Result<_> {
        let (path, mut bytes) = (Path::new(FOLDER).join(name), Vec::new());
        let kind = rustix::fs::statfs(&path)?.f_type;
        if [libc::EXT4_SUPER_MAGIC, libc::OVERLAYFS_SUPER_MAGIC].contains(&kind) && path.is_file() {
            File::open(path)?.take(MAX_FILE).read_to_end(&mut bytes)?;
        }
        Ok(bytes)
    };
    read().unwrap_or_default()
}

impl Files {
    /// Those that the root does not have as they should be. The image's own hosts are kept.
    pub fn lacking(network: &Network) -> Self {
        let mut files = Vec::new();
        if Path::new(FOLDER).symlink_metadata().is_ok() && !Path::new(FOLDER).is_dir() {
            return Self(files);
        }
        let (hosts, host_name) = (read("hosts"), format!("{HOST_NAME}\n").into_bytes());
        let lines = lacking_hosts(&String::from_utf8_lossy(&hosts), network);
        if !lines.is_empty() && (hosts.len() as u64) < MAX_FILE {
            files.push(("hosts", [lines.as_bytes(), &hosts].concat()));
        }
        if read("hostname") != host_name {
            files.push(("hostname", host_name));
        }
        if !network.name_servers.is_empty() {
            let lines = network
                .name_servers
                .iter()
                .map(|ip| format!("nameserver {ip}\n"));
            let text = lines.collect::<String>() + &network.resolver_settings;
            files.push(("resolv.conf", text.into()));
        }
        Self(files)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn write(&self) -> Result<()> {
        self.0.iter().try_for_each(|(name, bytes)| {
            let path = Path::new(FOLDER).join(name);
            replace(&path, bytes).context(|| format!("cannot write {path:?}"))
        })
    }
}

fn lacking_hosts(hosts: &str, network: &Network) -> String {
    let entries = || hosts.lines().flat_map(|line| line.split('#').next());
    let has = |name: &str| entries().any(|it| it.split_whitespace().skip(1).any(|it| it == name));
    let mut lines = String::new();
    if !has("localhost") {
        lines += "127.0.0.1 localhost\n::1 localhost ip6-localhost ip6-loopback\n";
    }
    if !has(HOST_NAME) {
        lines += &format!("127.0.1.1 {HOST_NAME}\n");
    }
    for (address, name) in network.hosts.iter().filter(|it| !has(&it.1)) {
        lines += &format!("{address} {name}\n");
    }
    lines
}

/// What is there is often a link to the file of a service that is not running.
fn replace(path: &Path, bytes: &[u8]) -> io::Result<()> {
    fs::create_dir_all(FOLDER)?;
    // In a mirror, it is a mount point.
    let _ = unmount(path, UnmountFlags::NOFOLLOW);
    match fs::remove_file(path) {
        Err(error) if error.kind() == ErrorKind::IsADirectory => return Ok(()),
        Err(error) if error.kind() == ErrorKind::NotFound => {}
        result => result?,
    }
    File::create_new(path)?.write_all(bytes)
}
