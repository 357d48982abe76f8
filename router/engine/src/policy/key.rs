//! A key as the server holds it: only a hash, which cannot leak, and takes the same time to compare
//! with a key of any length.

use anyhow::{Result, ensure};
use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;

#[derive(Clone)]
pub struct Key(String);

impl Key {
    /// `what` names it in errors.
    pub fn new(what: &str, text: &str) -> Result<Self> {
        // A secret made from a file often ends in a line feed, which no header can carry.
        let text = text.trim();
        ensure!(
            !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_graphic()),
            "{what} must be printable ASCII without spaces"
        );
        Ok(Self::offered(text))
    }

    pub fn from_sha256(what: &str, digits: &str) -> Result<Self> {
        let key = Self(digits.trim().to_lowercase());
        ensure!(
            key.0.len() == 64 && key.0.bytes().all(|byte| byte.is_ascii_hexdigit()),
            "{what} must have 64 hexadecimal digits"
        );
        ensure!(key != Self::offered(""), "{what} is that of an empty key");
        Ok(key)
    }

    pub fn offered(text: &str) -> Self {
        Self(format!("{:x}", Sha256::digest(text.trim())))
    }

    /// Timing a search by this tells at most a part of a hash.
    pub fn index(&self) -> &str {
        &self.0
    }
}

impl PartialEq for Key {
    fn eq(&self, other: &Self) -> bool {
        self.0.as_bytes().ct_eq(other.0.as_bytes()).into()
    }
}
