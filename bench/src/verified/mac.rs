//! What a MAC under a key of the host would save, in place of hashing a block that was checked before.

use std::hint::black_box;

use ring::aead::{AES_128_GCM, Aad, LessSafeKey, Nonce, UnboundKey};
use ring::digest::{SHA256, digest};

use super::timed;
use crate::rounds::{Spread, interleave};

/// In each round.
const BLOCKS: u32 = 65_536;

/// The MAC is AES-GCM's tag, which processors support. `blocks` is the size of a start-up set.
pub fn compare(blocks: u64, rounds: usize) {
    let key = LessSafeKey::new(UnboundKey::new(&AES_128_GCM, &[7; 16]).expect("it has 16 bytes"));
    let check = |is_mac: bool| {
        let (mut block, nonce) = (black_box([1; 4096]), Nonce::assume_unique_for_key([0; 12]));
        match is_mac {
            // ring takes plain associated data 16 bytes at a time, so encrypting a copy is far quicker.
            true => _ = black_box(key.seal_in_place_separate_tag(nonce, Aad::empty(), &mut block)),
            false => _ = black_box(digest(&SHA256, &block)),
        }
    };
    let times = interleave(&[false, true], 1, rounds, |&is_mac, _| {
        timed(|| (0..BLOCKS).for_each(|_| check(is_mac))) / f64::from(BLOCKS)
    });
    let [hash, mac] = [0, 1].map(|case| Spread::of(times[case].iter().map(|it| it * 1e6)));
    let saved = (hash.median - mac.median) * blocks as f64 / 1000.0;
    println!(
        "\nµs for a block: SHA-256 {hash:.2}; the MAC {mac:.2}, which would save the start-up set {saved:.1} ms"
    );
}
