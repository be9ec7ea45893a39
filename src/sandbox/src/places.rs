//! Where the default images and the programs that we start are.

use std::env;
use std::path::{Path, PathBuf};

use jumpjack_error::{Context, Error, ErrorKind, Result};
use jumpjack_image::cache;
use rustix::fs::Access;

/// A file that is used unless another is named.
pub struct DefaultFile {
    name: &'static str,
    what: &'static str,
    help: &'static str,
}

/// A guest's kernel.
pub const GUEST_KERNEL: DefaultFile = DefaultFile {
    name: "microvm",
    what: "default kernel",
    help: "build it with kernels/build microvm, or name a kernel with --kernel",
};
/// A guest's root.
pub const GUEST_ROOT: DefaultFile = DefaultFile {
    name: "busybox.ext4",
    what: "default root",
    help: "build it with rootfs/build, or name a folder or an image with --rootfs",
};
pub(crate) const HOST_KERNEL: DefaultFile = DefaultFile {
    name: "host",
    what: "kernel for the emulated host",
    help: "build it with kernels/build host",
};

impl DefaultFile {
    /// Looks in `PREFIX/share/jumpjack`, then in the cache.
    pub fn find(&self) -> Result<PathBuf> {
        let paths: Vec<_> = data_folders().map(|it| it.join(self.name)).collect();
        let found = paths.iter().find_map(|path| path.canonicalize().ok());
        found.ok_or_else(|| {
            let tried: Vec<_> = paths.iter().map(|path| format!("{path:?}")).collect();
            let cause = format!("there is no {} at {}", self.what, tried.join(" or "));
            (Error::new(cause).with_kind(ErrorKind::NotFound)).help(self.help)
        })
    }
}

/// Where kernels and roots are looked for, in order.
pub fn data_folders() -> impl Iterator<Item = PathBuf> {
    (under_prefix("share/jumpjack").into_iter()).chain(cache::folder().ok())
}

fn own_folder() -> Option<PathBuf> {
    Some(env::current_exe().ok()?.parent()?.to_owned())
}

fn under_prefix(path: &str) -> Option<PathBuf> {
    Some(own_folder()?.parent()?.join(path))
}

/// The monitor's name.
pub const MONITOR: &str = "jumpjack-vmm";
/// The jailer's name.
pub const JAILER: &str = "jumpjack-jailer";

/// The monitor's path.
pub fn monitor() -> Result<PathBuf> {
    sibling(MONITOR)
}

/// Another of our programs: beside this one, else on the path.
pub fn sibling(name: &str) -> Result<PathBuf> {
    own_folder()
        .map(|folder| folder.join(name))
        .filter(|path| is_program(path))
        .or_else(|| on_path(name))
        .ok_or_else(|| {
            Error::new(format!("{name} is neither beside jumpjack nor on the path")).with_kind(ErrorKind::NotFound)
                .help(format!("install the two together, with scripts/install PREFIX or by naming {name} to cargo install too"))
        })
}

/// How to get a virtiofsd that will do.
pub const GET_VIRTIOFSD: &str = "install virtiofsd 1.13 or later: jumpjack's packages and scripts/install bring it, \
    and so do `apt-get install virtiofsd` on Debian 13 and `cargo install --locked virtiofsd`";

/// How to get a passt that will do.
pub const GET_PASST: &str = "install passt from 2026-07-28 or later: jumpjack's packages and scripts/install bring it, \
    and so does `apt-get install passt/trixie-backports` on Debian 13";

/// The server of shared folders.
pub fn virtiofsd() -> Result<PathBuf> {
    helper("virtiofsd").help(GET_VIRTIOFSD)
}

/// The server of a network that needs no privileges.
pub fn passt() -> Result<PathBuf> {
    helper("passt").help(GET_PASST)
}

/// The OCI runtime of a pod's guest. The system's will not do, since that needs libraries.
pub fn crun() -> Result<PathBuf> {
    let mut folders = under_prefix("libexec/jumpjack")
        .into_iter()
        .chain(cache::folder().ok());
    (folders.find_map(|it| it.join("crun").canonicalize().ok())).ok_or_else(|| {
        not_installed("jumpjack's crun").help("jumpjack's packages and scripts/install bring it")
    })
}

/// Ours comes before the system's, which may be too old.
fn helper(name: &str) -> Result<PathBuf> {
    let ours = under_prefix("libexec/jumpjack")
        .into_iter()
        .chain(cache::folder().ok());
    let folders = ours.chain(["/usr/libexec", "/usr/lib"].map(PathBuf::from));
    (folders
        .map(|it| it.join(name))
        .find(|path| is_program(path)))
    .or_else(|| on_path(name))
    .and_then(|path| path.canonicalize().ok())
    .ok_or_else(|| not_installed(name))
}

pub(crate) fn qemu() -> Result<PathBuf> {
    on_path("qemu-system-x86_64").ok_or_else(|| {
        not_installed("qemu-system-x86_64")
            .help("install it; on Debian and Ubuntu: apt-get install qemu-system-x86")
    })
}

fn not_installed(program: &str) -> Error {
    Error::new(format!("{program} is not installed")).with_kind(ErrorKind::NotFound)
}

/// Also looks in sbin, which ordinary users do not have on their path.
fn on_path(name: &str) -> Option<PathBuf> {
    env::split_paths(&env::var_os("PATH").unwrap_or_default())
        .chain(["/usr/sbin".into(), "/sbin".into()])
        .filter_map(|folder| std::path::absolute(folder.join(name)).ok())
        .find(|path| is_program(path))
}

fn is_program(path: &Path) -> bool {
    path.is_file() && rustix::fs::access(path, Access::EXEC_OK).is_ok()
}
