//! Turns what `--rootfs` or `--function` names into an ext4 image, once.
//!
//! The cache has a folder for each image, named after its source's content. A note for each state of
//! each source says which that is, so an unchanged source is not read again.

mod afresh;
mod keys;
mod layers;
mod pruning;
mod pulled;
mod zipped;

use std::ffi::OsStr;
use std::fs::{self, File, Permissions};
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

pub use afresh::{Arranged, arrange};
use jumpjack_base::TempFolder;
use jumpjack_base::output::{PRIVATE, write_atomically};
use jumpjack_error::{Context, Error, Result};
use jumpjack_registry::Name;
use keys::{content_key, key_of, state_key};
pub use pulled::Pull;

use crate::cache::{self, SOURCES};
use crate::progress::Progress;
use crate::{Drafted, Settings, Source};

const KINDS: &str = "give a root folder, a tar, an OCI image layout, an archive from `docker save`, an ext4 file, or docker://REGISTRY/NAME:TAG";
const EXT_MAGIC: (usize, &[u8]) = (1080, &[0x53, 0xef]);
/// Count this up when a source would be converted differently.
const CONVERSION: u32 = 2;
const DISK: &str = "disk.ext4";
const SETTINGS: &str = "settings.json";

/// An ext4 image, which stays in the cache for as long as this lives.
pub struct Image {
    /// The absolute path of the ext4 file.
    pub disk: PathBuf,
    /// The container's settings, if it was one.
    pub settings: Settings,
    /// Why the cache could not be pruned after it was added.
    pub warning: Option<Error>,
    _lock: Option<File>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Kind {
    Root,
    Layout,
    Archive,
    Ext4,
    Zip,
}

impl Image {
    /// Converts what `named` names, unless the cache has it. An ext4 file is used where it lies.
    pub fn of(named: &Path) -> Result<Self> {
        Self::pulled(named, Pull::Missing)
    }

    /// As [`Image::of`], where `pull` says when to ask the registry for a `docker://` name.
    pub fn pulled(named: &Path, pull: Pull) -> Result<Self> {
        Self::find(named, pull, None)
    }

    /// As [`Image::of`], but an ext4 file is copied, so that nothing can change the image while it is
    /// in use. `lock` keeps writers from that file until its result is dropped.
    pub fn immutable<L>(named: &Path, lock: impl Fn(File) -> Result<L>) -> Result<Self> {
        let copy_locked = |source: &Path, disk: &Path| {
            let from = File::open(source)?;
            let _lock = lock(from.try_clone()?)?;
            copy(&from, &File::create_new(disk)?)
        };
        Self::find(named, Pull::Missing, Some(&copy_locked))
    }

    /// Converts a Lambda deployment package, unless the cache has it. The disk's root is the zip's,
    /// and any user can read all of it.
    ///
    /// An error has the kind `Invalid` only if the zip is at fault, and then names nothing of the host.
    pub fn of_zip(zip: &Path) -> Result<Self> {
        zipped::image(zip)
    }

    fn find(named: &Path, pull: Pull, copy: Option<Copier>) -> Result<Self> {
        if let Some(name) = Name::of(named) {
            return pulled::image(&name, pull);
        }
        let Named { path, kind, tag } = Named::parse(named)?;
        if kind == Kind::Ext4 && copy.is_none() {
            return Ok(Self {
                disk: path,
                settings: Settings::default(),
                warning: None,
                _lock: None,
            });
        }
        let source = &path;
        Conversion {
            source,
            kind,
            tag,
            copy,
        }
        .cached()
    }

    fn in_cache(folder: &Path) -> Result<Self> {
        let (lock, disk) = (cache::hold(folder)?, folder.join(DISK));
        disk.metadata()?;
        let settings =
            serde_json::from_slice(&fs::read(folder.join(SETTINGS))?).map_err(Error::new)?;
        Ok(Self {
            disk,
            settings,
            warning: None,
            _lock: Some(lock),
        })
    }
}

/// An image on this host.
struct Named<'a> {
    /// Absolute, and free of links.
    path: PathBuf,
    kind: Kind,
    tag: Option<&'a str>,
}

