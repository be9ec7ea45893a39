//! The images that a config names. Verified ones have a reader each, which all their functions share.

use std::collections::HashMap;
use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};

use jumpjack_base::TempFolder;
use jumpjack_error::{Context, Error, Result};
use jumpjack_image::{Image, Settings};
use jumpjack_sandbox::emulated::Offers;
use jumpjack_sandbox::kernel::Needs;
use jumpjack_sandbox::protocol::BootOptions;
use jumpjack_sandbox::terminal::warn;
use jumpjack_sandbox::verified::{Address, Reader, VerifiedImage};
use jumpjack_sandbox::{drives, initramfs};

use crate::plan::{Root, Signed};

const NO_UPDATE: &str = "no update is taken";
/// The most refreshes between two tries at a version that has not started.
const LONGEST_WAIT: u32 = 128;

/// One version that is being served.
struct Attached {
    image: VerifiedImage,
    reader: Reader,
    /// Its signed kernel, and an initramfs without another kernel's modules.
    boot_files: Option<[PathBuf; 2]>,
    _folder: TempFolder,
}

/// What each name stood for in the last config.
pub struct Sources {
    /// The server's state folder.
    folder: PathBuf,
    needs: Needs,
    pub trusted: Vec<PathBuf>,
    roots: HashMap<PathBuf, (Root, Settings)>,
    zips: HashMap<PathBuf, Arc<Image>>,
    attached: HashMap<PathBuf, Weak<Attached>>,
    /// Versions that a newer one should have replaced by now.
    outdated: Vec<Weak<Attached>>,
    /// The refreshes since a root last changed.
    waits: u32,
    /// The last warning of each store, so that one which stays down is reported once.
    warnings: HashMap<PathBuf, Error>,
    pub offers: Offers,
}

impl Sources {
    pub fn new(folder: &Path, needs: Needs) -> Self {
        Self {
            folder: folder.into(),
            needs,
            trusted: Vec::new(),
            roots: HashMap::new(),
            zips: HashMap::new(),
            attached: HashMap::new(),
            outdated: Vec::new(),
            waits: 0,
            warnings: HashMap::new(),
            offers: Offers::default(),
        }
    }

    /// For a new config, which looks at each image again.
    pub fn anew(&self, trusted: &[PathBuf]) -> Self {
        let mut attached = self.attached.clone();
        attached.retain(|_, it| it.strong_count() > 0);
        Self {
            trusted: trusted.into(),
            attached,
            outdated: self.outdated.clone(),
            offers: self.offers.clone(),
            ..Self::new(&self.folder, self.needs)
        }
    }

    /// It is converted, or gets its reader, when it is first asked for. `role` is for an error.
    pub fn root(&mut self, named: &Path, role: &str) -> Result<(Root, Settings)> {
        if !self.roots.contains_key(named) {
            let found = match Address::is_meant(named) {
                true => VerifiedImage::open(named, &self.trusted)
                    .and_then(|it| self.attach(named, it))
                    .or_else(|error| self.keep(named, error))?,
                false => convert(named).context(|| format!("cannot use {named:?} as {role}"))?,
            };
            self.roots.insert(named.into(), found);
        }
        Ok(self.roots[named].clone())
    }

    /// A store must not be able to hold up a new config, which may withdraw a credential.
    fn keep(&mut self, named: &Path, error: Error) -> Result<(Root, Settings)> {
        let known = self.attached.get(named).and_then(Weak::upgrade);
        let Some(known) = known.filter(|it| it.image.is_signed_by(&self.trusted)) else {
            return Err(error);
        };
        warn(&error.context(NO_UPDATE));
        self.attach(named, known.image.clone())
    }

    /// Nothing, if `named` is no zip.
    pub fn zip(&mut self, named: &Path) -> Result<Option<Arc<Image>>> {
        let is_known = self.zips.contains_key(named) || self.roots.contains_key(named);
        if !is_known && jumpjack_image::is_zip(named) {
            let image =
                Image::of_zip(named).context(|| format!("cannot use {named:?} as its code"))?;
            self.zips.insert(named.into(), image.into());
        }
        Ok(self.zips.get(named).cloned())
    }

