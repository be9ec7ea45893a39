//! Recording the start-up set: serving a disk to one boot, and noting what that reads.

use std::collections::BTreeSet;
use std::io;
use std::os::unix::net::UnixListener;
use std::path::Path;
use std::sync::Mutex;
use std::thread;

use jumpjack_base::{InputFile, TempFolder, lock, with_short_path};
use jumpjack_error::Result;
use jumpjack_image::Settings;
use jumpjack_nbd::server::{self, Disk};

use crate::start_up::MAX_BLOCKS;
use crate::tree::BLOCK;

/// How to boot an image that is being published.
pub struct Recorder<'a> {
    /// It differs for boots that would read other blocks.
    pub description: String,
    /// Boots from the NBD server on a socket, and returns when the guest has ended.
    pub boot: &'a dyn Fn(&Path, &Settings) -> Result<()>,
}

impl Recorder<'_> {
    /// The order of a guest's reads varies from boot to boot, so they are sorted.
    pub(super) fn record(&self, file: &InputFile, settings: &Settings) -> Result<Vec<u32>> {
        let folder = TempFolder::new()?;
        let socket = folder.path().join("root");
        let listener = with_short_path(&socket, UnixListener::bind)?;
        let disk = Watched {
            file,
            read: Mutex::default(),
        };
        thread::scope(|scope| {
            scope.spawn(|| server::serve(&listener, &disk));
            let booted = (self.boot)(&socket, settings);
            rustix::net::shutdown(&listener, rustix::net::Shutdown::Both).expect("it listens");
            booted
        })?;
        Ok(lock(&disk.read).iter().copied().collect())
    }
}

struct Watched<'a> {
    file: &'a InputFile,
    read: Mutex<BTreeSet<u32>>,
}

impl Disk for Watched<'_> {
    fn size(&self) -> u64 {
        self.file.size()
    }

    fn read(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        let blocks = offset / BLOCK as u64..(offset + buffer.len() as u64).div_ceil(BLOCK as u64);
        let mut read = lock(&self.read);
        let room = MAX_BLOCKS - read.len();
        read.extend(blocks.flat_map(u32::try_from).take(room));
        self.file.read_at(buffer, offset).map_err(io::Error::other)
    }
}
