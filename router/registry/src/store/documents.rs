//! The part of a store that holds small documents by key, such as usage records and pauses.

use super::UPLOADS_DIR;
use super::s3::ObjectVersion;
use anyhow::{Result, ensure};
use async_trait::async_trait;
use std::fmt;

/// A path within the registry, such as `usage/2027-01-02/1234.json`, or the start of such paths.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct DocumentKey(String);

impl DocumentKey {
    /// Accepts only what is the same plain path in a directory and in a bucket. Users' text, such
    /// as a tenant's name, therefore belongs in the document, or must be hashed.
    pub fn new(key: &str) -> Result<Self> {
        let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte);
        let is_part =
            |part: &str| !part.is_empty() && !part.starts_with('.') && part.bytes().all(is_plain);
        ensure!(key.split('/').all(is_part), "{key:?} is no key of a document");
        let is_reserved = match key.split_once('/') {
            Some((top, _)) => top == UPLOADS_DIR,
            // Adapters' records lie at the top level.
            None => key == UPLOADS_DIR || key.ends_with(".json"),
        };
        ensure!(!is_reserved, "the key {key:?} is reserved for adapters");
        Ok(Self(key.into()))
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for DocumentKey {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(&self.0)
    }
}

#[derive(Clone)]
pub struct Document {
    pub bytes: Vec<u8>,
    /// What a conditional write compares in S3. The directory compares the bytes.
    pub(super) version: Option<ObjectVersion>,
}

/// What must be stored under a key for a write to take place.
#[derive(Clone)]
pub enum Precondition {
    Missing,
    /// This document, as it was read.
    Unchanged(Document),
}

impl From<Option<Document>> for Precondition {
    fn from(read: Option<Document>) -> Self {
        read.map_or(Self::Missing, Self::Unchanged)
    }
}

#[async_trait]
pub trait DocumentStore: Send + Sync {
    async fn get_document(&self, key: &DocumentKey) -> Result<Option<Document>>;

    /// Atomically replaces a document if `precondition` holds, and returns whether it did. After an
    /// error, the write may or may not take effect.
    async fn put_document(
        &self,
        key: &DocumentKey,
        bytes: Vec<u8>,
        precondition: Precondition,
    ) -> Result<bool>;

    /// Returns the keys below `prefix/`, at any depth and in any order.
    async fn list_documents(&self, prefix: &DocumentKey) -> Result<Vec<DocumentKey>>;
}
