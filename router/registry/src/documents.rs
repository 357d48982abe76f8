//! Reads and writes JSON documents that all replicas share, such as the pauses.

use crate::registry::{store_failed, unless_down};
use crate::store::{Document, DocumentKey, Store};
use lorabay_types::{ErrorKind, Result, without_bom};
use serde::Serialize;
use serde::de::DeserializeOwned;
use std::sync::Arc;
use std::time::Duration;

/// A handle on the registry's documents. A key is a relative path such as `pauses/current.json`, made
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

    /// Replaces a document by what `change` makes of it, and returns that. `change` runs again if
    /// another writer gets in between. A success has applied it exactly once, and an error at most
    /// once.
    pub async fn update<T: Serialize + DeserializeOwned>(
        &self,
        key: &str,
        mut change: impl FnMut(Option<T>) -> Result<T>,
    ) -> Result<T> {
        let stored_key = parse_key(key)?;
        loop {
            let old = self.store.get_document(&stored_key).await.map_err(store_failed)?;
            let new = change(old.as_ref().map(|old| parse(key, old)).transpose()?)?;
            let bytes = serialize(&new)?;
            let is_unchanged = old.as_ref().is_some_and(|old| old.bytes == bytes);
            if is_unchanged
                || self
                    .store
                    .put_document(&stored_key, bytes, old.into())
                    .await
                    .map_err(store_failed)?
            {
                return Ok(new);
            }
        }
    }

    /// Runs a call for a request, but gives up as soon as the store is known to be down.
    pub async fn unless_down<T>(&self, call: impl Future<Output = Result<T>>) -> Result<T> {
        unless_down(&*self.store, call).await
    }

    /// Returns the time within which replicas should notice a change. It is zero if reads are cheap.
    pub fn max_staleness(&self) -> Duration {
        self.store.max_staleness()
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
    let count_to_ten = async || {
        let store = Arc::new(crate::store::DirectoryStore::open(dir.path(), false).unwrap());
        let documents = Documents { store };
        for _ in 0..10 {
            documents.update("a/b/count", |count| Ok(count.unwrap_or(0) + 1)).await.unwrap();
        }
        documents
    };
    let (documents, ..) = tokio::join!(count_to_ten(), count_to_ten(), count_to_ten());
    assert_eq!(documents.get("a/b/count").await, Ok(Some(30)));
    documents.update("a/other", |_| Ok(1)).await.unwrap();
    let mut keys = documents.store.list_documents(&parse_key("a").unwrap()).await.unwrap();
    keys.sort();
    assert_eq!(Vec::from_iter(keys.iter().map(DocumentKey::as_str)), ["a/b/count", "a/other"]);
    for key in ["a/../b", "/a", "uploads/a", "record.json", "a/.lock", "a/é"] {
        assert!(parse_key(key).is_err(), "{key}");
    }
}
