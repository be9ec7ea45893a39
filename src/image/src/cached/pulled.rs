//! Images by name, from a registry.
//!
//! A note for each name says which converted image it last stood for, so a cached name needs no network.

use std::fs;
use std::path::Path;
use std::time::Duration;

use jumpjack_error::{Context, Error, ErrorKind, Result};
use jumpjack_registry::{Name, Repository};

use super::keys::key_of;
use super::layers::Layers;
use super::{CONVERSION, Image, add, noted, pruning, write_note};
use crate::blobs::{Digest, Opened, check_json_size};
use crate::cache::{self, SOURCES};
use crate::manifest::{self, Blob, Container, Document, Layer};
use crate::progress::Progress;
use crate::{Drafted, damaged, finish, stack_layers, too_large};

/// How long a registry may stay silent.
const PATIENCE: Duration = Duration::from_secs(30);
/// Twice what an image's files may take.
const MAX_DOWNLOAD_GIB: u64 = 20;

/// When to ask a registry what a name stands for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Pull {
    /// Only if the cache has no image of that name.
    #[default]
    Missing,
    /// Each time. Only the layers that the cache lacks are downloaded.
    Always,
    /// Fail if the cache has no image of that name.
    Never,
}

pub fn image(name: &Name, pull: Pull) -> Result<Image> {
    let cache = cache::IMAGES.make_private_folder()?;
    let family = key_of(format!("{CONVERSION} pulled {name}"));
    let note = cache.join(SOURCES).join(&family);
    if pull != Pull::Always
        && let Some(image) = noted(&cache, &note)
    {
        return Ok(image);
    }
    if pull == Pull::Never {
        return Err(Error::new("it is not in the cache")
            .with_kind(ErrorKind::NotFound)
            .help("pull it once, with --pull missing"));
    }
    let pulled = fetch(name, &cache);
    // A failure may have added layers too.
    let warning = cache::LAYERS.keep_in_bounds().err();
    let (key, image) = pulled?;
    // The image that the name stood for until now is pruned as a source's earlier state is.
    let outdated = format!("{family}-");
    if let Some(former) = fs::read_to_string(&note).ok().filter(|it| *it != key) {
        let _ = fs::hard_link(
            &note,
            note.with_file_name(outdated.clone() + &key_of(former)),
        );
    }
    write_note(&cache, &note, &key)?;
    pruning::prune(&cache, &outdated);
    let warning = cache::IMAGES.keep_in_bounds().err().or(warning);
    Ok(Image { warning, ..image })
}

/// Gives the image that the registry has under `name` now, and its key.
fn fetch(name: &Name, cache: &Path) -> Result<(String, Image)> {
    let progress = Progress::shown(&name.to_string());
    progress.begin("asking the registry", None);
    let repository = Repository::open(name, PATIENCE)?;
    let container = describe(&repository)?;
    let Container { layers, settings } = &container;
    let key = key_of(format!("{CONVERSION} pulled {layers:?} {settings:?}"));
    if let Ok(image) = Image::in_cache(&cache.join(&key)) {
        return Ok((key, image));
    }
    let mut store = Layers::of(&repository)?;
    let image = download(layers, &mut store, &progress).and_then(|files| {
        // Another pull may have converted it meanwhile.
        Image::in_cache(&cache.join(&key)).or_else(|_| {
            add(cache, &key, |disk| {
                finish(stack(container, files, disk, &progress)?, &progress)
            })
        })
    });
    Ok((key, image.inspect_err(|error| store.tidy_after(error))?))
}

/// What the registry has under `name` now, as a draft in `file`.
pub(super) fn draft(name: &Name, file: &Path, progress: &Progress) -> Result<Drafted> {
    progress.begin("asking the registry", None);
    let repository = Repository::open(name, PATIENCE)?;
    let (container, mut store) = (describe(&repository)?, Layers::of(&repository)?);
    let drafted = download(&container.layers, &mut store, progress)
        .and_then(|files| stack(container, files, file, progress))
        .inspect_err(|error| store.tidy_after(error));
    let pruned = cache::LAYERS.keep_in_bounds();
    drafted.and_then(|drafted| pruned.map(|()| drafted))
}

fn stack(
    container: Container,
    layers: Vec<fs::File>,
    file: &Path,
    progress: &Progress,
) -> Result<Drafted> {
    let mut layers = layers.into_iter();
    let open = |_: &Layer| Opened::file(layers.next().expect("each layer has one"));
    stack_layers(container, open, file, progress)
}

/// The manifests and the configuration stay in memory.
fn describe(repository: &Repository) -> Result<Container> {
    let (first, digest) = repository.manifest(None)?;
    let top = Digest::try_from(digest)?;
    manifest::read_from(&top, &|kind, blob| match kind {
        Document::Manifest if blob.digest == top => Ok(first.clone()),
        Document::Manifest => (repository.manifest(Some(&blob.digest.to_string())))
            .map(|(bytes, _)| bytes)
            .context(|| "its manifest for linux/amd64"),
        Document::Configuration => configuration(repository, blob).context(|| "its configuration"),
    })
}

fn configuration(repository: &Repository, blob: &Blob) -> Result<Vec<u8>> {
    let (size, mut bytes) = (size_of_blob(blob)?, Vec::new());
    check_json_size(size)?;
    repository.blob(&blob.digest.to_string(), 0..size, |_, piece| {
        bytes.extend_from_slice(piece);
        Ok(())
    })?;
    Ok(bytes)
}

fn size_of_blob(blob: &Blob) -> Result<u64> {
    (blob.size).ok_or_else(|| damaged(format!("its manifest gives no size for {}", blob.digest)))
}

fn download(layers: &[Layer], store: &mut Layers, progress: &Progress) -> Result<Vec<fs::File>> {
    let blobs: Vec<_> = layers.iter().flat_map(|layer| &layer.stored).collect();
    let sizes = blobs.iter().copied().map(size_of_blob);
    let sizes = sizes.collect::<Result<Vec<_>>>()?;
    let total = sizes.iter().copied().fold(0, u64::saturating_add);
    if total > MAX_DOWNLOAD_GIB << 30 {
        return Err(too_large(format!(
            "its layers are larger than the limit of {MAX_DOWNLOAD_GIB} GiB"
        )));
    }
    progress.begin("downloading", Some(total));
    let (mut files, mut done) = (Vec::new(), 0);
    for (number, (blob, size)) in (1..).zip(blobs.into_iter().zip(sizes)) {
        let file = store.get(&blob.digest, size, |bytes| progress.reach(done + bytes));
        files.push(file.context(|| format!("layer {number} of {}", layers.len()))?);
        done += size;
        progress.reach(done);
    }
    Ok(files)
}
