//! Naming the two usual reasons why a boot ends in a panic, even for a guest that has no console.
//!
//! The kernel's message is in its log, somewhere in RAM. Only our own words reach the host's log.

use jumpjack_error::Error;
use jumpjack_rando::CommandLine;

use crate::memory::Memory;

/// The format strings do not match, since they hold the two halves apart.
const PANIC: &[u8] = b"Kernel panic - not syncing: ";
const LONGEST_CAUSE: usize = 32;
/// A guest that fails so early has touched far less.
const MOST_SEARCHED: usize = 256 << 20;

/// What the command line tells the kernel to look for.
#[derive(Clone)]
pub(crate) struct BootNeeds {
    root: Option<String>,
    init: Option<String>,
}

impl BootNeeds {
    pub fn of(line: &CommandLine) -> Self {
        let value = |name| line.value(name).map(str::to_owned);
        Self {
            root: value("root"),
            init: value("init"),
        }
    }

    /// Nothing, for any other panic.
    pub fn diagnose(&self, memory: &Memory) -> Option<Error> {
        let (pages, mut bytes, mut searched) = (memory.resident_pages(), Vec::new(), 0);
        pages.runs().find_map(|run| {
            searched += run.len();
            if searched > MOST_SEARCHED {
                return None;
            }
            let end = (run.end + PANIC.len() + LONGEST_CAUSE).min(memory.size());
            bytes.resize(end - run.start, 0);
            memory.copy_mapped(run.start, &mut bytes);
            let mut rests = bytes.split(|&byte| byte == PANIC[0]).skip(1);
            rests.find_map(|rest| self.explain(rest.strip_prefix(&PANIC[1..])?))
        })
    }

    fn explain(&self, cause: &[u8]) -> Option<Error> {
        let is = |start: &str| cause.starts_with(start.as_bytes());
        let (what, help) = if is("VFS: Unable to mount root") {
            match &self.root {
                Some(root) => (
                    format!("it cannot mount its root \"{root}\""),
                    "the root drive needs a file system that is built into the kernel, as virtio_mmio or virtio_pci and virtio_blk must be; a partitioned one needs partuuid",
                ),
                None => (
                    "it has no root to mount".into(),
                    "set is_root_device on a drive, or give an initrd that has /init",
                ),
            }
        } else if is("Requested init ") {
            (
                format!("it cannot run its init \"{}\"", self.init.as_deref()?),
                "correct init= in boot_args; the program and its loader must be in the root",
            )
        } else if is("No working init found") {
            (
                "its root has no \"/sbin/init\" or \"/bin/sh\" that runs".into(),
                "put one there with its loader, or name another with init= in boot_args",
            )
        } else {
            return None;
        };
        Some(Error::new(what).help(help))
    }
}
