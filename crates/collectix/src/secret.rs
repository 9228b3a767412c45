//! The secret that a job's members share. It never leaves the process: only MACs made with it do.

use std::fmt;

use hmac::{Hmac, KeyInit, Mac as _};
use serde::Serialize;
use sha2::Sha256;

use crate::codec;

/// An HMAC-SHA-256.
pub(crate) type Mac = [u8; 32];

/// The default is public, and is what a job with no token uses.
#[derive(Clone, Default)]
pub(crate) struct Secret([u8; 32]);

impl Secret {
    /// Derives a secret that only those who know both this one and `more` can compute.
    pub fn derive(&self, more: &[u8]) -> Self {
        Self(self.sign("secret", &more))
    }

    /// A MAC made for one purpose is valid for no other.
    pub fn sign(&self, purpose: &str, message: &impl Serialize) -> Mac {
        self.digest(purpose, message).finalize().into_bytes().into()
    }

    /// Checks a MAC, in constant time.
    pub fn verify(&self, mac: &Mac, purpose: &str, message: &impl Serialize) -> bool {
        self.digest(purpose, message).verify_slice(mac).is_ok()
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
    fn a_mac_holds_for_one_secret_purpose_and_message() {
        let secret = Secret::default().derive(b"token");
        let mac = secret.sign("link", &7);
        assert!(secret.verify(&mac, "link", &7));
        assert!(!secret.verify(&mac, "link", &8) && !secret.verify(&mac, "letter", &7));
        for other in [Secret::default(), Secret::default().derive(b"other"), secret.derive(b"")] {
            assert!(!other.verify(&mac, "link", &7));
        }
    }
}
