//! The numbers of the command's user, which virtiofsd must know before the guest starts.

use std::io::{self, Read};
use std::path::Path;

use ext4_view::{Ext4, Ext4Error, Ext4Read};
use jumpjack_error::{Context, Error, Result};
use jumpjack_init::account::Account;
use jumpjack_verified::{Part, Volume};

use crate::verified::VerifiedImage;

const MAX_FILE: u64 = 16 << 20;

/// Where to read a root's users.
#[derive(Clone, Copy)]
pub enum RootDisk<'a> {
    /// An ext4 file.
    File(&'a Path),
    /// A verified image.
    Verified(&'a VerifiedImage),
}

struct Checked(Volume);

impl Ext4Read for Checked {
    fn read(
        &mut self,
        at: u64,
        buffer: &mut [u8],
    ) -> Result<(), Box<dyn std::error::Error + Send + Sync>> {
        self.0.read(buffer, at)?;
        // Its reader reports a cache that takes nothing.
        let _ = self.0.write_back();
        Ok(())
    }
}

/// The user and the group that `USER[:GROUP]` means in the ext4 image `root`.
pub fn find(named: &str, root: RootDisk) -> Result<[u32; 2]> {
    let is_number = |text: &str| text.parse::<u32>().is_ok();
    let [passwd, groups] = match named.split_once(':') {
        Some((user, group)) if is_number(user) && is_number(group) => Default::default(),
        _ => (accounts(root).context(|| "cannot read the root's users"))
            .help("give --user two numbers, as in 1000:1000")?,
    };
    Account::find(named, &passwd, &groups).map(|account| [account.user, account.group])
}

fn accounts(root: RootDisk) -> Result<[String; 2]> {
    let image = match root {
        RootDisk::File(path) => Ext4::load_from_path(path),
        RootDisk::Verified(image) => Ext4::load(Box::new(Checked(image.volume(Part::Disk)?))),
    };
    let image = image.map_err(Error::new)?;
    let read = |path| {
        let mut bytes = Vec::new();
        match image.open(path) {
            Ok(file) => _ = file.take(MAX_FILE).read_to_end(&mut bytes)?,
            Err(
                error @ (Ext4Error::Io(_) | Ext4Error::Incompatible(_) | Ext4Error::Corrupt(_)),
            ) => {
                return Err(error.into());
            }
            // Init too takes all but a file for an empty one.
            Err(_) => {}
        }
        io::Result::Ok(String::from_utf8_lossy(&bytes).into_owned())
    };
    Ok([read("/etc/passwd")?, read("/etc/group")?])
}
