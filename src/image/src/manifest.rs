//! Choosing one container image from a layout, an archive or a registry, and listing its layers.

use std::collections::BTreeMap;
use std::io::Read;

use jumpjack_error::{Context, Error, Result};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer, Serialize};

use crate::blobs::{Blobs, Digest, parse_json};
use crate::{compression, damaged, quoted, too_large};

pub const LAYOUT_MARK: &str = "oci-layout";
const INDEX: &str = "index.json";
const DOCKER_MANIFEST: &str = "manifest.json";
const NAME_ANNOTATIONS: [&str; 2] = [
    "org.opencontainers.image.ref.name",
    "io.containerd.image.name",
];
/// Docker stops at 127.
const MAX_LAYERS: usize = 256;
const MAX_NESTED_INDEXES: usize = 4;

/// What a container image says of how to start it. A plain root says nothing.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
#[non_exhaustive]
pub struct Settings {
    /// The start of the command.
    #[serde(deserialize_with = "or_default")]
    pub entrypoint: Vec<String>,
    /// The rest of it.
    #[serde(deserialize_with = "or_default")]
    pub cmd: Vec<String>,
    /// Each is `NAME=VALUE`.
    #[serde(deserialize_with = "or_default")]
    pub env: Vec<String>,
    /// Empty if it names none.
    #[serde(deserialize_with = "or_default")]
    pub working_dir: String,
    /// `USER` or `USER:GROUP`, by name or number. Empty if it names none.
    #[serde(deserialize_with = "or_default")]
    pub user: String,
}

impl Settings {
    /// The image's own variables.
    pub fn environment(&self) -> impl Iterator<Item = (&str, &str)> {
        let usable = self.env.iter().filter(|it| !it.contains('\0'));
        usable.filter_map(|variable| variable.split_once('='))
    }
}

/// Go writes null for an empty list.
fn or_default<'de, D: Deserializer<'de>, T: Deserialize<'de> + Default>(
    from: D,
) -> Result<T, D::Error> {
    Option::deserialize(from).map(Option::unwrap_or_default)
}

pub struct Container {
    pub layers: Vec<Layer>,
    pub settings: Settings,
}

#[derive(Debug)]
pub struct Layer {
    /// Its file in a layout or an archive.
    pub name: String,
    /// The file as it is stored. Docker's archives do not describe that.
    pub stored: Option<Blob>,
    /// The digest of the tar in it.
    of_tar: Option<Digest>,
}

/// A file of an image, as an index or a manifest describes it.
#[derive(Debug)]
pub struct Blob {
    pub digest: Digest,
    /// Only a download needs it.
    pub size: Option<u64>,
}

/// A registry serves the two in different places.
#[derive(Clone, Copy)]
pub enum Document {
    Manifest,
    Configuration,
}

/// Gets the bytes of a document, which need not have been checked.
pub type Fetch<'a> = &'a dyn Fn(Document, &Blob) -> Result<Vec<u8>>;

