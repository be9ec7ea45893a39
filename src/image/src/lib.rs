//! Turns a folder, a tar, an OCI image layout or a `docker save` archive into an ext4 image.
//!
//! An image is untrusted, so nothing is unpacked: names and links only ever exist in a tree in memory,
//! and the files' bytes go straight to their blocks. That also keeps owners, modes and devices, which
//! `mke2fs` takes from real files that only root could make.
#![forbid(unsafe_code)]

mod acl;
mod attributes;
mod blobs;
mod blocks;
pub mod cache;
mod cached;
mod compression;
mod draft;
mod ext4;
mod folder;
mod holes;
mod layer;
mod manifest;
mod tar;
mod tree;

use std::io::Read;
use std::path::Path;

use blobs::Blobs;
pub use cached::Image;
use draft::{Draft, Limits};
pub use ext4::scratch;
pub use folder::attributes_of;
pub use holes::copy_sparsely;
use jumpjack_error::{Context, Error, Result};
use layer::Role;
pub use manifest::Settings;

/// What to convert.
pub enum Source<'a> {
    /// A tar, which may be compressed. It holds a root, an OCI image layout or what `docker save` writes.
    Archive(&'a mut dyn Read),
    /// The folder of an OCI image layout.
    Layout(&'a Path),
    /// A folder that is the root itself.
    Root(&'a Path),
}

/// Whether `folder` is an OCI image layout, and so not a root.
pub fn is_layout(folder: &Path) -> bool {
    folder.join(manifest::LAYOUT_MARK).exists()
}

/// Whether a file that begins with `start`, of 512 bytes if it has them, is worth converting.
pub fn is_archive(start: &[u8]) -> bool {
    compression::is_compressed(start) || tar::is_header(start)
}

/// Makes the file `image`, and gives the container's settings. `tag` chooses among several images.
/// An archive of a container takes its own size again, for a while, in the same folder.
pub fn convert(source: Source, tag: Option<&str>, image: &Path) -> Result<Settings> {
    let archive = match source {
        Source::Layout(folder) => return stack_layers(&Blobs::Folder(folder), tag, image),
        Source::Root(root) => {
            let mut draft = Draft::create(image, Limits::FOLDER)?;
            folder::read(root, &mut draft)?;
            return ext4::finish(draft).map(|()| Settings::default());
        }
        Source::Archive(archive) => archive,
    };
    // Whether it is a root or holds a container shows only at its end.
    let mut draft = Draft::create(image, Limits::ARCHIVE)?;
    layer::apply(
        &mut compression::unpacked(archive)?,
        Role::Plain,
        &mut draft,
    )?;
    let blobs = Blobs::Archive(&draft);
    if manifest::is_among(&blobs) {
        std::fs::remove_file(image)?;
        return stack_layers(&blobs, tag, image);
    }
    if let Some(tag) = tag {
        return Err(
            Error::new(format!("it is a plain tar, with no tag \"{tag}\""))
                .help("leave the tag out"),
        );
    }
    ext4::finish(draft)?;
    Ok(Settings::default())
}

fn stack_layers(blobs: &Blobs, tag: Option<&str>, image: &Path) -> Result<Settings> {
    let container = manifest::read(blobs, tag)?;
    let mut draft = Draft::create(image, Limits::ARCHIVE)?;
    for (number, layer) in (1..).zip(&container.layers) {
        (layer.read(blobs, |tar| layer::apply(tar, Role::Layer, &mut draft)))
            .context(|| format!("layer {number} of {}", container.layers.len()))?;
    }
    ext4::finish(draft)?;
    Ok(container.settings)
}

const MAKE_IT_AGAIN: &str = "save, copy or build the image again";

fn damaged(how: impl std::fmt::Display) -> Error {
    Error::new(how).help(MAKE_IT_AGAIN)
}

fn too_large(what: impl std::fmt::Display) -> Error {
    Error::new(what).help("make the image smaller, or give an ext4 file")
}

/// A name from an image, for a message.
fn quoted(name: &[u8]) -> String {
    format!(
        "\"{}\"",
        String::from_utf8_lossy(&name[..name.len().min(200)])
    )
}
