//! The files of a container image, and the digests that they must match.

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use jumpjack_error::{Context, Error, Result};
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

impl Blobs<'_> {
    /// In a folder, `name` is one of ours or comes from a [`Digest`].
    pub fn open(&self, name: &str) -> Result<Box<dyn Read + '_>> {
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
                Ok(Box::new(draft.reader(&file.data)))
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
                Ok(Box::new(
                    file.context(|| format!("cannot read \"{name}\""))?,
                ))
            }
        }
    }

    pub fn json<T: DeserializeOwned>(&self, name: &str, digest: Option<&Digest>) -> Result<T> {
        let mut bytes = Vec::new();
        self.open(name)?
            .take((MAX_JSON_MIB << 20) + 1)
            .read_to_end(&mut bytes)?;
        let parse = || {
            if bytes.len() as u64 > MAX_JSON_MIB << 20 {
                return Err(Error::new(format!(
                    "it is larger than the limit of {MAX_JSON_MIB} MiB"
                )));
            }
            digest.map_or(Ok(()), |digest| digest.check(&mut &bytes[..], |_| Ok(())))?;
            serde_json::from_slice(&bytes).map_err(Error::new)
        };
        parse()
            .context(|| quoted(name.as_bytes()))
            .help(MAKE_IT_AGAIN)
    }
}

/// An algorithm, and hex digits.
#[derive(Clone, Deserialize)]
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

impl Digest {
    /// Archives name a configuration after its digest, in one way or another.
    pub fn in_name(path: &str) -> Option<Self> {
        let digits = path.trim_end_matches(".json").rsplit(['/', ':']).next()?;
        format!("sha{}:{digits}", digits.len() * 4).try_into().ok()
    }

    pub fn path(&self) -> String {
        format!("blobs/{}/{}", self.0, self.1)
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
            let cause = format!("it does not match its digest {algorithm}:{digits}");
            return Err(damaged(cause));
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
