//! Reads and writes JSON documents that all replicas share, such as usage records.

use crate::registry::store_failed;
use crate::store::{Document, DocumentKey, Precondition, Store};
use lorabay_types::{ErrorKind, Result, without_bom};
use serde::Serialize;
use serde::de::DeserializeOwned;
use std::sync::Arc;

/// A handle on the registry's documents. A key is a relative path such as `usage/1234.json`, made
/// of ASCII letters, digits and `-_.`, and always lies in a directory.
#[derive(Clone)]
pub struct Documents {
    pub(crate) store: Arc<dyn Store>,
}

impl Documents {
    /// Returns `None` if there is no such document. A damaged one is an `Internal` error, and a
    /// failure of the store is `Unavailable`.
    pub async fn get<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        let document = self.store.get_document(&parse_key(key)?).await.map_err(store_failed)?;
        document.map(|document| parse(key, &document)).transpose()
    }

    /// Replaces a document unconditionally. This suits a key that only one replica writes.
    pub async fn put<T: Serialize>(&self, key: &str, value: &T) -> Result<()> {
        self.put_if(key, serialize(value)?, Precondition::Any).await.map(drop)
    }

    /// Writes a document unless one has that key, and returns whether it did.
    pub async fn create<T: Serialize>(&self, key: &str, value: &T) -> Result<bool> {
        self.put_if(key, serialize(value)?, Precondition::Missing).await
    }

    /// Replaces a document by what `change` makes of it, and returns that. `change` runs again if
    /// another writer gets in between. A success has applied it exactly once, and an error at most
    /// once.
    pub async fn update<T: Serialize + DeserializeOwned>(
        &self,
        key: &str,
        mut change: impl FnMut(Option<T>) -> Result<T>,
    ) -> Result<T> {
        loop {
            let old = self.store.get_document(&parse_key(key)?).await.map_err(store_failed)?;
            let new = change(old.as_ref().map(|old| parse(key, old)).transpose()?)?;
            let bytes = serialize(&new)?;
            let is_unchanged = old.as_ref().is_some_and(|old| old.bytes == bytes);
            if is_unchanged || self.put_if(key, bytes, old.into()).await? {
                return Ok(new);
            }
        }
    }

    /// Returns the sorted keys of all documents below the directory `prefix`, at any depth.
    pub async fn list(&self, prefix: &str) -> Result<Vec<String>> {
        let keys = self.store.list_documents(&parse_key(prefix)?).await.map_err(store_failed)?;
        let mut keys = Vec::from_iter(keys.iter().map(DocumentKey::to_string));
        keys.sort();
        Ok(keys)
    }

    /// Deleting a missing document is no error.
    pub async fn delete(&self, key: &str) -> Result<()> {
        self.store.delete_document(&parse_key(key)?).await.map_err(store_failed)
    }

    async fn put_if(&self, key: &str, bytes: Vec<u8>, precondition: Precondition) -> Result<bool> {
        self.store.put_document(&parse_key(key)?, bytes, precondition).await.map_err(store_failed)
    }
}

fn parse_key(key: &str) -> Result<DocumentKey> {
    DocumentKey::new(key).map_err(|error| ErrorKind::Internal.error(error))
}

fn serialize(value: &impl Serialize) -> Result<Vec<u8>> {
    serde_json::to_vec(value).map_err(|error| ErrorKind::Internal.error(error))
}

fn parse<T: DeserializeOwned>(key: &str, document: &Document) -> Result<T> {
    // The parser's own message may quote what another tenant has stored.
    serde_json::from_slice(without_bom(&document.bytes)).map_err(|error| {
        let (line, column) = (error.line(), error.column());
        ErrorKind::Internal.error(format!(
            "{key:?} in the adapter registry is damaged at line {line}, column {column}"
        ))
    })
}

#[tokio::test]
async fn concurrent_updates_of_a_document_are_each_applied_once() {
    let dir = tempfile::tempdir().unwrap();
    let config = crate::RegistryConfig { path: dir.path().into(), stores_loads: true };
    let count_to_ten = async || {
        let store = Arc::new(crate::DirectoryStore::open(&config).unwrap());
        let documents = Documents { store };
        for _ in 0..10 {
            documents.update("a/b/count", |count| Ok(count.unwrap_or(0) + 1)).await.unwrap();
        }
        documents
    };
    let (documents, ..) = tokio::join!(count_to_ten(), count_to_ten(), count_to_ten());
    assert_eq!(documents.get("a/b/count").await, Ok(Some(30)));
    assert_eq!(documents.create("a/b/count", &0).await, Ok(false));
    documents.put("a/other", &1).await.unwrap();
    assert_eq!(documents.list("a").await.unwrap(), ["a/b/count", "a/other"]);
    documents.delete("a/b/count").await.unwrap();
    assert_eq!(documents.list("a").await.unwrap(), ["a/other"]);
    for key in ["a/../b", "/a", "uploads/a", "record.json", "a/.lock", "a/é"] {
        assert!(documents.put(key, &1).await.is_err(), "{key}");
    }
}
