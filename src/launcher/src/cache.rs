//! `jumpjack cache`.

use std::path::Path;
use std::time::Duration;

use jumpjack_error::{Result, printable};
use jumpjack_image::cache::{self, PARTS, Part};

use crate::output::print;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Show what the cache holds
    List,
    /// Remove images, their layers and prepared kernels that are not in use, and all that is past its bound
    Prune {
        /// Also remove downloads and builds, except the default kernel and root, virtiofsd and passt
        #[arg(long, conflicts_with = "to_bounds")]
        all: bool,
        /// Remove only what is past its bound or has long been unused
        #[arg(long)]
        to_bounds: bool,
    },
}

impl Command {
    pub fn run(self) -> Result<()> {
        let cache = cache::folder()?;
        let Self::Prune { all, to_bounds } = self else {
            return PARTS.iter().try_for_each(|part| list(part, &cache));
        };
        let mut freed = 0;
        for part in &PARTS {
            let is_emptied = all || !(to_bounds || part.is_costly);
            for entry in part.prune(&cache, if is_emptied { 0 } else { part.bound()? })? {
                print(&format!("removed {}\n", name(&entry.path, &cache)))?;
                freed += entry.bytes;
            }
        }
        print(&format!("freed {}\n", size(freed)))
    }
}

fn list(part: &Part, cache: &Path) -> Result<()> {
    let entries = part.entries(cache);
    let total = size(entries.iter().map(|entry| entry.bytes).sum());
    let mut text = format!("{}: {total} of {}\n", part.name, size(part.bound()?));
    for entry in entries.iter().rev() {
        let usage = match entry.is_in_use {
            true => "in use".into(),
            false => format!("idle {}", roughly(entry.idle)),
        };
        let (size, name) = (size(entry.bytes), name(&entry.path, cache));
        text += &format!("  {size:>10}  {usage:<12}  {name}\n");
    }
    print(&text)
}

fn name(path: &Path, cache: &Path) -> String {
    printable(&path.strip_prefix(cache).unwrap_or(path).to_string_lossy())
}

fn size(bytes: u64) -> String {
    match bytes as f64 / f64::from(1 << 20) {
        mib @ ..1024.0 => format!("{mib:.1} MiB"),
        mib => format!("{:.1} GiB", mib / 1024.0),
    }
}

/// In its largest unit alone.
fn roughly(time: Duration) -> String {
    let exact = humantime::format_duration(Duration::from_secs(time.as_secs())).to_string();
    exact.split(' ').next().unwrap_or_default().into()
}
