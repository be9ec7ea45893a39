//! The initramfs: init, its boot options and the modules that it needs, as a cpio archive.

use std::io::{self, Write};

use cpio::NewcBuilder;
use jumpjack_init::protocol::{BOOT_OPTIONS_FILE, BootOptions, MODULES_FOLDER};
use libc::{S_IFCHR, S_IFDIR, S_IFREG};

use crate::kernel::Module;

/// Its name in a guest's folder.
pub const FILE: &str = "initramfs";

const INIT: &[u8] = include_bytes!(concat!(env!("GUEST_PROGRAMS"), "/jumpjack-init"));
const SELF_TEST: &[u8] = include_bytes!(concat!(env!("GUEST_PROGRAMS"), "/jumpjack-self-test"));

type Entry<'a> = (NewcBuilder, &'a [u8]);

/// Init loads `modules` in the order given.
pub fn build(options: BootOptions, modules: &[Module]) -> Vec<u8> {
    let options = postcard::to_stdvec(&options).expect("it is in memory");
    let mut entries = vec![
        entry(BOOT_OPTIONS_FILE, S_IFREG | 0o600, &options),
        entry(MODULES_FOLDER, S_IFDIR | 0o755, &[]),
    ];
    for (index, module) in modules.iter().enumerate() {
        let name = format!("{MODULES_FOLDER}/{index:03}-{}.ko", module.name);
        entries.push(entry(&name, S_IFREG | 0o600, &module.image));
    }
    archive(INIT, entries).expect("it is in memory")
}

/// For the guests of `jumpjack doctor --self-test`, which have a program of their own in place of init.
pub fn for_self_test() -> Vec<u8> {
    archive(SELF_TEST, Vec::new()).expect("it is in memory")
}

fn entry<'a>(name: &str, mode: u32, content: &'a [u8]) -> Entry<'a> {
    (NewcBuilder::new(name).mode(mode), content)
}

fn device(name: &str, mode: u32, major: u32, minor: u32) -> Entry<'static> {
    let header = NewcBuilder::new(name).mode(S_IFCHR | mode);
    (header.rdev_major(major).rdev_minor(minor), &[])
}

fn archive(init: &[u8], others: Vec<Entry<'_>>) -> io::Result<Vec<u8>> {
    let first = [
        entry("dev", S_IFDIR | 0o755, &[]),
        // Linux opens this as init's standard streams, before anything is mounted.
        device("dev/console", 0o600, 5, 1),
        // Without a console, Rust's runtime opens this instead, or aborts.
        device("dev/null", 0o666, 1, 3),
        entry("init", S_IFREG | 0o755, init),
    ];
    let mut bytes = Vec::new();
    for (header, content) in first.into_iter().chain(others) {
        let mut file = header.write(bytes, content.len().try_into().map_err(io::Error::other)?);
        file.write_all(content)?;
        bytes = file.finish()?;
    }
    cpio::newc::trailer(bytes)
}
