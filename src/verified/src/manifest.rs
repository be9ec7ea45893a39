//! The signed description of one version of an image.

use jumpjack_error::{Error, ErrorKind, Result};
use jumpjack_image::Settings;
use serde::{Deserialize, Serialize};

use crate::keys::{PublicKey, SecretKey};
use crate::tree::{BLOCK, Hash, Shape};
use crate::{invalid, start_up};

/// Its name in an image's folder, and in each version's.
pub const FILE: &str = "manifest";
pub const FORMAT: u32 = 1;
pub const MAX_MIB: u64 = 2;
const SIGNATURE: &str = "ed25519";
const MAX_DISK_GIB: u64 = 1024;
const MAX_KERNEL_GIB: u64 = 1;

/// What the publisher says of a version.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Manifest {
    /// No other signed text has this field.
    #[serde(rename = "jumpjack_verified_image")]
    pub(crate) format: u32,
    /// The image's.
    pub name: String,
    /// It only ever rises.
    pub version: u64,
    pub(crate) disk: Contents,
    pub(crate) kernel: Option<Contents>,
    /// What the kernel has built in, so that no boot has to find that out.
    pub kernel_facts: Option<serde_json::Value>,
    /// How to start it.
    pub settings: Settings,
    /// The SHA-256 of the file that the next version is placed by.
    pub(crate) placement: Option<String>,
    /// The SHA-256 of what was run to record the start-up set.
    pub(crate) recorded: Option<String>,
    /// In pairs: how many blocks to pass over, and how many are then in the set.
    pub(crate) start_up: Vec<u32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Contents {
    pub size: u64,
    #[serde(with = "hex")]
    pub root_hash: Hash,
}

/// What a version holds.
#[derive(Clone, Copy, PartialEq)]
pub enum Part {
    /// The root disk.
    Disk,
    /// The prepared kernel.
    Kernel,
}

impl Part {
    /// The names of its files begin with this.
    pub fn name(self) -> &'static str {
        match self {
            Self::Disk => "disk",
            Self::Kernel => "kernel",
        }
    }

    pub(crate) fn check_size(self, size: u64) -> Result<()> {
        let gib = if self == Self::Disk {
            MAX_DISK_GIB
        } else {
            MAX_KERNEL_GIB
        };
        if size <= BLOCK as u64 || size > gib << 30 {
            let name = self.name();
            return Err(
                invalid(format!("its {name} has {size} bytes")).help(format!(
                    "publish a {name} of more than 4 KiB and at most {gib} GiB"
                )),
            );
        }
        Ok(())
    }
}

impl Manifest {
    /// The disk, and the kernel if it has one.
    pub fn parts(&self) -> impl Iterator<Item = Part> + use<> {
        [Part::Disk]
            .into_iter()
            .chain(self.kernel.map(|_| Part::Kernel))
    }

    /// In bytes.
    pub fn disk_size(&self) -> u64 {
        self.disk.size
    }

    pub(crate) fn contents(&self, part: Part) -> Option<Contents> {
        match part {
            Part::Disk => Some(self.disk),
            Part::Kernel => self.kernel,
        }
    }

    pub(crate) fn sign(&self, key: &SecretKey) -> Result<Signed> {
        let body = serde_json::to_string(self).map_err(Error::new)? + "\n";
        let (public, signature) = (
            hex::encode(key.public().0),
            hex::encode(key.sign(body.as_bytes())),
        );
        let text = format!("{SIGNATURE} {public} {signature}\n{body}");
        Signed::check(text.as_bytes(), &self.name, &[key.public()])
    }

    pub(crate) fn parse(body: &str) -> Result<Self> {
        #[derive(Deserialize)]
        struct Header {
            jumpjack_verified_image: u32,
        }
        let malformed =
            |error| invalid(format!("its manifest is malformed: {error}")).help("publish it again");
        let header: Header = serde_json::from_str(body).map_err(malformed)?;
        if let format @ (0 | 2..) = header.jumpjack_verified_image {
            return Err(Error::new(format!(
                "it is in format {format}, and this release reads {FORMAT}"
            ))
            .with_kind(ErrorKind::Unsupported)
            .help("use the release that published it, or a later one"));
        }
        let manifest: Self = serde_json::from_str(body).map_err(malformed)?;
        for part in manifest.parts() {
            manifest
                .contents(part)
                .iter()
                .try_for_each(|it| part.check_size(it.size))?;
        }
        start_up::decode(&manifest.start_up, &Shape::of(manifest.disk.size))?;
        Ok(manifest)
    }
}

/// A manifest whose signature has been checked.
#[derive(Debug, PartialEq)]
pub struct Signed {
    /// What it says.
    pub manifest: Manifest,
    /// The trusted key that has signed it.
    pub signer: PublicKey,
    /// Its whole file.
    pub(crate) text: String,
}

impl Signed {
    /// Nothing but the first line is parsed before the signature is checked.
    pub(crate) fn check(file: &[u8], name: &str, trusted: &[PublicKey]) -> Result<Self> {
        const SUSPECT: &str =
            "the store, or the way to it, is damaged or under attack; publish the image again";
        if file.len() as u64 > MAX_MIB << 20 {
            return Err(invalid(format!(
                "its manifest is larger than the limit of {MAX_MIB} MiB"
            ))
            .help("check the store's URL"));
        }
        let split = || {
            let text = str::from_utf8(file).ok()?;
            let (line, body) = text.split_once('\n')?;
            let (key, signature) = line.strip_prefix(SIGNATURE)?.trim().split_once(' ')?;
            let key = PublicKey(hex::FromHex::from_hex(key).ok()?);
            Some((text, key, hex::decode(signature).ok()?, body))
        };
        let (text, signer, signature, body) = split().ok_or_else(|| {
            invalid("what the store gives is no signed manifest").help("check the store's URL")
        })?;
        if !trusted.contains(&signer) {
            return Err(
                Error::new("its manifest is signed by a key that is not trusted")
                    .with_kind(ErrorKind::PermissionDenied)
                    .help("give --trust the public key of its publisher"),
            );
        }
        if !signer.has_signed(body.as_bytes(), &signature) {
            return Err(invalid("its manifest's signature is wrong").help(SUSPECT));
        }
        let manifest = Manifest::parse(body)?;
        if manifest.name != name {
            let other = manifest.name;
            return Err(invalid(format!(
                "the store gives the manifest of another image, {other:?}"
            ))
            .help(SUSPECT));
        }
        let text = text.into();
        Ok(Self {
            manifest,
            signer,
            text,
        })
    }
}
