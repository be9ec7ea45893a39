//! A replica's `/state`: filling it before the function starts, and finding what has changed since.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs::{self, File, Permissions};
use std::hash::{BuildHasher, Hasher, RandomState};
use std::io::{self, BufWriter, Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{PermissionsExt, lchown, symlink};
use std::path::Path;

use jumpjack_error::{Context, Error, Result};
use jumpjack_init::protocol::{Link, Report, Request, StateFolder};
use jumpjack_init::state::{FOLDER, Head, Kind, MAX_ENTRIES, MAX_PATH, MAX_PIECE};
use rustix::fs::{
    AtFlags, Dir, FallocateFlags, FileType, Mode, OFlags, ResolveFlags, fallocate, openat2,
    readlinkat, statat,
};
use rustix::mount::MountFlags;

use crate::mounts;

pub struct State {
    folder: File,
    limit: u32,
    /// Its key is secret, so the function cannot make a change that keeps a sum. Times would miss a write to a mapping.
    sums: RandomState,
    /// As the host last knew it.
    known: Listing,
}

type Listing = BTreeMap<Vec<u8>, (Head, u64)>;

/// In memory, whose limits a write runs into at the same point on every replica.
pub fn mount(settings: &StateFolder, root: &Path) -> Result<()> {
    let (
        StateFolder {
            limit,
            owner: (user, group),
        },
        inodes,
    ) = (settings, MAX_ENTRIES + 1);
    let options =
        format!("mode=755,uid={user},gid={group},size={limit},nr_inodes={inodes},huge=never");
    mounts::mount(
        "tmpfs",
        "tmpfs",
        &root.join(&FOLDER[1..]),
        MountFlags::NOSUID | MountFlags::NODEV,
        &options,
    )
}

impl State {
    /// Takes it from the host's next requests. No other process runs yet, and the host has checked the paths.
    pub fn restore(settings: &StateFolder, link: &Link, reader: &mut impl Read) -> Result<Self> {
        let (mut from, (user, group)) = (
            Pieces {
                link,
                reader,
                piece: Default::default(),
                is_over: false,
            },
            settings.owner,
        );
        while let Some(head) = Head::read(&mut from)? {
            let (path, mut bytes) = (
                Path::new(FOLDER).join(OsStr::from_bytes(&head.path)),
                (&mut from).take(head.size.into()),
            );
            let mut make = || {
                match head.kind {
                    Kind::Link => {
                        let mut target = Vec::new();
                        bytes.read_to_end(&mut target)?;
                        symlink(OsStr::from_bytes(&target), &path)?;
                        return lchown(&path, Some(user), Some(group));
                    }
                    Kind::File => {
                        let mut file =
                            BufWriter::with_capacity(MAX_PIECE, File::create_new(&path)?);
                        io::copy(&mut bytes, &mut file).and_then(|_| file.flush())?;
                    }
                    _ => fs::create_dir(&path)?,
                }
                lchown(&path, Some(user), Some(group))?;
                fs::set_permissions(&path, Permissions::from_mode(head.mode.into()))
            };
            make()
                .context(|| format!("cannot restore {path:?}"))
                .help("raise the function's state and memory")?;
        }
        let mut state = Self {
            folder: File::open(FOLDER)?,
            limit: settings.limit,
            sums: RandomState::new(),
            known: Listing::new(),
        };
        state.known = state.list()?;
        Ok(state)
    }

    /// Sends the host a record for each path that has changed.
    pub fn send_changes(&mut self, link: &Link) -> Result<()> {
        let now = self.list()?;
        let removed = self.known.keys().filter(|it| !now.contains_key(*it));
        let removed = removed.map(|path| Head {
            path: path.clone(),
            kind: Kind::Removed,
            mode: 0,
            size: 0,
        });
        let changed = now
            .iter()
            .filter(|(path, it)| self.known.get(*path) != Some(it));
        let mut heads: Vec<_> = removed.chain(changed.map(|it| it.1.0.clone())).collect();
        heads.sort_by(|one, other| one.path.cmp(&other.path));
        let mut to = BufWriter::with_capacity(MAX_PIECE, ToHost(link));
        for head in heads {
            head.write(&mut to)?;
            self.copy(&head, &mut to)?;
        }
        to.flush()?;
        self.known = now;
        Ok(link.send(Report::Compared, &[])?)
    }

    /// The function owns the folder, and could lead root anywhere with a link.
    fn open(&self, path: &[u8], flags: OFlags) -> io::Result<OwnedFd> {
        let (flags, how) = (
            flags | OFlags::CLOEXEC,
            ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS,
        );
        Ok(openat2(
            &self.folder,
            if path.is_empty() { b"." } else { path },
            flags,
            Mode::empty(),
            how,
        )?)
    }

    fn copy(&self, head: &Head, to: &mut impl Write) -> io::Result<()> {
        match head.kind {
            Kind::File => {
                let file = File::from(self.open(&head.path, OFlags::NONBLOCK | OFlags::NOATIME)?);
                io::copy(&mut file.take(head.size.into()), to).map(drop)
            }
            Kind::Link => {
                let link = self.open(&head.path, OFlags::PATH | OFlags::NOFOLLOW)?;
                to.write_all(readlinkat(link, "", Vec::new())?.as_bytes())
            }
            _ => Ok(()),
        }
    }

    fn list(&self) -> Result<Listing> {
        let (mut listing, mut folders, mut room) =
            (Listing::new(), vec![Vec::new()], self.limit.into());
        let mut sum = BufWriter::with_capacity(64 << 10, Sum(self.sums.build_hasher()));
        while let Some(parent) = folders.pop() {
            let folder = self.open(&parent, OFlags::DIRECTORY)?;
            for entry in Dir::read_from(&folder).map_err(io::Error::from)? {
                let entry = entry.map_err(io::Error::from)?;
                let path = match (entry.file_name().to_bytes(), &parent[..]) {
                    (b"." | b"..", _) => continue,
                    (name, []) => name.into(),
                    (name, parent) => [parent, name].join(&b'/'),
                };
                let about = format!("{FOLDER}/{}", path.escape_ascii());
                let status = statat(&folder, entry.file_name(), AtFlags::SYMLINK_NOFOLLOW)
                    .map_err(io::Error::from);
                let status = status?;
                let head = describe(path, &status, &mut room).context(|| about)?;
                // A replica that is restored has no holes, and must have as much room left as this one.
                if head.kind == Kind::File && status.st_blocks * 512 < status.st_size {
                    let file = self.open(&head.path, OFlags::WRONLY | OFlags::NONBLOCK)?;
                    fallocate(file, FallocateFlags::KEEP_SIZE, 0, head.size.into())
                        .map_err(io::Error::from)?;
                }
                self.copy(&head, &mut sum).and_then(|()| sum.flush())?;
                folders.extend((head.kind == Kind::Folder).then(|| head.path.clone()));
                let Sum(hasher) = std::mem::replace(sum.get_mut(), Sum(self.sums.build_hasher()));
                listing.insert(head.path.clone(), (head, hasher.finish()));
            }
        }
        Ok(listing)
    }
}

/// It takes its size from `room`.
fn describe(path: Vec<u8>, status: &rustix::fs::Stat, room: &mut u64) -> Result<Head> {
    let (kind, size) = match FileType::from_raw_mode(status.st_mode) {
        _ if path.len() > MAX_PATH => {
            return Err(Error::new(format!(
                "its path has more than {MAX_PATH} bytes"
            )));
        }
        FileType::Directory => (Kind::Folder, 0),
        FileType::RegularFile | FileType::Symlink if status.st_nlink > 1 => {
            return Err(Error::new("it is a hard link, which the state cannot keep"));
        }
        FileType::RegularFile => (Kind::File, status.st_size),
        FileType::Symlink => (Kind::Link, status.st_size),
        _ => {
            return Err(Error::new(
                "it is a socket or a FIFO, which the state cannot keep",
            ));
        }
    };
    let size = u32::try_from(size)
        .ok()
        .filter(|&it| kind.room(it.into()) <= *room);
    let size =
        size.ok_or_else(|| Error::new("with its holes, it takes the state past its limit"))?;
    *room -= kind.room(size.into());
    Ok(Head {
        path,
        kind,
        mode: (status.st_mode & 0o777)
            .try_into()
            .expect("it has nine bits"),
        size,
    })
}

struct Sum(std::hash::DefaultHasher);

impl Write for Sum {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.write(bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

struct ToHost<'a>(&'a Link);

impl Write for ToHost<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let piece = &bytes[..bytes.len().min(MAX_PIECE)];
        self.0.send(Report::Changes, piece).map(|()| piece.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

struct Pieces<'a, R> {
    link: &'a Link,
    reader: &'a mut R,
    piece: io::Cursor<Vec<u8>>,
    is_over: bool,
}

impl<R: Read> Read for Pieces<'_, R> {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        loop {
            let count = self.piece.read(bytes)?;
            if count > 0 || self.is_over || bytes.is_empty() {
                return Ok(count);
            }
            let (Request::Restore, piece) = self.link.receive(self.reader)? else {
                return Err(io::Error::other("the host's request is out of turn"));
            };
            (self.is_over, self.piece) = (piece.is_empty(), io::Cursor::new(piece));
        }
    }
}