impl<'a> Named<'a> {
    fn parse(named: &'a Path) -> Result<Self> {
        let (path, tag) = without_tag(named);
        let path = path.canonicalize().help(KINDS)?;
        let kind = kind_of(&path).help(KINDS)?;
        if let (Some(tag), Kind::Ext4 | Kind::Root) = (tag, kind) {
            return Err(Error::new(format!(
                "{path:?} is no container image, and has no tag \"{tag}\""
            ))
            .help("check the path, or leave the tag out"));
        }
        Ok(Self { path, kind, tag })
    }
}

impl Kind {
    /// Reads a root, a layout or an archive into a draft in `file`.
    fn draft(
        self,
        source: &Path,
        tag: Option<&str>,
        file: &Path,
        progress: &Progress,
    ) -> Result<Drafted> {
        let read = |source| crate::read(source, tag, file, progress);
        match self {
            Self::Root => read(Source::Root(source)),
            Self::Layout => read(Source::Layout(source)),
            _ => read(Source::Archive(&mut File::open(source)?)),
        }
    }
}

fn refuse_inside(image: &Path, source: &Path) -> Result<()> {
    if image.starts_with(source) {
        return Err(Error::new(format!(
            "its image would be made inside it, in {image:?}"
        )));
    }
    Ok(())
}

/// An image of a source that has changed could be a mix of two states.
fn unchanged_since(source: &Path, state: &str) -> Result<()> {
    if state_key(source)? != state {
        return Err(
            Error::new("it changed while it was read").help("try again once nothing writes to it")
        );
    }
    Ok(())
}

/// `PATH:TAG`, unless a file has that whole name.
fn without_tag(named: &Path) -> (&Path, Option<&str>) {
    let bytes = named.as_os_str().as_bytes();
    let cuts = (1..bytes.len())
        .rev()
        .filter(|&at| bytes[at] == b':' && !named.exists());
    let mut splits = cuts.map(|at| {
        (
            Path::new(OsStr::from_bytes(&bytes[..at])),
            str::from_utf8(&bytes[at + 1..]).ok(),
        )
    });
    splits
        .find(|(path, _)| path.exists())
        .unwrap_or((named, None))
}

fn kind_of(path: &Path) -> Result<Kind> {
    let kind = path.metadata()?.file_type();
    if kind.is_dir() {
        return Ok(if crate::is_layout(path) {
            Kind::Layout
        } else {
            Kind::Root
        });
    }
    let mut start = Vec::new();
    // Opening a FIFO would wait for a writer.
    if kind.is_file() || kind.is_block_device() {
        File::open(path)?.take(2048).read_to_end(&mut start)?;
    }
    if kind.is_file() && crate::is_archive(&start) {
        Ok(Kind::Archive)
    } else if start
        .get(EXT_MAGIC.0..)
        .is_some_and(|rest| rest.starts_with(EXT_MAGIC.1))
    {
        Ok(Kind::Ext4)
    } else if crate::zip::is_start(&start) {
        Err(Error::new("it is a zip file, and no root file system").help(
            "serve it as a function with a runtime, or unzip it into a root folder and give that",
        ))
    } else {
        Err(Error::new("it is no tar, and holds no ext4 file system"))
    }
}

/// Makes the disk at the second path from the ext4 file or the zip at the first.
type Copier<'a> = &'a dyn Fn(&Path, &Path) -> Result<()>;

struct Conversion<'a> {
    source: &'a Path,
    kind: Kind,
    tag: Option<&'a str>,
    copy: Option<Copier<'a>>,
}

