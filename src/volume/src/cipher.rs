//! Sealing pages, and signing the small records that vouch for them.

use ring::aead::{self, AES_256_GCM, Aad, LessSafeKey, Tag, UnboundKey};
use ring::hmac;
use ring::rand::{SecureRandom, SystemRandom};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::format::{Ballot, Entry, FORMAT, Nonce, PAGE, Page, PageId};
use crate::key::Key;

const MAGIC: &[u8; 16] = b"jumpjack volume\n";
const SIGNATURE: usize = 32;

pub fn random<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    (SystemRandom::new().fill(&mut bytes)).expect("Linux has getrandom");
    bytes
}

/// The nonces of one primary.
pub struct Nonces {
    ballot: Ballot,
    next: u64,
}

impl Nonces {
    /// The registry gives each ballot out once. The random start is for one that has been restored
    /// from a backup, and does so again.
    pub fn new(ballot: Ballot) -> Self {
        let next = u64::from_be_bytes(random()) >> 1;
        Self { ballot, next }
    }

    pub fn peek(&self) -> Nonce {
        let mut nonce = Nonce::default();
        nonce[..4].copy_from_slice(&self.ballot.to_be_bytes());
        nonce[4..].copy_from_slice(&self.next.to_be_bytes());
        nonce
    }

    fn take(&mut self) -> Nonce {
        let nonce = self.peek();
        self.next += 1;
        nonce
    }
}

/// AES-256-GCM. Without the key, nobody can make a second page that fits a nonce and a tag, so an entry
/// does the work of a hash in a Merkle tree.
pub struct Cipher(LessSafeKey);

impl Cipher {
    pub fn new(key: &Key) -> Self {
        let key = UnboundKey::new(&AES_256_GCM, &key.derive("pages"));
        Self(LessSafeKey::new(key.expect("its length is right")))
    }

    pub fn seal(&self, id: PageId, side: u8, nonces: &mut Nonces, bytes: &mut [u8]) -> Page {
        let mut entry = Entry {
            nonce: nonces.take(),
            side,
            ..Entry::default()
        };
        #[cfg(test)]
        crate::tests::note_nonce(self, entry.nonce);
        let nonce = aead::Nonce::assume_unique_for_key(entry.nonce);
        let tag = self.0.seal_in_place_separate_tag(nonce, place(id), bytes);
        entry
            .tag
            .copy_from_slice(tag.expect("a page is short").as_ref());
        Page { id, entry }
    }

    /// Says whether `bytes` were that page. If not, they are left as zeros.
    #[must_use]
    pub fn open(&self, Page { id, entry }: &Page, bytes: &mut [u8]) -> bool {
        if entry.is_empty() {
            bytes.fill(0);
            return true;
        }
        let (nonce, tag) = (
            aead::Nonce::assume_unique_for_key(entry.nonce),
            Tag::from(entry.tag),
        );
        let opened = self
            .0
            .open_in_place_separate_tag(nonce, place(*id), tag, bytes, 0..);
        opened.map(drop).inspect_err(|_| bytes.fill(0)).is_ok()
    }

    #[cfg(test)]
    pub fn fingerprint(&self) -> Vec<u8> {
        let nonce = aead::Nonce::assume_unique_for_key([0; 12]);
        self.0
            .seal_in_place_separate_tag(nonce, Aad::empty(), &mut [])
            .unwrap()
            .as_ref()
            .into()
    }

    pub fn is_authentic(&self, page: &Page, sealed: &[u8]) -> bool {
        <[u8; PAGE]>::try_from(sealed).is_ok_and(|mut it| self.open(page, &mut it))
    }
}

fn place(id: PageId) -> Aad<[u8; 8]> {
    Aad::from((u64::from(id.level) << 32 | u64::from(id.index)).to_be_bytes())
}

/// HMAC-SHA-256, for one kind of record of one volume.
#[derive(Clone)]
pub struct Signer(hmac::Key);

impl Signer {
    pub fn new(key: &Key, kind: &str) -> Self {
        Self(hmac::Key::new(hmac::HMAC_SHA256, &key.derive(kind)))
    }

    pub fn sign(&self, record: &impl Serialize) -> Vec<u8> {
        let body = postcard::to_stdvec(record).expect("its lengths are known");
        let length = u16::try_from(body.len()).expect("its lists have limits");
        let mut bytes = [
            MAGIC,
            &FORMAT.to_be_bytes()[..],
            &length.to_be_bytes(),
            &body,
        ]
        .concat();
        bytes.extend(hmac::sign(&self.0, &bytes).as_ref());
        bytes
    }

    /// The record at the start of `bytes`, if it is authentic.
    pub fn verify<T: DeserializeOwned>(&self, bytes: &[u8]) -> Option<T> {
        let rest = bytes
            .strip_prefix(MAGIC)?
            .strip_prefix(&FORMAT.to_be_bytes())?;
        let (length, rest) = rest.split_first_chunk()?;
        let (body, rest) = rest.split_at_checked(u16::from_be_bytes(*length).into())?;
        hmac::verify(
            &self.0,
            &bytes[..bytes.len() - rest.len()],
            rest.get(..SIGNATURE)?,
        )
        .ok()?;
        postcard::from_bytes(body).ok()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn key() -> Key {
        Key::generate("a", 1 << 20, Vec::new()).unwrap()
    }

    #[test]
    fn a_page_opens_only_in_its_own_place_of_its_own_volume() {
        let (cipher, mut sealed) = (Cipher::new(&key()), [7; PAGE]);
        let page = cipher.seal(PageId::block(5), 0, &mut Nonces::new(1), &mut sealed);
        assert!(sealed != [7; PAGE] && cipher.is_authentic(&page, &sealed));
        for id in [PageId::block(6), PageId { level: 1, index: 5 }] {
            assert!(!cipher.is_authentic(&Page { id, ..page }, &sealed));
        }
        assert!(!Cipher::new(&key()).is_authentic(&page, &sealed));
        sealed[100] ^= 1;
        assert!(!cipher.open(&page, &mut sealed));
        assert_eq!(sealed, [0; PAGE]);
    }

    #[test]
    fn a_record_with_any_bit_changed_or_of_another_kind_is_refused() {
        let key = key();
        let signer = Signer::new(&key, "header");
        let signed = signer.sign(&7_u64);
        assert_eq!(
            signer.verify(&[&signed[..], b"padding"].concat()),
            Some(7_u64)
        );
        assert_eq!(Signer::new(&key, "record").verify::<u64>(&signed), None);
        for bit in 0..8 * signed.len() {
            let mut changed = signed.clone();
            changed[bit / 8] ^= 1 << (bit % 8);
            assert_eq!(signer.verify::<u64>(&changed), None);
        }
    }
}
