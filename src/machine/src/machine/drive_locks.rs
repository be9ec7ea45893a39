//! Keeps other users away from a guest's images, except while it lies in a snapshot.

use std::fs::File;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use jumpjack_error::{Context, Error, ErrorKind, Result};

use crate::file_lock::FileId;
use crate::{Access, Drive, FileLock, MachineConfig, Pluggable, Pmem, Storage};

/// The longest tick of Linux's timer, which is how finely it dates a write.
const TICK: Duration = Duration::from_millis(10);

#[derive(Default)]
pub(super) struct DriveLocks(Vec<Image>);

pub(super) struct Image {
    kind: Pluggable,
    drive_id: String,
    file: Option<Arc<File>>,
    access: Access,
    is_shared: bool,
    lock: Option<FileLock>,
    /// The file as it was when the guest let go of it.
    left: Option<Version>,
}

#[derive(Clone, Copy, PartialEq)]
struct Version {
    size: u64,
    modified: SystemTime,
}

impl DriveLocks {
    /// For a boot.
    pub fn take(config: &MachineConfig) -> Result<Self> {
        let mut locks = Self(Image::all_of(config).collect());
        locks.take_back().map(|()| locks)
    }

    /// For a guest that is restored paused. It may yet be given other images, so those that are in
    /// use are no error until it resumes.
    pub fn take_free(config: &MachineConfig) -> Self {
        let take = |mut image: Image| {
            match image.acquire() {
                Ok(lock) => image.lock = lock,
                Err(_) => image.left = image.version(),
            }
            image
        };
        Self(Image::all_of(config).map(take).collect())
    }

    /// Takes every image that is not held, or none.
    pub fn take_back(&mut self) -> Result<()> {
        let acquire = |image: &Image| image.acquire().context(|| image.name());
        let taken: Vec<_> = self.0.iter().map(acquire).collect::<Result<_>>()?;
        for (image, lock) in self.0.iter_mut().zip(taken) {
            (image.lock, image.left) = (lock.or(image.lock.take()), None);
        }
        Ok(())
    }

    pub fn extend(&mut self, image: Option<Image>) {
        self.0.extend(image);
    }

    pub fn remove(&mut self, kind: Pluggable, id: &str) {
        self.0.retain(|it| !it.is(kind, id));
    }

    pub fn let_go(&mut self) {
        for image in self.0.iter_mut().filter(|image| image.lock.is_some()) {
            image.left = image.version();
            // A write in the same tick as the guest's last one would not show.
            let age = |left: Version| left.modified.elapsed().unwrap_or_default();
            if image.left.is_some_and(|left| age(left) < TICK) {
                std::thread::sleep(TICK);
            }
            image.lock = None;
        }
    }

    /// Locks `storage`, has `swap` give it to the drive, and only then lets go of the former one.
    pub fn replace(
        &mut self,
        drive_id: &str,
        storage: &Storage,
        swap: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let Some(old) = self
            .0
            .iter_mut()
            .find(|it| it.is(Pluggable::Drive, drive_id))
        else {
            return swap();
        };
        let mut new = Image {
            drive_id: drive_id.into(),
            file: storage.file(),
            lock: None,
            left: None,
            ..*old
        };
        new.left = old.left.filter(|_| old.id() == new.id());
        new.lock = match &new.file {
            Some(file) if old.lock.is_some() && old.id() == new.id() => {
                Some(FileLock::take_again(file.clone(), new.access))
            }
            _ => new.acquire().context(|| new.name())?,
        };
        new.left = None;
        swap().map(|()| *old = new)
    }

    /// Every image, held or not.
    pub fn files(&self) -> Vec<FileId> {
        self.0.iter().filter_map(Image::id).collect()
    }
}

impl Image {
    fn all_of(config: &MachineConfig) -> impl Iterator<Item = Self> {
        (config.drives.iter().map(Self::of_drive)).chain(config.pmem.iter().map(Self::of_pmem))
    }

    pub fn of_drive(drive: &Drive) -> Self {
        let storage = &drive.storage;
        Self::new(
            (Pluggable::Drive, &drive.id),
            storage.file(),
            storage.is_read_only(),
            drive.is_shared,
        )
    }

    pub fn of_pmem(pmem: &Pmem) -> Self {
        let file = &pmem.file;
        Self::new(
            (Pluggable::Pmem, &pmem.id),
            Some(file.file.clone()),
            file.is_read_only,
            pmem.is_shared,
        )
    }

    fn new(
        (kind, id): (Pluggable, &str),
        file: Option<Arc<File>>,
        is_read_only: bool,
        is_shared: bool,
    ) -> Self {
        Self {
            kind,
            drive_id: id.into(),
            file,
            access: match is_read_only {
                true => Access::Read,
                false => Access::Write,
            },
            is_shared,
            lock: None,
            left: None,
        }
    }

    pub fn locked(mut self) -> Result<Self> {
        self.lock = self.acquire()?;
        Ok(self)
    }

    fn is(&self, kind: Pluggable, id: &str) -> bool {
        self.kind == kind && self.drive_id == id
    }

    fn name(&self) -> String {
        let kind = if self.kind == Pluggable::Pmem {
            "pmem"
        } else {
            "drive"
        };
        format!("{kind} \"{}\"", self.drive_id)
    }

    fn id(&self) -> Option<FileId> {
        FileId::of_open(self.file.as_ref()?)
    }

    fn version(&self) -> Option<Version> {
        let status = self.file.as_ref()?.metadata().ok()?;
        Some(Version {
            size: status.len(),
            modified: status.modified().ok()?,
        })
    }

    /// The lock that it lacks, if any.
    fn acquire(&self) -> Result<Option<FileLock>> {
        let (Some(file), None, false) = (&self.file, &self.lock, self.is_shared) else {
            return Ok(None);
        };
        let lock = FileLock::take(file.clone(), self.access).map_err(|other| {
            let doing = if other == Access::Write { "writes to" } else { "reads" };
            Error::new(format!("its image is in use: another drive or program {doing} it")).with_kind(ErrorKind::Busy).help(
                "give this guest a copy; if its file system is made for several hosts, set \"shared\": true on every drive that has the image",
            )
        })?;
        if self.left.is_some() && self.left != self.version() {
            return Err(Error::new(
                "its image was written to while this guest was paused, so what the guest remembers of it is wrong",
            )
            .help(match self.kind {
                Pluggable::Pmem => "load the snapshot again, with a copy that was made at the snapshot",
                _ => "use PATCH /drives to give it a copy that was made at the snapshot",
            }));
        }
        Ok(Some(lock))
    }
}
