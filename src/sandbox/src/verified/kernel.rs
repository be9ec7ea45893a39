//! The kernel that is signed with an image.

use std::fs::{File, Permissions};
use std::io::{self, Seek, Write};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use jumpjack_base::TempFolder;
use jumpjack_error::{Context, Error, Result};
use jumpjack_rando::prepare::OPTIONS;
use jumpjack_verified::{Part, SignedKernel};
use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, memfd_create};

use super::VerifiedImage;
use crate::kernel::{GuestKernel, KernelFacts, Needs, prepare_afresh};
use crate::terminal::warn;

/// Prepares the kernel `named` in `folder`, unless it is prepared. The cache has no part in that.
pub fn kernel_to_publish(named: &Path, folder: &TempFolder) -> Result<SignedKernel> {
    let prepare = || {
        let file = folder.write("kernel", &prepare_afresh(named)?)?;
        let facts = KernelFacts::read(&file)?;
        GuestKernel::without_modules(file.clone(), &facts, Needs::default())?;
        // A list that was made when fewer options were looked for would deny the newer ones.
        let facts = serde_json::to_value((OPTIONS.len(), facts)).map_err(Error::new)?;
        Ok::<_, Error>(SignedKernel { file, facts })
    };
    prepare().context(|| format!("cannot publish the kernel {named:?}"))
}

/// A kernel that has been checked whole, in memory that nobody can change.
pub struct SealedKernel(File);

impl VerifiedImage {
    /// Its kernel, if it has one. The path is that of a process which has the descriptor.
    pub fn kernel(&self, needs: Needs) -> Result<Option<(GuestKernel, SealedKernel)>> {
        let get = || {
            let volume = self.volume(Part::Kernel)?;
            let mut bytes = vec![0; usize::try_from(volume.size()).map_err(Error::new)?];
            volume.read(&mut bytes, 0)?;
            volume.write_back().unwrap_or_else(|it| warn(&it));
            let sealed = SealedKernel::of(&bytes)?;
            let path = PathBuf::from(format!("/proc/self/fd/{}", sealed.0.as_raw_fd()));
            let signed = self.manifest.kernel_facts.clone().unwrap_or_default();
            let facts = match serde_json::from_value::<(usize, KernelFacts)>(signed) {
                Ok((count, facts)) if count == OPTIONS.len() => facts,
                _ => KernelFacts::read(&path)?,
            };
            Ok::<_, Error>((GuestKernel::without_modules(path, &facts, needs)?, sealed))
        };
        let has_kernel = self.manifest.parts().any(|it| it == Part::Kernel);
        (has_kernel.then(get).transpose())
            .context(|| format!("cannot use the kernel of {}", self.address))
    }
}

impl SealedKernel {
    fn of(bytes: &[u8]) -> io::Result<Self> {
        let mut file = File::from(memfd_create(
            "kernel",
            MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING,
        )?);
        file.write_all(bytes)?;
        fcntl_add_seals(
            &file,
            SealFlags::WRITE | SealFlags::GROW | SealFlags::SHRINK | SealFlags::SEAL,
        )?;
        Ok(Self(file))
    }

    /// For a jail or the emulated host, which no descriptor reaches. `folder` must be private.
    pub fn copy_into(mut self, folder: &TempFolder) -> Result<PathBuf> {
        let path = folder.path().join("kernel");
        let mut copy = || {
            let mut file = File::create_new(&path)?;
            self.0.rewind()?;
            io::copy(&mut self.0, &mut file)?;
            file.set_permissions(Permissions::from_mode(0o444))
        };
        copy().context(|| format!("cannot write {path:?}"))?;
        Ok(path)
    }
}

impl AsFd for SealedKernel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
