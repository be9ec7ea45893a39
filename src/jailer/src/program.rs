//! The monitor's file, which must be able to run where there are no libraries.

use std::ffi::OsString;
use std::fs::File;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;

use goblin::container::{Container, Ctx, Endian};
use goblin::elf::program_header::PT_INTERP;
use goblin::elf::{Elf, ProgramHeader};
use jumpjack_error::{Context, Error, Result};

/// Linkers put the program headers right behind the file's own.
const HEADERS: usize = 4096;

pub struct Program {
    pub file: File,
    /// As it was given, even if that is a link's: clients work the jail's path out from it.
    pub name: OsString,
}

impl Program {
    pub fn open(path: &Path) -> Result<Self> {
        let open = || {
            let flags = libc::O_NONBLOCK | libc::O_NOCTTY;
            let file = File::options().read(true).custom_flags(flags).open(path)?;
            let name = path
                .file_name()
                .filter(|_| file.metadata().is_ok_and(|it| it.is_file()));
            let name = name
                .ok_or_else(|| Error::new("it is not a regular file"))?
                .into();
            check_static(&file)?;
            Ok::<_, Error>(Self { file, name })
        };
        open()
            .context(|| format!("cannot use \"{}\" as the monitor", path.display()))
            .help("give --exec-file the path of jumpjack-vmm")
    }
}

fn check_static(file: &File) -> Result<()> {
    let mut start = [0; HEADERS];
    let length = file.read_at(&mut start, 0)?;
    let headers = Elf::parse_header(&start[..length]).ok().and_then(|header| {
        let (offset, count) = (header.e_phoff.try_into().ok()?, header.e_phnum.into());
        let format = Ctx::new(Container::Big, Endian::Little);
        ProgramHeader::parse(&start[..length], offset, count, format).ok()
    });
    let headers = headers.ok_or_else(|| Error::new("it is not an x86-64 program"))?;
    if headers.iter().any(|header| header.p_type == PT_INTERP) {
        return Err(Error::new("it is linked dynamically, and a jail has no libraries")
            .help("use the one from a package or from scripts/install; docs/installing.md has the flags for cargo"));
    }
    Ok(())
}
