//! Loads the kernel modules that the host put into the initramfs, and others on demand.

use std::fs;
use std::path::Path;

use jumpjack_error::{Context, Error, Result};
use jumpjack_init::protocol::{MODULE_INDEX, MODULES_FOLDER};

/// Where the modules that are loaded on demand appear.
pub const ON_DEMAND_FOLDER: &str = "/run/modules";

pub fn load_all() -> Result<()> {
    let mut paths = Vec::new();
    for entry in fs::read_dir(MODULES_FOLDER)? {
        paths.push(entry?.path());
    }
    paths.sort();
    for path in paths {
        load(&path)?;
        fs::remove_file(&path)?;
    }
    Ok(())
}

/// Has the kernel run this program in place of modprobe, which would look among the real host's modules.
pub fn answer_requests() -> Result<()> {
    fs::write("/proc/sys/kernel/modprobe", "/proc/1/exe").context(|| "cannot offer modules")
}

/// Loads what the kernel has asked for by `name`.
pub fn load_requested(name: &str) -> Result<()> {
    let folder = Path::new(ON_DEMAND_FOLDER);
    let index = fs::read_to_string(folder.join(MODULE_INDEX))?;
    let name = name.replace('-', "_");
    let modules = (index.lines())
        .find_map(|line| line.strip_prefix(&name)?.strip_prefix(' '))
        .ok_or_else(|| Error::new(format!("there is no module {name:?}")))?;
    // One that is still coming up is loaded again, since that waits for it.
    let is_live = |module: &str| {
        fs::read(format!("/sys/module/{module}/initstate")).is_ok_and(|it| it == b"live\n")
    };
    (modules.split(' ').filter(|module| !is_live(module)))
        .try_for_each(|module| load(&folder.join(format!("{module}.ko"))))
}

fn load(path: &Path) -> Result<()> {
    match rustix::system::init_module(&fs::read(path)?, c"") {
        Ok(()) | Err(rustix::io::Errno::EXIST) => Ok(()),
        Err(errno) => Err(std::io::Error::from(errno)).context(|| format!("cannot load {path:?}")),
    }
}
