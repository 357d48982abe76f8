//! API keys. The server keeps only a key's hash, which cannot leak the key, and which compares in
//! constant time with a key of any length.

use anyhow::{Result, ensure};
use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;

#[derive(Clone)]
pub struct Key(String);

impl Key {
    /// Validates and hashes a configured key. `origin` names its flag or field in errors.
    pub fn new(origin: &str, text: &str) -> Result<Self> {
        // A secret made from a file often ends in a line feed, which no header can carry.
        let text = text.trim();
        ensure!(
            !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_graphic()),
            "{origin} must be printable ASCII without spaces"
        );
        Ok(Self::hash(text))
    }

    pub fn from_sha256(origin: &str, hex_digest: &str) -> Result<Self> {
        let key = Self(hex_digest.trim().to_lowercase());
        ensure!(
            key.0.len() == 64 && key.0.bytes().all(|byte| byte.is_ascii_hexdigit()),
            "{origin} must have 64 hexadecimal digits"
        );
        ensure!(key != Self::hash(""), "{origin} is that of an empty key");
        Ok(key)
    }

    /// Hashes the key that a request presents.
    pub fn hash(text: &str) -> Self {
        Self(format!("{:x}", Sha256::digest(text.trim())))
    }

    /// Returns the hash for a map lookup. Timing that lookup reveals at most part of a hash.
    pub fn digest(&self) -> &str {
        &self.0
    }
}

impl PartialEq for Key {
    fn eq(&self, other: &Self) -> bool {
        self.0.as_bytes().ct_eq(other.0.as_bytes()).into()
    }
}
