//! Converting an image for publishing. The cache is not believed, so only its checked layers are used.

use std::fs::File;
use std::path::Path;

use jumpjack_error::{Context, Result};
use jumpjack_registry::Name;

use super::{Kind, Named, copy, pulled, unchanged_since};
use crate::cached::keys::state_key;
use crate::progress::Progress;
use crate::{Placement, Settings, ext4};

/// What is known of an image that [`arrange`] has made.
pub struct Arranged {
    /// The container's settings, if it was one.
    pub settings: Settings,
    /// An ext4 file has none, since it is only copied.
    pub placement: Option<Placement>,
}

/// Makes the ext4 file `disk` from what `named` names, with its files where `previous` has them, as far
/// as they fit. For a while that takes twice its size in the same folder.
pub fn arrange(named: &Path, previous: Placement, disk: &Path) -> Result<Arranged> {
    let progress = Progress::shown(&named.to_string_lossy());
    let scratch = disk.with_added_extension("draft");
    let (draft, settings) = match Name::of(named) {
        Some(name) => pulled::draft(&name, &scratch, &progress)?,
        None => {
            let Named { path, kind, tag } = Named::parse(named)?;
            let state = state_key(&path)?;
            progress.begin("reading", None);
            if kind == Kind::Ext4 {
                copy(&File::open(&path)?, &File::create_new(disk)?)?;
                return unchanged_since(&path, &state).map(|()| Arranged {
                    settings: Settings::default(),
                    placement: None,
                });
            }
            super::refuse_inside(disk, &path).help("publish to a store outside it")?;
            let read = kind.draft(&path, tag, &scratch, &progress)?;
            unchanged_since(&path, &state).map(|()| read)?
        }
    };
    std::fs::remove_file(scratch)?;
    progress.begin("writing the file system", None);
    let placement = Some(ext4::finish_placed(draft, previous, disk)?);
    Ok(Arranged {
        settings,
        placement,
    })
}
