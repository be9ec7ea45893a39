//! Disks that lose what was not synced, or that fill up.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use jumpjack_base::lock;

const SECTOR: usize = 512;

static DISKS: Mutex<Vec<Disk>> = Mutex::new(Vec::new());

/// All files below a folder.
#[derive(Default)]
struct Disk {
    folder: PathBuf,
    /// How many writes and syncs it does before its power goes.
    life: Option<u32>,
    /// How many more pages it takes.
    room: Option<usize>,
    /// What each sector has held since its file's last sync, before what it holds now.
    history: HashMap<PathBuf, HashMap<u64, Vec<[u8; SECTOR]>>>,
}

fn on_disk<T>(folder: &Path, work: impl FnOnce(&mut Disk) -> T) -> T {
    let (mut disks, folder) = (lock(&DISKS), folder.canonicalize().unwrap());
    if !disks.iter().any(|it| it.folder == folder) {
        disks.push(Disk {
            folder: folder.clone(),
            ..Disk::default()
        });
    }
    work(disks.iter_mut().find(|it| it.folder == folder).unwrap())
}

/// From now on, its writes are remembered.
pub fn mind(folder: &Path) {
    on_disk(folder, |_| {});
}

pub fn fail_after(folder: &Path, operations: u32) {
    on_disk(folder, |it| it.life = Some(operations));
}

pub fn has_failed(folder: &Path) -> bool {
    on_disk(folder, |it| it.life == Some(0))
}

pub fn leave_room(folder: &Path, pages: Option<usize>) {
    on_disk(folder, |it| it.room = pages);
}

/// Brings the power back. Each sector is left as it was at any time since its sync. Gives how many went back.
pub fn restore(folder: &Path, random: &mut fastrand::Rng) -> usize {
    on_disk(folder, |disk| {
        let mut lost = 0;
        for (path, sectors) in disk.history.drain() {
            let (file, keeps) = (
                File::options().write(true).open(path).unwrap(),
                random.f32(),
            );
            for (offset, versions) in sectors {
                if random.f32() > keeps {
                    file.write_all_at(&versions[random.usize(..versions.len())], offset)
                        .unwrap();
                    lost += 1;
                }
            }
        }
        disk.life = None;
        lost
    })
}

/// `work` gets the disk that `file` is on, unless no test minds that.
fn operate<T>(
    file: &File,
    work: impl FnOnce(Option<&mut Disk>, PathBuf) -> io::Result<T>,
) -> io::Result<T> {
    let (path, mut disks) = (
        fs::read_link(format!("/proc/self/fd/{}", file.as_raw_fd()))?,
        lock(&DISKS),
    );
    let mut disk = disks.iter_mut().find(|it| path.starts_with(&it.folder));
    if let Some(life) = disk.as_mut().and_then(|it| it.life.as_mut()) {
        *life = life
            .checked_sub(1)
            .ok_or_else(|| io::Error::other("the power is off"))?;
    }
    work(disk, path)
}

pub fn write(file: &File, mut bytes: &[u8], offset: u64) -> io::Result<usize> {
    operate(file, |disk, path| {
        if let Some(disk) = disk {
            if let Some(room) = &mut disk.room {
                *room = room.checked_sub(1).ok_or(io::ErrorKind::StorageFull)?;
                bytes = &bytes[..4096];
            }
            let sectors = disk.history.entry(path).or_default();
            for at in (offset..offset + bytes.len() as u64).step_by(SECTOR) {
                let mut old = [0; SECTOR];
                file.read_at(&mut old, at)?;
                sectors.entry(at).or_default().push(old);
            }
        }
        file.write_at(bytes, offset)
    })
}

pub fn sync(file: &File) -> io::Result<()> {
    operate(file, |disk, path| {
        disk.map(|it| it.history.remove(&path));
        Ok(())
    })
}