    pub fn has_verified(&self) -> bool {
        self.roots.values().any(|it| it.0.signed.is_some())
    }

    /// Asks each store for its latest version, and says whether the functions should roll over. One that
    /// cannot be used leaves the version before it in place.
    pub fn refresh(&mut self) -> bool {
        let verified = self.roots.iter().filter(|(_, it)| it.0.signed.is_some());
        let sockets: Vec<_> = verified
            .map(|(name, it)| (name.clone(), it.0.disk.clone()))
            .collect();
        let mut has_changed = false;
        for (named, socket) in sockets {
            let asked = VerifiedImage::ask(&named, &self.trusted);
            let warning = asked.and_then(|(image, warning)| {
                let found = self.attach(&named, image)?;
                has_changed |= found.0.disk != socket;
                self.roots.insert(named.clone(), found);
                Ok(warning)
            });
            let last = self.warnings.remove(&named);
            if let Some(warning) = warning.unwrap_or_else(|it| Some(it.context(NO_UPDATE))) {
                (last.as_ref() != Some(&warning)).then(|| warn(&warning));
                self.warnings.insert(named, warning);
            }
        }
        // A version may have failed to start only because its store was down for a moment.
        self.outdated.retain(|it| it.strong_count() > 0);
        self.waits = if has_changed {
            0
        } else {
            self.waits.wrapping_add(1)
        };
        let is_due = self.waits.is_power_of_two() && self.waits < LONGEST_WAIT
            || self.waits.is_multiple_of(LONGEST_WAIT);
        has_changed || is_due && !self.outdated.is_empty()
    }

    fn attach(&mut self, named: &Path, image: VerifiedImage) -> Result<(Root, Settings)> {
        let known = self.attached.get(named).and_then(Weak::upgrade);
        let attached = match known.filter(|it| it.image == image && it.reader.is_reachable()) {
            Some(attached) => attached,
            None => self.start_reader(image)?.into(),
        };
        let new = Arc::downgrade(&attached);
        let old = self.attached.insert(named.into(), new.clone());
        self.outdated.extend(old.filter(|it| !it.ptr_eq(&new)));
        self.offers.add(attached.reader.socket(), &attached);
        let manifest = &attached.image.manifest;
        let signed = Signed {
            version: manifest.version,
            boot_files: attached.boot_files.clone(),
        };
        let (disk, settings) = (attached.reader.socket().into(), manifest.settings.clone());
        Ok((
            Root {
                disk,
                signed: Some(signed),
                hold: Some(attached),
            },
            settings,
        ))
    }

    fn start_reader(&self, image: VerifiedImage) -> Result<Attached> {
        let folder = TempFolder::under(&self.folder, "reader-").help("start the server again")?;
        // Jails' users connect to it, and the folder keeps all others out.
        let reader = Reader::start(&image, &folder.path().join("socket"), 0o666, None)?;
        let mut boot_files = None;
        if let Some((_, kernel)) = image.kernel(self.needs)? {
            let initramfs = initramfs::write(folder.path(), BootOptions::default(), &[])?;
            fs::set_permissions(&initramfs, Permissions::from_mode(0o444))?;
            boot_files = Some([kernel.copy_into(&folder)?, initramfs]);
        }
        Ok(Attached {
            image,
            reader,
            boot_files,
            _folder: folder,
        })
    }
}

fn convert(named: &Path) -> Result<(Root, Settings)> {
    let image = Image::immutable(named, |file| drives::lock(file, true))?;
    image.warning.iter().for_each(warn);
    let (disk, settings) = (image.disk.clone(), image.settings.clone());
    Ok((
        Root {
            disk,
            signed: None,
            hold: Some(Arc::new(image)),
        },
        settings,
    ))
}
