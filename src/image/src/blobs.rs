//! The files of a container image, and the digests that they must match.

use std::fmt;
use std::fs::File;
use std::io::{self, Read, Seek};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use jumpjack_error::{Context, Error, ErrorKind, Result};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use sha2::{Sha256, Sha512};

use crate::draft::Draft;
use crate::{MAKE_IT_AGAIN, damaged, quoted};

/// As registries limit a manifest.
const MAX_JSON_MIB: u64 = 4;

pub enum Blobs<'a> {
    Folder(&'a Path),
    Archive(&'a Draft),
}

pub struct Opened<'a> {
    pub bytes: Box<dyn Read + 'a>,
    pub size: u64,
}

impl Opened<'_> {
    pub fn file(mut file: File) -> Result<Self> {
        file.rewind()?;
        Ok(Self {
            size: file.metadata()?.len(),
            bytes: Box::new(file),
        })
    }
}

impl Blobs<'_> {
    /// In a folder, `name` is one of ours or comes from a [`Digest`].
    pub fn open(&self, name: &str) -> Result<Opened<'_>> {
        let missing = || damaged(format!("it has no file {}", quoted(name.as_bytes())));
        match self {
            Self::Archive(draft) => {
                let node = draft
                    .tree
                    .find(name.as_bytes())?
                    .map(|node| &draft.tree.nodes[node]);
                let file = node
                    .filter(|node| node.is(libc::S_IFREG))
                    .ok_or_else(missing)?;
                Ok(Opened {
                    bytes: Box::new(draft.reader(&file.data)),
                    size: file.data.length,
                })
            }
            Self::Folder(folder) => {
                let path = folder.join(name).canonicalize().map_err(|_| missing())?;
                if !path.starts_with(folder.canonicalize()?) || !path.is_file() {
                    return Err(damaged(format!(
                        "\"{name}\" is not a regular file inside it"
                    )));
                }
                let file = File::options()
                    .read(true)
                    .custom_flags(libc::O_NONBLOCK)
                    .open(path);
                Opened::file(file.context(|| format!("cannot read \"{name}\""))?)
            }
        }
    }

    pub fn json<T: DeserializeOwned>(&self, name: &str, digest: Option<&Digest>) -> Result<T> {
        parse_json(&self.document(name)?, digest)
            .context(|| quoted(name.as_bytes()))
            .help(MAKE_IT_AGAIN)
    }

    /// It stops just past the limit that [`parse_json`] has.
    pub fn document(&self, name: &str) -> Result<Vec<u8>> {
        let (file, mut bytes) = (self.open(name)?.bytes, Vec::new());
        (file.take((MAX_JSON_MIB << 20) + 1)).read_to_end(&mut bytes)?;
        Ok(bytes)
    }
}

pub fn check_json_size(bytes: u64) -> Result<()> {
    if bytes > MAX_JSON_MIB << 20 {
        return Err(damaged(format!(
            "it is larger than the limit of {MAX_JSON_MIB} MiB"
        )));
    }
    Ok(())
}

pub fn parse_json<T: DeserializeOwned>(bytes: &[u8], digest: Option<&Digest>) -> Result<T> {
    check_json_size(bytes.len() as u64)?;
    digest.map_or(Ok(()), |digest| digest.verify(&mut &bytes[..]))?;
    serde_json::from_slice(bytes).map_err(damaged)
}

/// An algorithm, and hex digits.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub struct Digest(String, String);

impl TryFrom<String> for Digest {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        let is_hex = |byte: u8| matches!(byte, b'0'..=b'9' | b'a'..=b'f');
        let (name, digits) = text.split_once(':').unwrap_or_default();
        match (name, digits.len(), digits.bytes().all(is_hex)) {
            ("sha256", 64, true) | ("sha512", 128, true) => Ok(Self(name.into(), digits.into())),
            _ => Err(damaged(format!(
                "{} is not a SHA-256 or SHA-512 digest",
                quoted(text.as_bytes())
            ))),
        }
    }
}

impl fmt::Display for Digest {
    fn fmt(&self, to: &mut fmt::Formatter) -> fmt::Result {
        write!(to, "{}:{}", self.0, self.1)
    }
}

impl Digest {
    /// Archives name a configuration after its digest, in one way or another.
    pub fn in_name(path: &str) -> Option<Self> {
        let digits = path.trim_end_matches(".json").rsplit(['/', ':']).next()?;
        format!("sha{}:{digits}", digits.len() * 4).try_into().ok()
    }

    pub fn path(&self) -> String {
        format!("blobs/{}/{}", self.0, self.1)
    }

    pub fn verify(&self, source: &mut dyn Read) -> Result<()> {
        self.check(source, |_| Ok(()))
    }

    /// Lets `work` read `source`, and then checks all of it.
    pub fn check(
        &self,
        source: &mut dyn Read,
        work: impl FnOnce(&mut dyn Read) -> Result<()>,
    ) -> Result<()> {
        let Self(algorithm, digits) = self;
        let found = match &**algorithm {
            "sha256" => hash::<Sha256>(source, work)?,
            _ => hash::<Sha512>(source, work)?,
        };
        if found != *digits {
            let cause = format!("it does not match its digest {self}");
            return Err(damaged(cause).with_kind(ErrorKind::Invalid));
        }
        Ok(())
    }
}

fn hash<H: sha2::Digest>(
    source: &mut dyn Read,
    work: impl FnOnce(&mut dyn Read) -> Result<()>,
) -> Result<String> {
    let mut hashing = Hashing(source, H::new());
    work(&mut hashing)?;
    io::copy(&mut hashing, &mut io::sink())?;
    Ok(hex::encode(hashing.1.finalize()))
}

struct Hashing<'a, H>(&'a mut dyn Read, H);

impl<H: sha2::Digest> Read for Hashing<'_, H> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        (self.0.read(buffer)).inspect(|&count| self.1.update(&buffer[..count]))
    }
}
