//! The numbers of the command's user, which virtiofsd must know before the guest starts.

use std::io::{self, Read};
use std::path::Path;

use ext4_view::{Ext4, Ext4Error};
use jumpjack_error::{Context, Error, Result};
use jumpjack_init::account::Account;

const MAX_FILE: u64 = 16 << 20;

/// The user and the group that `USER[:GROUP]` means in the ext4 image `root`.
pub fn find(named: &str, root: &Path) -> Result<[u32; 2]> {
    let is_number = |text: &str| text.parse::<u32>().is_ok();
    let [passwd, groups] = match named.split_once(':') {
        Some((user, group)) if is_number(user) && is_number(group) => Default::default(),
        _ => (accounts(root).context(|| "cannot read the root's users"))
            .help("give --user two numbers, as in 1000:1000")?,
    };
    Account::find(named, &passwd, &groups).map(|account| [account.user, account.group])
}

fn accounts(root: &Path) -> Result<[String; 2]> {
    let image = Ext4::load_from_path(root).map_err(Error::new)?;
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
