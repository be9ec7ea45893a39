//! Seeds, and the draws made from them. A seed must give the same draws in every release.

use std::str::FromStr;
use std::{fmt, io};

use rand_chacha::ChaCha20Rng;
use rand_chacha::rand_core::{Rng, SeedableRng};
use rustix::rand::{GetRandomFlags, getrandom};

use crate::bytes::low_word;
use crate::error::{Error, ErrorKind, Result};

/// The 256 secret bits that a layout is drawn from. Parse one from 64 hex digits.
#[derive(Clone, PartialEq, Eq)]
pub struct Seed([u8; 32]);

/// ChaCha20 stream numbers. Each choice has its own, so that none depends on another.
#[derive(Clone, Copy)]
pub(crate) enum Stream {
    Slide = 0,
    FunctionOrder = 1,
    PhysicalBase = 2,
}

impl Seed {
    /// A fresh seed from the operating system.
    pub fn from_os() -> Result<Self> {
        let mut bytes = [0; 32];
        // Linux never cuts a request of this size short.
        rustix::io::retry_on_intr(|| getrandom(&mut bytes, GetRandomFlags::empty()))
            .map_err(io::Error::from)?;
        Ok(Self(bytes))
    }

    /// The secret itself.
    pub fn reveal(&self) -> &[u8; 32] {
        &self.0
    }

    pub(crate) fn draws(&self, stream: Stream) -> Draws {
        let mut generator = ChaCha20Rng::from_seed(self.0);
        generator.set_stream(stream as u64);
        Draws(generator)
    }
}

impl From<[u8; 32]> for Seed {
    fn from(bytes: [u8; 32]) -> Self {
        Self(bytes)
    }
}

impl FromStr for Seed {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let (digits, mut seed) = (text.trim(), Self([0; 32]));
        // Decoding in place leaves no copy on the heap. The errors of `hex` would quote a digit.
        if hex::decode_to_slice(digits, &mut seed.0).is_ok() {
            return Ok(seed);
        }
        let problem = if digits.bytes().all(|digit| digit.is_ascii_hexdigit()) {
            format!("has {}", digits.len())
        } else {
            "holds other characters".into()
        };
        Err(ErrorKind::BadSeed(problem).into())
    }
}

impl fmt::Debug for Seed {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("Seed(secret)")
    }
}

pub(crate) struct Draws(ChaCha20Rng);

impl Draws {
    /// An unbiased number below `limit`, which is not 0. This is Lemire's method, kept here because
    /// the sampling of the `rand` crate may change between its versions.
    #[inline]
    pub fn below(&mut self, limit: u32) -> u32 {
        loop {
            let product = u64::from(self.0.next_u32()) * u64::from(limit);
            let fraction = low_word(product);
            if fraction >= limit || fraction >= limit.wrapping_neg() % limit {
                return low_word(product >> 32);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_draw_comes_from_the_published_chacha20_block() {
        // RFC 8439, A.1, test vector 1 begins 76 b8 e0 ad.
        let draw = Seed([0; 32]).draws(Stream::Slide).below(1 << 16);
        assert_eq!(draw, 0xade0);
    }

    #[test]
    fn a_seed_reads_in_either_case_and_with_a_pasted_newline() {
        let seed: Seed = format!(" {}\r\n", "aB".repeat(32)).parse().unwrap();
        assert_eq!(seed.reveal(), &[0xab; 32]);
    }

    #[test]
    fn neither_a_bad_seed_nor_a_good_one_is_shown() {
        for text in [
            "c0ffee".to_owned(),
            "c0ffee".repeat(11),
            format!("c0ffee{}", "é".repeat(58)),
        ] {
            let message = text.parse::<Seed>().unwrap_err().to_string();
            assert!(
                message.contains("64 hex digits") && !message.contains("c0ffee"),
                "{message}"
            );
        }
        assert_eq!(format!("{:?}", Seed([7; 32])), "Seed(secret)");
    }
}
