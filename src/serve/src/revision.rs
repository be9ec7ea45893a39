//! One version of a function's code and settings, and the files that its sandboxes boot from.

use std::path::PathBuf;
use std::sync::{Arc, Mutex, Weak};

use jumpjack_base::lock;
use jumpjack_error::{Error, Result};
use jumpjack_image::Image;
use jumpjack_sandbox::{Cells, HeldFile};

use crate::plan::{Code, Function};

pub struct Revision {
    pub function: Function,
    /// The error is why no sandbox of it can start.
    disks: Result<Vec<HeldFile>>,
    /// Only its sandboxes keep that, so the cache can drop the disks of functions that are not called.
    converted_zip: Mutex<Weak<TaskDisk>>,
}

/// The disk for `/var/task`.
pub struct TaskDisk {
    pub path: PathBuf,
    _holds: Option<(Image, HeldFile)>,
}

impl Revision {
    pub fn new(function: Function, cells: &Cells) -> Arc<Self> {
        let code = match &function.code {
            Some(Code::Disk(disk)) => Some(disk),
            _ => None,
        };
        let disks = function.root.files().chain(code);
        let disks = disks.map(|it| cells.hold(it)).collect();
        Self::with(function, disks)
    }

    pub fn unusable(function: Function, why: Error) -> Arc<Self> {
        Self::with(function, Err(why))
    }

    fn with(function: Function, disks: Result<Vec<HeldFile>>) -> Arc<Self> {
        Arc::new(Self {
            function,
            disks,
            converted_zip: Mutex::default(),
        })
    }

    pub fn check(&self) -> Result<()> {
        self.disks.as_ref().map(drop).map_err(Error::clone)
    }

    /// It may have to convert a zip, which takes long.
    pub fn task_disk(&self, cells: &Cells) -> Result<Option<Arc<TaskDisk>>> {
        let disk = |path, _holds| Arc::new(TaskDisk { path, _holds });
        let zip = match &self.function.code {
            None => return Ok(None),
            Some(Code::Disk(path)) => return Ok(Some(disk(path.clone(), None))),
            Some(Code::Zip(zip)) => zip,
        };
        let mut converted = lock(&self.converted_zip);
        if let Some(disk) = converted.upgrade() {
            return Ok(Some(disk));
        }
        let image = Image::of_zip(zip)?;
        let held = cells.hold(&image.disk)?;
        let disk = disk(image.disk.clone(), Some((image, held)));
        *converted = Arc::downgrade(&disk);
        Ok(Some(disk))
    }
}