impl Layer {
    /// Lets `work` read the tar in the layer's `file`, and then checks both.
    pub fn read(
        &self,
        file: &mut dyn Read,
        work: impl FnOnce(&mut dyn Read) -> Result<()>,
    ) -> Result<()> {
        let unpack = |file: &mut dyn Read| {
            let tar = &mut compression::unpacked(file)?;
            match &self.of_tar {
                Some(digest) => digest.check(tar, work),
                None => work(tar),
            }
        };
        match &self.stored {
            Some(blob) => blob.digest.check(file, unpack),
            None => unpack(file),
        }
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Saved {
    config: String,
    #[serde(default, deserialize_with = "or_default")]
    repo_tags: Vec<String>,
    layers: Vec<String>,
}

/// An index has the first field, and a manifest the others.
#[derive(Deserialize)]
struct Listing {
    #[serde(default, deserialize_with = "or_default")]
    manifests: Vec<Descriptor>,
    config: Option<Descriptor>,
    #[serde(default, deserialize_with = "or_default")]
    layers: Vec<Descriptor>,
}

#[derive(Deserialize, Default)]
struct Descriptor {
    /// Checked only when it is used: that of another platform may be of any kind.
    digest: String,
    size: Option<u64>,
    platform: Option<Platform>,
    #[serde(default, deserialize_with = "or_default")]
    annotations: BTreeMap<String, String>,
}

#[derive(Deserialize, Default)]
#[serde(default)]
struct Platform {
    os: String,
    architecture: String,
    #[serde(deserialize_with = "or_default")]
    variant: String,
}

#[derive(Deserialize)]
struct Configuration {
    #[serde(flatten)]
    platform: Platform,
    #[serde(default, deserialize_with = "or_default")]
    config: Settings,
    #[serde(default)]
    rootfs: RootFs,
}

#[derive(Deserialize, Default)]
struct RootFs {
    #[serde(default, deserialize_with = "or_default")]
    diff_ids: Vec<Digest>,
}

impl Platform {
    fn check(&self) -> Result<()> {
        let Self {
            os, architecture, ..
        } = self;
        if matches!((&**os, &**architecture), ("linux" | "", "amd64" | "")) {
            return Ok(());
        }
        Err(Error::new(format!(
            "it is built for {os}/{architecture}, not linux/amd64"
        ))
        .help("build or pull it with --platform linux/amd64"))
    }
}

/// A root may have a `manifest.json` of some other kind.
fn saved(blobs: &Blobs) -> Option<Vec<Saved>> {
    let is_archive = matches!(blobs, Blobs::Archive(_));
    is_archive
        .then(|| blobs.json::<Vec<Saved>>(DOCKER_MANIFEST, None).ok())?
        .filter(|list| !list.is_empty())
}

pub fn is_among(blobs: &Blobs) -> bool {
    saved(blobs).is_some() || blobs.open(LAYOUT_MARK).is_ok()
}

/// Where an archive is of both kinds, only Docker's manifest leaves out the platforms that were not
/// saved. But it has just one, which is that of the machine that saved it.
pub fn read(blobs: &Blobs, tag: Option<&str>) -> Result<Container> {
    checked(match saved(blobs).map(|it| read_saved(blobs, it, tag)) {
        Some(Ok(other)) if other.0.platform.check().is_err() => {
            read_layout(blobs, tag).unwrap_or(other)
        }
        Some(saved) => saved?,
        None => read_layout(blobs, tag)?,
    })
}

/// Reads the image whose manifest or index has `digest`.
pub fn read_from(digest: &Digest, fetch: Fetch) -> Result<Container> {
    let top = Descriptor {
        digest: digest.to_string(),
        ..Descriptor::default()
    };
    checked(follow(vec![top], None, fetch)?)
}

fn checked((configuration, layers): Parts) -> Result<Container> {
    configuration.platform.check()?;
    if layers.len() > MAX_LAYERS {
        return Err(too_large(format!(
            "it has {} layers, and the limit is {MAX_LAYERS}",
            layers.len()
        )));
    }
    Ok(Container {
        layers,
        settings: configuration.config,
    })
}

type Parts = (Configuration, Vec<Layer>);

fn different_layers() -> Error {
    damaged("its manifest and its configuration list different layers")
}

fn read_saved(blobs: &Blobs, list: Vec<Saved>, tag: Option<&str>) -> Result<Parts> {
    let image = choose(list, tag, |image| image.repo_tags.clone())?;
    let configuration: Configuration =
        blobs.json(&image.config, Digest::in_name(&image.config).as_ref())?;
    let digests = configuration.rootfs.diff_ids.clone();
    if digests.len() != image.layers.len() {
        return Err(different_layers());
    }
    let layers = image.layers.into_iter().zip(digests);
    let layers = layers.map(|(name, digest)| Layer {
        name,
        stored: None,
        of_tar: Some(digest),
    });
    Ok((configuration, layers.collect()))
}

fn read_layout(blobs: &Blobs, tag: Option<&str>) -> Result<Parts> {
    let index: Listing = blobs.json(INDEX, None)?;
    let fetch = |_, blob: &Blob| blobs.document(&blob.digest.path());
    follow(index.manifests, tag, &fetch)
}

/// Follows indexes down to the manifest for our platform.
fn follow(mut manifests: Vec<Descriptor>, mut tag: Option<&str>, fetch: Fetch) -> Result<Parts> {
    for depth in 0..MAX_NESTED_INDEXES {
        let mut candidates = for_our_platform(manifests)?;
        // Below the top they are variants of one image.
        candidates.truncate(if depth == 0 { usize::MAX } else { 1 });
        let chosen = choose(candidates, tag.take(), Descriptor::names)?;
        let listing: Listing = chosen.read(Document::Manifest, fetch)?;
        if let Some(config) = listing.config {
            let configuration: Configuration = config.read(Document::Configuration, fetch)?;
            let mut digests = configuration.rootfs.diff_ids.clone().into_iter();
            if ![0, listing.layers.len()].contains(&digests.len()) {
                return Err(different_layers());
            }
            let layer = |it: Descriptor| {
                it.blob().map(|blob| Layer {
                    name: blob.digest.path(),
                    stored: Some(blob),
                    of_tar: digests.next(),
                })
            };
            let layers = listing.layers.into_iter().map(layer);
            return Ok((configuration, layers.collect::<Result<_>>()?));
        }
        manifests = listing.manifests;
    }
    Err(damaged("its indexes lead to no manifest"))
}

/// Of the variants under one name it keeps the plainest, which runs on every host. Those come first.
fn for_our_platform(manifests: Vec<Descriptor>) -> Result<Vec<Descriptor>> {
    let fit = |it: &Descriptor| it.platform.as_ref().map_or(Ok(()), Platform::check);
    let (mut ours, others): (Vec<_>, Vec<_>) =
        manifests.into_iter().partition(|it| fit(it).is_ok());
    if ours.is_empty() {
        others.iter().try_for_each(fit)?;
    }
    let variant = |it: &Descriptor| {
        let named = it.platform.as_ref().map(|it| it.variant.as_str());
        named.filter(|it| *it != "v1").unwrap_or("").to_owned()
    };
    ours.sort_by_cached_key(|it| (it.platform.is_none(), variant(it)));
    let mut plainest = BTreeMap::new();
    ours.retain(|it| *plainest.entry(it.names()).or_insert(variant(it)) == variant(it));
    Ok(ours)
}

impl Descriptor {
    fn names(&self) -> Vec<String> {
        let name = |key: &&str| self.annotations.get(*key).cloned();
        NAME_ANNOTATIONS.iter().filter_map(name).collect()
    }

    fn blob(self) -> Result<Blob> {
        let (digest, size) = (self.digest.try_into()?, self.size);
        Ok(Blob { digest, size })
    }

    fn read<T: DeserializeOwned>(self, kind: Document, fetch: Fetch) -> Result<T> {
        let blob = self.blob()?;
        parse_json(&fetch(kind, &blob)?, Some(&blob.digest))
            .context(|| quoted(blob.digest.path().as_bytes()))
    }
}

/// The one with `tag`. Without a tag: the only one, else the one that is `latest`.
fn choose<T>(
    mut images: Vec<T>,
    tag: Option<&str>,
    names: impl Fn(&T) -> Vec<String>,
) -> Result<T> {
    if tag.is_none() && images.len() <= 1 {
        return images.pop().ok_or_else(|| damaged("it holds no image"));
    }
    let wanted = tag.unwrap_or("latest");
    let is_wanted = |name: &String| {
        name.strip_suffix(wanted)
            .is_some_and(|rest| rest.is_empty() || rest.ends_with([':', '/']))
    };
    let known: Vec<_> = images.iter().flat_map(&names).take(20).collect();
    images.retain(|image| names(image).iter().any(is_wanted));
    let cause = match (images.len(), tag) {
        (1, _) => return Ok(images.remove(0)),
        (0, Some(tag)) => format!("it has no image with the tag \"{tag}\""),
        _ => "it holds several images".into(),
    };
    Err(Error::new(cause).help(format!("write PATH:TAG, with one of {known:?}")))
}
