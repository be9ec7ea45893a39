//! Turns a folder, a tar, an OCI image layout, a `docker save` archive, an image in a registry or a
//! function's zip into an ext4 image.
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
mod progress;
mod tar;
mod tree;
mod zip;

use std::fs::File;
use std::io::Read;
use std::path::Path;

use blobs::{Blobs, Opened};
pub use cached::{Arranged, Image, Pull, arrange};
pub use compression::unpacked;
use draft::{Draft, Limits};
pub use ext4::{Placement, scratch};
pub use folder::attributes_of;
pub use holes::{copy_sparsely, is_zero};
use jumpjack_error::{Context, Error, Result};
use layer::Role;
pub use manifest::Settings;
use manifest::{Container, Layer};
pub use progress::Progress;

/// What to convert.
pub enum Source<'a> {
    /// A tar, which may be compressed. It holds a root, an OCI image layout or what `docker save` writes.
    Archive(&'a mut dyn Read),
    /// The folder of an OCI image layout.
    Layout(&'a Path),
    /// A folder that is the root itself.
    Root(&'a Path),
    /// A Lambda deployment package, whose root becomes the image's.
    Zip(&'a File),
}

/// Whether `folder` is an OCI image layout, and so not a root.
pub fn is_layout(folder: &Path) -> bool {
    folder.join(manifest::LAYOUT_MARK).exists()
}

/// Whether `named` is `docker://...`, and so no path.
pub fn is_in_registry(named: &Path) -> bool {
    jumpjack_registry::Name::of(named).is_some()
}

/// Whether `path` is a file that can be read, and that begins as a zip does.
pub fn is_zip(path: &Path) -> bool {
    let mut start = [0; 4];
    // Opening a FIFO would wait for a writer.
    path.is_file()
        && (File::open(path).and_then(|mut file| file.read_exact(&mut start))).is_ok()
        && zip::is_start(&start)
}

/// Whether a file that begins with `start`, of 512 bytes if it has them, is worth converting.
pub fn is_archive(start: &[u8]) -> bool {
    compression::is_compressed(start) || tar::is_header(start)
}

/// Makes the file `image`, and gives the container's settings. `tag` chooses among several images.
/// An archive of a container takes its own size again, for a while, in the same folder.
pub fn convert(source: Source, tag: Option<&str>, image: &Path) -> Result<Settings> {
    let progress = Progress::default();
    finish(read(source, tag, image, &progress)?, &progress)
}

/// A draft that has all of an image's files, and the container's settings.
type Drafted = (Draft, Settings);

fn read(source: Source, tag: Option<&str>, image: &Path, progress: &Progress) -> Result<Drafted> {
    let convert_container = |blobs: &Blobs| {
        let container = manifest::read(blobs, tag)?;
        stack_layers(container, |layer| blobs.open(&layer.name), image, progress)
    };
    let archive = match source {
        Source::Layout(folder) => return convert_container(&Blobs::Folder(folder)),
        Source::Root(root) => {
            let mut draft = Draft::create(image, Limits::FOLDER)?;
            folder::read(root, &mut draft, progress)?;
            return Ok((draft, Settings::default()));
        }
        Source::Zip(zip) => {
            let mut draft = Draft::create(image, Limits::ARCHIVE)?;
            zip::read(zip, &mut draft)?;
            return Ok((draft, Settings::default()));
        }
        Source::Archive(archive) => archive,
    };
    // Whether it is a root or holds a container shows only at its end.
    let mut draft = Draft::create(image, Limits::ARCHIVE)?;
    layer::apply(
        &mut compression::unpacked(progress.counting(archive))?,
        Role::Plain,
        &mut draft,
    )?;
    let blobs = Blobs::Archive(&draft);
    if manifest::is_among(&blobs) {
        std::fs::remove_file(image)?;
        return convert_container(&blobs);
    }
    if let Some(tag) = tag {
        return Err(
            Error::new(format!("it is a plain tar, with no tag \"{tag}\""))
                .help("leave the tag out"),
        );
    }
    Ok((draft, Settings::default()))
}

/// `open` is called for each layer in turn.
fn stack_layers<'a>(
    container: Container,
    mut open: impl FnMut(&Layer) -> Result<Opened<'a>>,
    image: &Path,
    progress: &Progress,
) -> Result<Drafted> {
    let mut draft = Draft::create(image, Limits::ARCHIVE)?;
    for (number, layer) in (1..).zip(&container.layers) {
        let which = format!("layer {number} of {}", container.layers.len());
        let file = open(layer).context(|| &which)?;
        progress.begin(format!("converting {which}"), Some(file.size));
        let apply = |tar: &mut dyn Read| layer::apply(tar, Role::Layer, &mut draft);
        (layer.read(&mut progress.counting(file.bytes), apply)).context(|| which)?;
    }
    Ok((draft, container.settings))
}

fn finish((draft, settings): Drafted, progress: &Progress) -> Result<Settings> {
    progress.begin("writing the file system", None);
    ext4::finish(draft).map(|()| settings)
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
