//! The initramfs: init, its boot options and the modules that it needs, as a cpio archive.

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

use cpio::NewcBuilder;
use jumpjack_error::{Context, Result};
use jumpjack_init::protocol::{BOOT_OPTIONS_FILE, BootOptions, MODULES_FOLDER};
use libc::{S_IFCHR, S_IFDIR, S_IFREG};

use crate::kernel::Module;

/// Its name in a guest's folder.
pub const FILE: &str = "initramfs";

const INIT: &[u8] = include_bytes!(concat!(env!("GUEST_PROGRAMS"), "/jumpjack-init"));
const SELF_TEST: &[u8] = include_bytes!(concat!(env!("GUEST_PROGRAMS"), "/jumpjack-self-test"));

type Entry<'a> = (NewcBuilder, &'a [u8]);

/// Writes it into `folder`, and returns its path. Init loads `modules` in the order given.
pub fn write(folder: &Path, options: BootOptions, modules: &[Module]) -> Result<PathBuf> {
    let options = postcard::to_stdvec(&options).expect("it is in memory");
    let mut entries = vec![
        entry(BOOT_OPTIONS_FILE, S_IFREG | 0o600, &options),
        entry(MODULES_FOLDER, S_IFDIR | 0o755, &[]),
    ];
    for (index, module) in modules.iter().enumerate() {
        let name = format!("{MODULES_FOLDER}/{index:03}-{}.ko", module.name);
        entries.push(entry(&name, S_IFREG | 0o600, &module.image));
    }
    save(folder, INIT, entries)
}

/// For the guests of `jumpjack doctor --self-test`, which have a program of their own in place of init.
pub fn write_for_self_test(folder: &Path) -> Result<PathBuf> {
    save(folder, SELF_TEST, Vec::new())
}

/// Init goes straight from this program's pages to the file, with no copy in between.
fn save(folder: &Path, init: &[u8], others: Vec<Entry<'_>>) -> Result<PathBuf> {
    let path = folder.join(FILE);
    (File::create(&path).and_then(|file| archive(BufWriter::new(file), init, others)))
        .context(|| format!("cannot write {path:?}"))?;
    Ok(path)
}

fn entry<'a>(name: &str, mode: u32, content: &'a [u8]) -> Entry<'a> {
    (NewcBuilder::new(name).mode(mode), content)
}

fn device(name: &str, mode: u32, major: u32, minor: u32) -> Entry<'static> {
    let header = NewcBuilder::new(name).mode(S_IFCHR | mode);
    (header.rdev_major(major).rdev_minor(minor), &[])
}

fn archive(mut output: impl Write, init: &[u8], others: Vec<Entry<'_>>) -> io::Result<()> {
    let first = [
        entry("dev", S_IFDIR | 0o755, &[]),
        // Linux opens this as init's standard streams, before anything is mounted.
        device("dev/console", 0o600, 5, 1),
        // Without a console, Rust's runtime opens this instead, or aborts.
        device("dev/null", 0o666, 1, 3),
        entry("init", S_IFREG | 0o755, init),
    ];
    for (header, content) in first.into_iter().chain(others) {
        let mut file = header.write(output, content.len().try_into().map_err(io::Error::other)?);
        file.write_all(content)?;
        output = file.finish()?;
    }
    cpio::newc::trailer(output)?.flush()
}
