//! The key file, which is all that members share: a volume's name, its size and its secret.

use std::path::Path;

use jumpjack_base::{InputFile, MIB};
use jumpjack_error::{Context, Error, ErrorKind, Result};
use ring::hkdf::{HKDF_SHA256, Salt};
use serde::{Deserialize, Serialize};

use crate::cipher::random;
use crate::format::{FORMAT, Geometry, PAGE};

/// A copy has twice the size, and a file on ext4 less than 16 TiB.
const MAX_SIZE: u64 = 4 << 40;

#[derive(Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Key {
    format: u16,
    pub name: String,
    /// In bytes.
    pub size: u64,
    #[serde(with = "hex::serde")]
    secret: [u8; 32],
    /// The URLs of etcd. With none, the registry is a file.
    pub registry: Vec<String>,
}

#[derive(Deserialize)]
struct Versioned {
    format: u16,
}

impl Key {
    pub fn generate(name: &str, size: u64, registry: Vec<String>) -> Result<Self> {
        let (format, name, secret) = (FORMAT, name.into(), random());
        Self {
            format,
            name,
            size,
            secret,
            registry,
        }
        .checked()
    }

    pub fn read(path: &Path) -> Result<Self> {
        (InputFile::open(path).and_then(|it| Self::parse(&it.text(1)?)))
            .context(|| format!("cannot use the key {path:?}"))
            .help("copy the file \"key\" that `jumpjack volume create` made")
    }

    pub fn parse(text: &str) -> Result<Self> {
        // A parser's complaint may quote the secret.
        let invalid = |error: serde_json::Error| {
            Error::new(format!("it is no volume's key: see line {}", error.line()))
                .with_kind(ErrorKind::Invalid)
        };
        match serde_json::from_str(text).map_err(invalid)? {
            Versioned { format: FORMAT } => serde_json::from_str::<Self>(text)
                .map_err(invalid)?
                .checked(),
            Versioned { format } => Err(Error::new(format!(
                "it has format {format}, and this release reads {FORMAT}"
            ))
            .with_kind(ErrorKind::Unsupported)
            .help("use the release that made it, or a later one")),
        }
    }

    fn checked(self) -> Result<Self> {
        if !(MIB..=MAX_SIZE).contains(&self.size) || !self.size.is_multiple_of(MIB) {
            return Err(
                Error::new("a volume has a whole number of MiB, from 1M to 4T")
                    .with_kind(ErrorKind::Invalid)
                    .help("give another size"),
            );
        }
        Ok(self)
    }

    pub fn to_text(&self) -> String {
        serde_json::to_string_pretty(self).expect("it has no maps") + "\n"
    }

    /// A key for one `purpose`. The size goes in, so that an edited one opens nothing and overwrites nothing.
    pub fn derive(&self, purpose: &str) -> [u8; 32] {
        let (mut key, size) = ([0; 32], self.size.to_be_bytes());
        let secret = Salt::new(HKDF_SHA256, b"jumpjack volume 1").extract(&self.secret);
        (secret.expand(&[&size, purpose.as_bytes()], HKDF_SHA256))
            .and_then(|it| it.fill(&mut key))
            .expect("the length is the hash's");
        key
    }

    /// Public, and different for two volumes of one name.
    pub fn id(&self) -> String {
        format!("{}.{}", self.name, hex::encode(&self.derive("id")[..8]))
    }

    pub fn geometry(&self) -> Geometry {
        Geometry::of(
            (self.size / PAGE as u64)
                .try_into()
                .expect("it was checked"),
        )
    }
}
