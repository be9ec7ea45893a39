//! The seed of a layout, for when the user wants to know or to choose it.

use std::str::FromStr;

use jumpjack_error::{Context, Result};
use rustix::rand::{GetRandomFlags, getrandom};

/// 64 hex digits. It has no `Debug`, since it gives the layout away.
#[derive(Clone)]
pub struct Seed(String);

impl Seed {
    pub fn fresh() -> Result<Self> {
        let mut bytes = [0_u8; 32];
        // Linux never cuts a request of up to 256 bytes short.
        getrandom(&mut bytes, GetRandomFlags::empty())
            .map_err(std::io::Error::from)
            .context(|| "cannot get random bytes for a seed")?;
        Ok(Self(crate::hex(&bytes)))
    }

    pub fn digits(&self) -> &str {
        &self.0
    }
}

impl FromStr for Seed {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let text = text.trim();
        if text.len() != 64 || !text.bytes().all(|byte| byte.is_ascii_hexdigit()) {
            return Err("a seed is 64 hex digits, as --show-seed prints them");
        }
        Ok(Self(text.to_ascii_lowercase()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_fresh_seed_is_new_and_can_be_given_back() {
        let seed = Seed::fresh().unwrap();
        assert_ne!(seed.digits(), Seed::fresh().unwrap().digits());
        assert_eq!(
            seed.digits().parse::<Seed>().unwrap().digits(),
            seed.digits()
        );
    }

    #[test]
    fn other_text_is_no_seed() {
        for text in [
            "".to_owned(),
            "0".repeat(63),
            "0".repeat(65),
            "g".repeat(64),
        ] {
            assert!(text.parse::<Seed>().is_err(), "{text}");
        }
    }
}
