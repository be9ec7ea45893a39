//! Session tokens. Each carries its own signed expiry, so a guest can ask for any number of them
//! and the monitor keeps none.

use std::io;
use std::time::Duration;

use hmac::{Hmac, KeyInit, Mac};
use rustix::rand::{GetRandomFlags, getrandom};
use sha2::Sha256;

const EXPIRY_BYTES: usize = 8;
const SIGNATURE_BYTES: usize = 16;

/// The secret that signs one VM's tokens. It is in no snapshot, so a clone has another.
pub struct TokenKey(Hmac<Sha256>);

impl TokenKey {
    pub fn random() -> io::Result<Self> {
        let mut key = [0; 64];
        // Linux never cuts a request of this size short.
        rustix::io::retry_on_intr(|| getrandom(&mut key, GetRandomFlags::empty()))?;
        Ok(Self(Hmac::new(&key.into())))
    }

    /// A token that is good until the service's clock shows `expiry`.
    pub fn issue(&self, expiry: Duration) -> String {
        let expiry = u64::try_from(expiry.as_micros())
            .unwrap_or(u64::MAX)
            .to_be_bytes();
        let signature = self.0.clone().chain_update(expiry).finalize().into_bytes();
        hex::encode([&expiry, &signature[..SIGNATURE_BYTES]].concat())
    }

    pub fn accepts(&self, token: &[u8], now: Duration) -> bool {
        let (mut expiry, mut signature) = ([0; EXPIRY_BYTES], [0; SIGNATURE_BYTES]);
        token
            .split_at_checked(2 * EXPIRY_BYTES)
            .is_some_and(|(head, tail)| {
                hex::decode_to_slice(head, &mut expiry).is_ok()
                    && hex::decode_to_slice(tail, &mut signature).is_ok()
                    && self
                        .0
                        .clone()
                        .chain_update(expiry)
                        .verify_truncated_left(&signature)
                        .is_ok()
                    && now < Duration::from_micros(u64::from_be_bytes(expiry))
            })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MINUTE: Duration = Duration::from_secs(60);

    #[test]
    fn a_token_with_any_digit_changed_or_cut_off_is_refused() {
        let key = TokenKey::random().unwrap();
        let token = key.issue(MINUTE).into_bytes();
        assert!(key.accepts(&token, Duration::ZERO));
        for at in 0..token.len() {
            let mut forged = token.clone();
            forged[at] = if token[at] == b'f' { b'e' } else { b'f' };
            assert!(!key.accepts(&forged, Duration::ZERO), "digit {at}");
            assert!(!key.accepts(&token[..at], Duration::ZERO), "{at} digits");
        }
    }
}
