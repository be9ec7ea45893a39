//! What a jail needs beyond the jailer: a user of its own, its files, and an empty network.

use std::ffi::CString;
use std::fs::{self, Permissions};
use std::io;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{PermissionsExt, chown};
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use jumpjack_error::{Error, ErrorKind, Result};
use rustix::mount::{MountFlags, MountPropagationFlags, mount_bind, mount_change, mount_remount};
use rustix::thread::{UnshareFlags, unshare_unsafe};

use crate::config::SCRATCH_ID;

/// Far more than there are jails at once.
const USERS: u64 = 1 << 24;

/// A user that no other jail of this host has, whichever process made that.
pub struct JailUser {
    pub id: u32,
    /// An abstract socket has one owner on the host, and goes with it.
    _claim: UnixDatagram,
}

impl JailUser {
    pub fn claim(first: u32, cell: u64) -> Result<Self> {
        /// It is odd, so that the steps reach every number.
        const STRIDE: usize = 65_537;
        for number in (cell..).step_by(STRIDE).take(1 << 16) {
            let id = u32::try_from(number % USERS).expect("it is below the count");
            let id = first + id;
            let name = SocketAddr::from_abstract_name(format!("jumpjack-jail-user-{id}"))?;
            match UnixDatagram::bind_addr(&name) {
                Err(error) if error.kind() == io::ErrorKind::AddrInUse => {}
                claim => return Ok(Self { id, _claim: claim? }),
            }
        }
        Err(Error::new("every user for a jail is taken")
            .with_kind(ErrorKind::Busy)
            .help("set another first_jail_user"))
    }
}

/// Takes the jail's folders from its user, who can then make no file. The monitor must still be trusted.
pub fn seal(root: &Path) -> io::Result<()> {
    ["", "run", "dev", "dev/net"].iter().try_for_each(|name| {
        let folder = root.join(name);
        fs::set_permissions(&folder, Permissions::from_mode(0o755))?;
        chown(folder, Some(0), Some(0))
    })
}

/// Bind-mounts each file at its place, read-only but for a scratch disk. Only this process has those mounts, so none is ever left over.
pub fn isolate(
    command: &mut Command,
    files: &[(PathBuf, PathBuf)],
    keeps_network: bool,
) -> io::Result<()> {
    let text = |path: &Path| CString::new(path.as_os_str().as_bytes());
    let binds = files.iter().map(|(file, place)| {
        let mut flags = MountFlags::BIND | MountFlags::NOSUID;
        flags.set(MountFlags::RDONLY, !place.ends_with(SCRATCH_ID));
        Ok((text(file)?, text(place)?, flags))
    });
    let binds = binds.collect::<io::Result<Vec<_>>>()?;
    // A network of its own also keeps the host's abstract sockets from it.
    let network = if keeps_network {
        UnshareFlags::empty()
    } else {
        UnshareFlags::NEWNET
    };
    let enter = move || {
        // SAFETY: only unsharing the table of descriptors is unsafe.
        unsafe { unshare_unsafe(UnshareFlags::NEWNS | network) }?;
        mount_change(
            c"/",
            MountPropagationFlags::DOWNSTREAM | MountPropagationFlags::REC,
        )?;
        for (file, place, flags) in &binds {
            mount_bind(file, place)?;
            mount_remount(place, *flags, c"")?;
        }
        Ok(())
    };
    // SAFETY: the closure only makes system calls, which is allowed between fork and exec.
    unsafe { command.pre_exec(enter) };
    Ok(())
}