impl Conversion<'_> {
    fn cached(&self) -> Result<Image> {
        let cache = cache::IMAGES.make_private_folder()?;
        refuse_inside(&cache, self.source).help("point XDG_CACHE_HOME at a folder outside it")?;
        let state = state_key(self.source)?;
        let family = self.key(&format!("{:?}", self.source));
        let note = cache.join(SOURCES).join(format!("{family}-{state}"));
        // Writing to a block device changes none of its times.
        let is_dated = !self.source.metadata()?.file_type().is_block_device();
        if is_dated && let Some(image) = noted(&cache, &note) {
            return Ok(image);
        }
        let progress = Progress::shown(&self.source.to_string_lossy());
        progress.begin("reading", None);
        pruning::prune(&cache, &family);
        let key = self.key(&match self.kind {
            // Hashing it would take as long as copying it.
            Kind::Ext4 => format!("{family} {:?}", SystemTime::now()),
            kind => content_key(self.source, kind == Kind::Root, &progress)?,
        });
        let convert = |disk: &Path| {
            let settings = self.convert(disk, &progress)?;
            unchanged_since(self.source, &state).map(|()| settings)
        };
        let image = Image::in_cache(&cache.join(&key)).or_else(|_| add(&cache, &key, convert))?;
        write_note(&cache, &note, &key)?;
        let warning = cache::IMAGES.keep_in_bounds().err();
        Ok(Image { warning, ..image })
    }

    fn key(&self, of: &str) -> String {
        key_of(format!("{CONVERSION} {:?} {:?} {of}", self.kind, self.tag))
    }

    /// The last stage of `progress` has counted the source's bytes.
    fn convert(&self, disk: &Path, progress: &Progress) -> Result<Settings> {
        match self.kind {
            Kind::Root | Kind::Layout | Kind::Archive => {
                progress.begin("converting", Some(progress.done()));
                crate::finish(
                    self.kind.draft(self.source, self.tag, disk, progress)?,
                    progress,
                )
            }
            Kind::Ext4 | Kind::Zip => {
                let is_zip = self.kind == Kind::Zip;
                progress.begin(if is_zip { "unzipping" } else { "copying" }, None);
                (self.copy.iter()).try_for_each(|copy| copy(self.source, disk))?;
                Ok(Settings::default())
            }
        }
    }
}

/// The image that a note names, if that is still in the cache.
fn noted(cache: &Path, note: &Path) -> Option<Image> {
    let image = Image::in_cache(&cache.join(fs::read_to_string(note).ok()?)).ok()?;
    // The time only guides pruning.
    let _ = File::open(note).and_then(|note| note.set_modified(SystemTime::now()));
    Some(image)
}

fn write_note(cache: &Path, note: &Path, key: &str) -> Result<()> {
    fs::create_dir_all(cache.join(SOURCES))?;
    write_atomically(note, key.as_bytes(), PRIVATE)
}

/// Adds the image `key` to the cache, whole or not at all. `make` gets the path of its ext4 file.
fn add(cache: &Path, key: &str, make: impl FnOnce(&Path) -> Result<Settings>) -> Result<Image> {
    let scratch = TempFolder::under(cache, "")?;
    let folder = scratch.path().join("image");
    let disk = folder.join(DISK);
    fs::create_dir(&folder)?;
    let settings = serde_json::to_vec(&make(&disk)?).map_err(Error::new)?;
    // A jail's user must be able to read it.
    fs::set_permissions(&disk, Permissions::from_mode(0o444))?;
    write_atomically(&folder.join(SETTINGS), &settings, PRIVATE)?;
    install(&folder, &cache.join(key))
}

fn copy(from: &File, to: &File) -> Result<()> {
    (crate::copy_sparsely(from, to).and_then(|()| to.sync_all()))
        .context(|| "cannot copy it into the cache")
        .help("make room there, or point XDG_CACHE_HOME at a larger disk")
}

/// Two processes may do this at once, and their images are alike.
fn install(made: &Path, place: &Path) -> Result<Image> {
    if fs::rename(made, place).is_err() && Image::in_cache(place).is_err() {
        // It is the remains of one that was partly removed.
        fs::remove_dir_all(place)?;
        fs::rename(made, place)?;
    }
    Image::in_cache(place)
}
