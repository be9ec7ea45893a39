//! The host's cache of blocks: a sparse file for each disk or kernel, with its tree after its data.
//!
//! Anyone may have changed it. So there is no record of what is there or right, and no kill or full disk
//! can leave it in a wrong state: a block that fails its check is only missing.

mod finder;

use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use finder::Finder;
use jumpjack_base::{MIB, lock};
use jumpjack_error::{Context, Error, ErrorKind, Result};
use jumpjack_image::cache::{self, VERIFIED};
use rustix::fs::{Mode, OFlags};

use crate::tree::{self, Block, Hash, Wanted};

/// The bound is looked at again after so many bytes.
const STEP: u64 = 16 * MIB;
const MAKE_ROOM: &str = "make room in the cache, or point XDG_CACHE_HOME at a larger disk";

/// The cache's folder, which is made if need be. It is private, unless it has been set up for a group.
pub fn folder() -> Result<PathBuf> {
    let folder = VERIFIED.make_folder()?;
    match is_shared(&folder) {
        true => Ok(folder),
        false => VERIFIED.make_private_folder(),
    }
}

/// A folder inherits the bit for the group from its parent, and no umask gives both that and the right to write.
fn is_shared(folder: &Path) -> bool {
    const FOR_GROUP_ALONE: u32 = 0o2770;
    folder
        .metadata()
        .is_ok_and(|it| it.mode() & 0o2777 == FOR_GROUP_ALONE)
}

/// Opens a file of the cache. Anything else in its place could lead our writes to another file.
fn open(path: &Path, flags: OFlags) -> io::Result<File> {
    let flags = flags | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
    let file = File::from(rustix::fs::open(path, flags, Mode::from_raw_mode(0o660))?);
    let status = file.metadata()?;
    if !status.is_file() || status.nlink() != 1 {
        return Err(io::ErrorKind::InvalidData.into());
    }
    Ok(file)
}

/// Makes the file if need be, in place of whatever cannot be used.
fn create(path: &Path) -> io::Result<File> {
    let create = || open(path, OFlags::RDWR | OFlags::CREATE);
    let file = create().or_else(|error| {
        let removed = fs::remove_file(path).or_else(|_| fs::remove_dir_all(path));
        removed.map_err(|_| error).and_then(|()| create())
    })?;
    // The folder decides who gets in. Where this fails, the file has the mode already.
    let _ = file.set_permissions(Permissions::from_mode(0o660));
    Ok(file)
}

/// The first bytes of a hash. Two that collide only cost a fetch.
fn key_of(hash: &Hash) -> i64 {
    i64::from_be_bytes(*hash.first_chunk().expect("it is longer"))
}

fn name_of(entry: i64) -> String {
    format!("{entry:016x}")
}

/// The blocks of one disk or kernel on this host. They stay in the cache while this lives.
pub struct Cached {
    folder: PathBuf,
    id: i64,
    entry: File,
    /// A copy that holds the data in the entry's place.
    local: Option<File>,
    /// Of data.
    blocks: u32,
    finder: Mutex<Finder>,
    /// What may still be written before the bound is looked at again.
    room: Mutex<u64>,
    _hold: File,
}

impl Cached {
    pub fn open(root: &Hash, blocks: u32, local: Option<File>) -> Result<Self> {
        let (folder, id) = (folder()?, key_of(root));
        let path = folder.join(name_of(id));
        // A pruner may take the file between the two steps.
        let hold = || create(&path).and_then(|_| cache::hold(&path));
        let opened = hold()
            .or_else(|_| hold())
            .and_then(|hold| Ok((hold, create(&path)?)));
        let (_hold, entry) = opened
            .context(|| format!("cannot open {path:?}"))
            .help(MAKE_ROOM)?;
        Ok(Self {
            finder: Finder::in_folder(&folder).into(),
            room: 0.into(),
            folder,
            id,
            entry,
            local,
            blocks,
            _hold,
        })
    }

    pub fn turn_finder_off(&self) {
        lock(&self.finder).is_off = true;
    }

    pub fn local(&self) -> Option<&File> {
        self.local.as_ref()
    }

    /// The local copy, if that is where this block belongs.
    pub fn local_for(&self, position: u32) -> Option<&File> {
        self.local().filter(|_| position < self.blocks)
    }

    /// What cannot be read is left as zeros, and so fails its check.
    pub fn read(&self, first: u32, blocks: &mut [Block]) {
        let file = self.local_for(first).unwrap_or(&self.entry);
        if file
            .read_exact_at(blocks.as_flattened_mut(), tree::bytes(first))
            .is_err()
        {
            for (block, position) in blocks.iter_mut().zip(first..) {
                if file.read_exact_at(block, tree::bytes(position)).is_err() {
                    block.fill(0);
                }
            }
        }
    }

    /// Whether some image is said to have this block.
    pub fn may_have(&self, hash: &Hash) -> bool {
        !lock(&self.finder).places(key_of(hash)).is_empty()
    }

    /// The block with this hash, from any image on the host. It has been checked.
    pub fn find(&self, hash: &Hash) -> Option<Block> {
        let places = lock(&self.finder).places(key_of(hash));
        places.into_iter().find_map(|(entry, position)| {
            let mut block = [[0; tree::BLOCK]];
            if entry == self.id {
                self.read(position, &mut block);
            } else {
                let file = open(&self.folder.join(name_of(entry)), OFlags::RDONLY).ok()?;
                file.read_exact_at(&mut block[0], tree::bytes(position))
                    .ok()?;
            }
            (tree::hash(&block[0]) == *hash).then_some(block[0])
        })
    }

    /// Lets other images find blocks that are here, or are about to be.
    pub fn announce(&self, blocks: impl Iterator<Item = Wanted>) {
        let rows: Vec<_> = blocks.map(|it| (key_of(&it.hash), it.position)).collect();
        lock(&self.finder).add(self.id, &rows);
    }

    /// Takes room for writing these positions.
    pub fn reserve(&self, positions: impl Iterator<Item = u32>) -> Result<()> {
        let needed = positions.filter(|&it| self.local_for(it).is_none()).count() * tree::BLOCK;
        let (needed, mut room) = (needed as u64, lock(&self.room));
        if *room < needed {
            *room = self.make_room(needed)?;
        }
        *room -= needed;
        Ok(())
    }

    fn make_room(&self, needed: u64) -> Result<u64> {
        let (cache, bound) = (cache::folder()?, VERIFIED.bound()?);
        let step = STEP.min(bound / 16).max(needed);
        let mut finder = lock(&self.finder);
        let _hold = finder.hold();
        // The finder grows with the blocks.
        let taken = step + step / 8;
        VERIFIED.prune(&cache, bound.saturating_sub(taken))?;
        finder.forget_all_but(|entry| self.folder.join(name_of(entry)).exists());
        if VERIFIED
            .entries(&cache)
            .iter()
            .map(|it| it.bytes)
            .sum::<u64>()
            + taken
            > bound
        {
            return Err(Error::new("the images in use fill the cache to its bound")
                .with_kind(ErrorKind::Exhausted)
                .help("raise JUMPJACK_CACHE_SIZE"));
        }
        Ok(step)
    }

    pub fn write(&self, position: u32, block: &Block) -> Result<()> {
        let write = |file: &File| file.write_all_at(block, tree::bytes(position));
        match self.local_for(position) {
            Some(local) => (write(local).context(|| "cannot write to the local copy"))
                .help("make room on its disk"),
            None => (write(&self.entry).context(|| "cannot write to the cache")).help(MAKE_ROOM),
        }
    }
}
