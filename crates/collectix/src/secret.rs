//! What only a job's members know. It never leaves the process: only seals made with it do.

use std::fmt;

use hmac::{Hmac, KeyInit, Mac};
use serde::Serialize;
use sha2::Sha256;

use crate::codec;

/// An HMAC-SHA-256.
pub(crate) type Seal = [u8; 32];

/// The default is what everyone knows.
#[derive(Clone, Default)]
pub(crate) struct Secret([u8; 32]);

impl Secret {
    /// A secret for those who know both this one and `more`.
    pub fn and(&self, more: &[u8]) -> Self {
        Self(self.seal("secret", &more))
    }

    /// A seal made for one purpose is good for no other.
    pub fn seal(&self, purpose: &str, message: &impl Serialize) -> Seal {
        self.digest(purpose, message).finalize().into_bytes().into()
    }

    /// Compares in constant time.
    pub fn made(&self, seal: &Seal, purpose: &str, message: &impl Serialize) -> bool {
        self.digest(purpose, message).verify_slice(seal).is_ok()
    }

    fn digest(&self, purpose: &str, message: &impl Serialize) -> Hmac<Sha256> {
        let digest = Hmac::new_from_slice(&self.0).expect("HMAC takes a key of any length");
        digest.chain_update(codec::encode(&(purpose, message)))
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("***")
    }
}

/// A number that nobody can guess, and that will not come again.
pub(crate) type Nonce = [u8; 16];

pub(crate) fn nonce() -> std::io::Result<Nonce> {
    let mut nonce = Nonce::default();
    getrandom::fill(&mut nonce)?;
    Ok(nonce)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_seal_holds_for_one_secret_purpose_and_message() {
        let secret = Secret::default().and(b"token");
        let seal = secret.seal("link", &7);
        assert!(secret.made(&seal, "link", &7));
        assert!(!secret.made(&seal, "link", &8) && !secret.made(&seal, "letter", &7));
        for other in [Secret::default(), Secret::default().and(b"other"), secret.and(b"")] {
            assert!(!other.made(&seal, "link", &7));
        }
    }
}
