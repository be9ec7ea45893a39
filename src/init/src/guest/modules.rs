//! Loads the kernel modules that the launcher put into the initramfs.

use std::fs;

use jumpjack_error::{Context, Result};
use jumpjack_init::job::MODULES_FOLDER;

pub fn load_all() -> Result<()> {
    let mut paths = Vec::new();
    for entry in fs::read_dir(MODULES_FOLDER)? {
        paths.push(entry?.path());
    }
    paths.sort();
    for path in paths {
        match rustix::system::init_module(&fs::read(&path)?, c"") {
            Ok(()) | Err(rustix::io::Errno::EXIST) => fs::remove_file(&path)?,
            Err(errno) => {
                return Err(std::io::Error::from(errno))
                    .context(|| format!("cannot load {path:?}"));
            }
        }
    }
    Ok(())
}
