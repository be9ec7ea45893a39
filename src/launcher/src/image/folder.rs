//! Making an ext4 image of a root folder.

use std::fs::File;
use std::path::Path;
use std::process::Command;

use jumpjack_error::{Context, Result};

use super::survey::{BLOCK, Survey};
use crate::child::output_of;
use crate::places;

pub fn build(folder: &Path, survey: &Survey, image: &Path) -> Result<()> {
    let inodes = survey.entries + survey.entries / 8 + 1024;
    // Room to spare is free, since the file is sparse.
    let blocks = survey.blocks + survey.blocks / 8 + inodes / 8 + 4096;
    let file = File::create_new(image)?;
    file.set_len(blocks * BLOCK)?;
    output_of(
        Command::new(places::mke2fs()?)
            .args([
                "-q",
                "-t",
                "ext4",
                "-m",
                "0",
                "-O",
                "^has_journal,^resize_inode",
            ])
            .args(["-b", &BLOCK.to_string(), "-N", &inodes.to_string(), "-d"])
            .args([folder, image]),
    )
    .help(
        "every file in the folder must be readable by you, and the cache must have room for them",
    )?;
    Ok(file.sync_all()?)
}
