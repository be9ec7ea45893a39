//! Ed25519 keys, in the PEM files that OpenSSL also reads and writes.

use std::fs::File;
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use jumpjack_base::InputFile;
use jumpjack_base::output::{PRIVATE, PUBLIC};
use jumpjack_error::{Context, Error, Result};
use pem::{EncodeConfig, LineEnding, Pem};
use ring::rand::SystemRandom;
use ring::signature::{ED25519, Ed25519KeyPair, KeyPair, UnparsedPublicKey};
use serde::{Deserialize, Serialize};
use zeroize::Zeroizing;

use crate::invalid;

const SECRET_LABEL: &str = "PRIVATE KEY";
const PUBLIC_LABEL: &str = "PUBLIC KEY";
/// The DER before a key's 32 bytes, as RFC 8410 has it.
const BEFORE_SECRET: &[u8] = b"\x30\x2e\x02\x01\x00\x30\x05\x06\x03\x2b\x65\x70\x04\x22\x04\x20";
const BEFORE_PUBLIC: &[u8] = b"\x30\x2a\x30\x05\x06\x03\x2b\x65\x70\x03\x21\x00";
const MAKE_KEYS: &str =
    "`jumpjack image keygen KEY` writes KEY, to publish with, and KEY.pub, to trust";

/// What a publisher signs with.
pub struct SecretKey(Ed25519KeyPair);

/// What a reader trusts.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct PublicKey(pub(crate) [u8; 32]);

impl SecretKey {
    /// Writes a new one to `path`, and its public half beside it. It replaces neither.
    pub fn generate(path: &Path) -> Result<()> {
        let seed = ring::rand::generate::<[u8; 32]>(&SystemRandom::new());
        let seed = Zeroizing::new(
            seed.map_err(|_| Error::new("there are no random numbers"))?
                .expose(),
        );
        let public = Self::from_seed(&seed).public().0;
        write_new(path, PRIVATE, SECRET_LABEL, &[BEFORE_SECRET, &*seed])?;
        let beside = path.with_added_extension("pub");
        write_new(&beside, PUBLIC, PUBLIC_LABEL, &[BEFORE_PUBLIC, &public])
            .inspect_err(|_| drop(std::fs::remove_file(path)))
    }

    pub(crate) fn from_seed(seed: &[u8; 32]) -> Self {
        Self(Ed25519KeyPair::from_seed_unchecked(seed).expect("any 32 bytes will do"))
    }

    /// Reads its file.
    pub fn read(path: &Path) -> Result<Self> {
        let parse = |der: &[u8]| Ed25519KeyPair::from_pkcs8_maybe_unchecked(der).ok();
        read(path, SECRET_LABEL, parse).map(Self)
    }

    /// Its public half.
    pub fn public(&self) -> PublicKey {
        PublicKey(
            self.0
                .public_key()
                .as_ref()
                .try_into()
                .expect("it has 32 bytes"),
        )
    }

    pub(crate) fn sign(&self, message: &[u8]) -> impl AsRef<[u8]> + use<> {
        self.0.sign(message)
    }
}

impl PublicKey {
    /// Reads the files of those that are trusted. There must be one.
    pub fn read_all(paths: &[impl AsRef<Path>]) -> Result<Vec<Self>> {
        if paths.is_empty() {
            return Err(invalid("no key is trusted")
                .help("give its publisher's public key, with --trust KEY.pub"));
        }
        let parse = |der: &[u8]| der.strip_prefix(BEFORE_PUBLIC)?.try_into().ok().map(Self);
        paths
            .iter()
            .map(|it| read(it.as_ref(), PUBLIC_LABEL, parse))
            .collect()
    }

    pub(crate) fn has_signed(&self, message: &[u8], signature: &[u8]) -> bool {
        (UnparsedPublicKey::new(&ED25519, self.0).verify(message, signature)).is_ok()
    }
}

fn read<T>(path: &Path, label: &str, parse: impl Fn(&[u8]) -> Option<T>) -> Result<T> {
    let text = InputFile::open(path)?.text(1)?;
    let key = match &pem::parse_many(text).unwrap_or_default()[..] {
        [pem] if pem.tag() == label => {
            parse(pem.contents()).ok_or_else(|| invalid("it is no Ed25519 key"))
        }
        [pem] => Err(invalid(format!(
            "it is a {:?}, and no {label:?}",
            pem.tag()
        ))),
        [] => Err(invalid("it holds no key in PEM")),
        _ => Err(invalid("it holds several keys").help("give each a file of its own")),
    };
    key.context(|| format!("cannot use the key {path:?}"))
        .help(MAKE_KEYS)
}

fn write_new(path: &Path, mode: u32, label: &str, der: &[&[u8]]) -> Result<()> {
    let style = EncodeConfig::new().set_line_ending(LineEnding::LF);
    let text = pem::encode_config(&Pem::new(label, der.concat()), style);
    let created = File::options()
        .write(true)
        .create_new(true)
        .mode(mode)
        .open(path);
    let fill = |mut file: File| {
        (file
            .write_all(text.as_bytes())
            .and_then(|()| file.sync_all()))
        .inspect_err(|_| drop(std::fs::remove_file(path)))
    };
    (created
        .and_then(fill)
        .context(|| format!("cannot write {path:?}")))
    .help("name a new file in a folder that you can write to; a key is never replaced")
}
