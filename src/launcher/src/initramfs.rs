//! The initramfs: init, its job and the modules that it needs, as a cpio archive in `newc` form.

use jumpjack_init::job::{JOB_FILE, Job, MODULES_FOLDER};
use libc::{S_IFCHR, S_IFDIR, S_IFREG};

use crate::modules::Module;

/// Its name in a machine's scratch folder.
pub const FILE: &str = "initramfs";

const INIT: &[u8] = include_bytes!(concat!(env!("GUEST_PROGRAMS"), "/jumpjack-init"));
const SELF_TEST: &[u8] = include_bytes!(concat!(env!("GUEST_PROGRAMS"), "/jumpjack-self-test"));

/// `modules` are loaded in the order given.
pub fn build(job: &Job, modules: &[Module]) -> Vec<u8> {
    with_file(JOB_FILE, &job.encode(), modules)
}

/// For every sandbox of the function server. Each gets its job over vsock.
pub fn for_functions(modules: &[Module]) -> Vec<u8> {
    with_file(jumpjack_init::function::MARK_FILE, &[], modules)
}

/// For the guests of `jumpjack doctor --self-test`.
pub fn for_self_test() -> Vec<u8> {
    Archive::with_init(SELF_TEST).finish()
}

fn with_file(name: &str, content: &[u8], modules: &[Module]) -> Vec<u8> {
    let mut archive = Archive::with_init(INIT);
    archive.add(name, S_IFREG | 0o600, content);
    archive.add(MODULES_FOLDER, S_IFDIR | 0o755, &[]);
    for (index, module) in modules.iter().enumerate() {
        let name = format!("{MODULES_FOLDER}/{index:03}-{}.ko", module.name);
        archive.add(&name, S_IFREG | 0o600, &module.image);
    }
    archive.finish()
}

#[derive(Default)]
struct Archive(Vec<u8>);

impl Archive {
    fn with_init(program: &[u8]) -> Self {
        let mut archive = Self::default();
        archive.add("dev", S_IFDIR | 0o755, &[]);
        // Linux opens this as init's standard streams, before anything is mounted.
        archive.add_entry("dev/console", S_IFCHR | 0o600, (5, 1), &[]);
        // Without a console, Rust's runtime opens this instead, or aborts.
        archive.add_entry("dev/null", S_IFCHR | 0o666, (1, 3), &[]);
        archive.add("init", S_IFREG | 0o755, program);
        archive
    }

    fn finish(mut self) -> Vec<u8> {
        self.add("TRAILER!!!", 0, &[]);
        self.0
    }

    fn add(&mut self, name: &str, mode: u32, content: &[u8]) {
        self.add_entry(name, mode, (0, 0), content);
    }

    fn add_entry(&mut self, name: &str, mode: u32, (major, minor): (usize, usize), content: &[u8]) {
        let (inode, owner, links, time, disk, checksum) = (self.0.len(), 0, 1, 0, 0, 0);
        let (mode, size, name_size) = (mode as usize, content.len(), name.len() + 1);
        self.0.extend(b"070701");
        for field in [
            inode, mode, owner, owner, links, time, size, disk, disk, major, minor, name_size,
            checksum,
        ] {
            self.0.extend(format!("{field:08x}").bytes());
        }
        self.append_padded(format!("{name}\0").as_bytes());
        self.append_padded(content);
    }

    fn append_padded(&mut self, bytes: &[u8]) {
        self.0.extend(bytes);
        self.0.resize(self.0.len().next_multiple_of(4), 0);
    }
}
