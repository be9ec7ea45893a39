//! A cold start for one file, which leaves the rest of the machine's cache alone.

use std::fs::File;
use std::io;
use std::path::Path;
use std::time::Duration;

use memmap2::MmapOptions;
use rustix::fs::{Advice, fadvise};

/// Pages that are still being read ahead cannot go at once.
const ATTEMPTS: usize = 50;

/// Fails unless every page has really left the cache.
pub fn evict(path: &Path) -> io::Result<()> {
    let file = File::open(path)?;
    file.sync_all()?;
    for _ in 0..ATTEMPTS {
        fadvise(&file, 0, None, Advice::DontNeed)?;
        if cached_pages(&file)? == 0 {
            return Ok(());
        }
        std::thread::sleep(Duration::from_millis(10));
    }
    Err(io::Error::other(format!(
        "{} stays in the page cache; put --out on a disk, not on a tmpfs",
        path.display()
    )))
}

fn cached_pages(file: &File) -> io::Result<usize> {
    let mapping = MmapOptions::new().map_raw_read_only(file)?;
    let mut pages = vec![0_u8; mapping.len().div_ceil(4096)];
    let start = mapping.as_ptr().cast_mut().cast();
    // SAFETY: the range is mapped, and `pages` has a byte for each of its pages.
    if unsafe { libc::mincore(start, mapping.len(), pages.as_mut_ptr()) } != 0 {
        return Err(io::Error::last_os_error());
    }
    Ok(pages.iter().filter(|&page| page & 1 == 1).count())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_that_cannot_leave_memory_is_not_passed_off_as_cold() {
        crate::host::in_memory(|stage| {
            stage.write("file", [1; 10_000]);
            let error = evict(&stage.path("file")).unwrap_err().to_string();
            assert!(error.contains("stays in the page cache"), "{error}");
        });
    }
}
