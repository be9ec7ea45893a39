//! Zeroing the free blocks of an ext4 file. They may hold deleted secrets, and would have to be fetched.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::process::Command;

use jumpjack_base::sparse::punch;
use jumpjack_error::{Context, Result};

use crate::invalid;

/// e2fsprogs knows every layout that ext4 has.
pub fn erase(disk: &Path) -> Result<()> {
    let mut path = std::env::var_os("PATH").unwrap_or_default();
    path.push(":/usr/sbin:/sbin");
    let listed = Command::new("dumpe2fs")
        .env("PATH", path)
        .env("LC_ALL", "C")
        .arg(disk)
        .output();
    let listed = (listed.context(|| "cannot start dumpe2fs"))
        .help("install e2fsprogs, to publish an ext4 file")?;
    let text = String::from_utf8_lossy(&listed.stdout);
    // A label or a mount point is printed as it is, so the first lines are not to be relied on.
    let field = |name: &str| {
        text.lines()
            .rev()
            .find_map(|it| Some(it.strip_prefix(name)?.trim()))
    };
    let is_clean = listed.status.success()
        && field("Filesystem state:") == Some("clean")
        && field("Filesystem features:").is_some_and(|it| !it.contains("needs_recovery"));
    let unclean = || {
        invalid("the ext4 file is mounted, damaged or was not unmounted").help("run e2fsck on it")
    };
    let size = field("Block size:").and_then(|it| it.parse::<u64>().ok());
    let size = size.filter(|_| is_clean).ok_or_else(unclean)?;
    let file = File::options().write(true).open(disk)?;
    let length = file.metadata()?.len();
    let groups = text.rsplit_once("\nGroup 0:").ok_or_else(unclean)?.1;
    let lists = groups
        .lines()
        .filter_map(|it| it.strip_prefix("  Free blocks: "));
    for range in lists
        .flat_map(|it| it.split(", "))
        .filter(|it| !it.is_empty())
    {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        let offset = |block: &str| {
            block
                .parse::<u64>()
                .ok()?
                .checked_mul(size)
                .filter(|&it| it < length)
        };
        let (start, last) = offset(first).zip(offset(last)).ok_or_else(unclean)?;
        if !punch(&file, start..last + size)? {
            (start..last + size)
                .step_by(1024)
                .try_for_each(|at| file.write_all_at(&[0; 1024], at))?;
        }
    }
    Ok(())
}
