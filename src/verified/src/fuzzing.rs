//! Entry points for fuzzers. Each says whether its input got past the first checks.

use flate2::Decompress;

use crate::index::{self, Packed, RECORD};
use crate::manifest::{Contents, FORMAT};
use crate::start_up::{self, StartUp};
use crate::tree::{BLOCK, Shape};
use crate::{Manifest, SecretKey, Signed};

fn key() -> SecretKey {
    SecretKey::from_seed(&[7; 32])
}

fn sample() -> Manifest {
    let contents = Contents {
        size: 1 << 30,
        root_hash: [0xab; 32],
    };
    Manifest {
        format: FORMAT,
        name: "app".into(),
        version: 3,
        disk: contents,
        kernel: Some(contents),
        kernel_facts: Some("facts".into()),
        settings: Default::default(),
        placement: None,
        recorded: Some("0".repeat(64)),
        start_up: start_up::encode(&[0, 1, 2, 70_000, 200_000]),
    }
}

/// A manifest's file. Its body is also read as if a trusted publisher had signed that.
pub fn manifest(file: &[u8]) -> bool {
    if let Ok(signed) = Signed::check(file, "app", &[key().public()]) {
        assert_eq!(signed.manifest, sample(), "a forgery has passed");
    }
    let body = str::from_utf8(file).ok().and_then(|it| it.split_once('\n'));
    let Some(Ok(manifest)) = body.map(|it| Manifest::parse(it.1)) else {
        return false;
    };
    let shape = Shape::of(manifest.disk.size);
    let blocks = start_up::decode(&manifest.start_up, &shape).expect("it has been checked");
    let set = StartUp::of(blocks, &shape);
    assert!(
        set.nodes
            .iter()
            .all(|&it| it >= shape.blocks() && set.place_of_node(it).is_some())
    );
    true
}

/// Seeds for [`manifest`].
pub fn manifests() -> Vec<Vec<u8>> {
    vec![sample().sign(&key()).expect("it is valid").text.into()]
}

/// A record of the index, and the file of blocks after it.
pub fn index(bytes: &[u8]) -> bool {
    let Some((record, blocks)) = bytes.split_first_chunk::<RECORD>() else {
        return false;
    };
    let mut decompressor = Decompress::new(false);
    let places = index::parse_record(record).unwrap_or_default();
    for place in &places {
        assert!(place.length <= BLOCK && place.end() < u64::MAX / 2);
        let rest = usize::try_from(place.offset)
            .ok()
            .and_then(|it| blocks.get(it..));
        if let Some(stored) = rest.and_then(|it| it.get(..place.length)) {
            index::unpack(stored, &mut decompressor);
        }
    }
    !places.is_empty()
}

/// Seeds for [`index`].
pub fn indexes() -> Vec<Vec<u8>> {
    let mut packed = Packed::new();
    for text in ["a", "some words, and some more words", ""] {
        let block = text
            .bytes()
            .cycle()
            .take(BLOCK)
            .collect::<Vec<_>>()
            .try_into()
            .ok();
        packed.push(block.as_ref());
    }
    packed.lengths.resize(RECORD - 8, 0);
    vec![[&[0; 8], &packed.lengths[..], &packed.bytes].concat()]
}
