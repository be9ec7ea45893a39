//! Where the cache, the default images and other programs are.

use std::env;
use std::fs;
use std::path::{Path, PathBuf};

use jumpjack_error::{Context, Error, Result};
use rustix::fs::Access;

/// The path in an environment variable, unless that is unset or empty.
pub fn named_by(variable: &str) -> Option<PathBuf> {
    env::var_os(variable)
        .filter(|path| !path.is_empty())
        .map(PathBuf::from)
}

/// The cache's path. It may not exist yet.
pub fn cache() -> Result<PathBuf> {
    own_place("XDG_CACHE_HOME", ".cache")
        .ok_or_else(|| Error::new("there is no home folder for the cache").help(CACHE_HELP))
}

/// Where what must last is kept. It may not exist yet.
pub fn lasting_state() -> Result<PathBuf> {
    own_place("XDG_STATE_HOME", ".local/state").ok_or_else(|| {
        Error::new("there is no home folder for what must last")
            .help("point XDG_STATE_HOME at a folder that you can write to")
    })
}

fn own_place(variable: &str, in_home: &str) -> Option<PathBuf> {
    let named = named_by(variable).filter(|it| it.is_absolute());
    let base = named.or_else(|| Some(env::home_dir()?.join(in_home)))?;
    Some(base.join("jumpjack"))
}

const CACHE_HELP: &str = "point XDG_CACHE_HOME at a folder that you can write to";

/// A folder of the cache, made if need be.
pub fn cache_folder(name: &str) -> Result<PathBuf> {
    let folder = cache()?.join(name);
    fs::create_dir_all(&folder)
        .and_then(|()| folder.canonicalize())
        .context(|| format!("cannot make {folder:?}"))
        .help(CACHE_HELP)
}

/// A file that is used unless another is named.
pub struct Stock {
    name: &'static str,
    what: &'static str,
    help: &'static str,
}

pub const GUEST_KERNEL: Stock = Stock {
    name: "microvm",
    what: "default kernel",
    help: "build it with kernels/build microvm, or name a kernel with --kernel",
};
pub const GUEST_ROOT: Stock = Stock {
    name: "busybox.ext4",
    what: "default root",
    help: "build it with rootfs/build, or name a folder or an image with --rootfs",
};
pub const HOST_KERNEL: Stock = Stock {
    name: "host",
    what: "kernel for the emulated host",
    help: "build it with kernels/build host",
};

impl Stock {
    /// Looks in `PREFIX/share/jumpjack`, then in the cache.
    pub fn find(&self) -> Result<PathBuf> {
        let installed = own_folder().and_then(|bin| Some(bin.parent()?.join("share/jumpjack")));
        let paths: Vec<_> = installed
            .into_iter()
            .chain(cache().ok())
            .map(|it| it.join(self.name))
            .collect();
        paths
            .iter()
            .find_map(|path| path.canonicalize().ok())
            .ok_or_else(|| {
                let tried: Vec<_> = paths.iter().map(|path| format!("{path:?}")).collect();
                Error::new(format!(
                    "there is no {} at {}",
                    self.what,
                    tried.join(" or ")
                ))
                .help(self.help)
            })
    }
}

fn own_folder() -> Option<PathBuf> {
    Some(env::current_exe().ok()?.parent()?.to_owned())
}

pub const MONITOR: &str = "jumpjack-vmm";
pub const JAILER: &str = "jumpjack-jailer";

pub fn monitor() -> Result<PathBuf> {
    sibling(MONITOR)
}

/// Another of our programs: beside the launcher, else on the path.
pub fn sibling(name: &str) -> Result<PathBuf> {
    own_folder()
        .map(|folder| folder.join(name))
        .filter(|path| is_program(path))
        .or_else(|| on_path(name))
        .ok_or_else(|| {
            Error::new(format!("{name} is neither beside jumpjack nor on the path"))
                .help(format!("install the two together, with scripts/install PREFIX or by naming {name} to cargo install too"))
        })
}

pub fn qemu() -> Result<PathBuf> {
    on_path("qemu-system-x86_64").ok_or_else(|| {
        Error::new("qemu-system-x86_64 is not installed")
            .help("install it; on Debian and Ubuntu: apt-get install qemu-system-x86")
    })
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
