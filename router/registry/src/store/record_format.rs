//! How every store names and parses a record.

use super::StoredRecord;
use crate::record::{AdapterName, AdapterRecord, FORMAT_VERSION};
use serde::Deserialize;
use std::sync::Arc;
use tracing::warn;

pub const RECORD_SUFFIX: &str = ".json";

pub fn file_name(name: &AdapterName) -> String {
    name.storage_key() + RECORD_SUFFIX
}

/// Parses the record that is stored under the file name `file`.
pub fn parse(file: &str, bytes: &[u8]) -> StoredRecord {
    let bytes = lorabay_types::without_bom(bytes);
    #[derive(Deserialize)]
    struct Header {
        format_version: u32,
    }
    if let Ok(Header { format_version }) = serde_json::from_slice(bytes)
        && format_version > FORMAT_VERSION
    {
        let reason = format!(
            "it has format version {format_version}, and this release reads {FORMAT_VERSION}"
        );
        return StoredRecord::Unreadable(cannot_read(file, reason));
    }
    match serde_json::from_slice::<AdapterRecord>(bytes) {
        Ok(record) if file == file_name(&record.name) => StoredRecord::Record(record.into()),
        // A stray copy of an old record would otherwise undo later loads and unloads.
        Ok(_) => StoredRecord::Damaged(cannot_read(file, "it holds another name's record")),
        // The parser's own message may quote an adapter's path, which a tenant must not see.
        Err(error) => {
            let reason =
                format!("it is damaged at line {}, column {}", error.line(), error.column());
            StoredRecord::Damaged(cannot_read(file, reason))
        }
    }
}

pub fn cannot_read(file: &str, reason: impl std::fmt::Display) -> String {
    format!("cannot read {file:?} in the adapter registry: {reason}")
}

/// Returns a scan's record. A bad one is logged, and affects only its own name.
pub fn valid_or_logged(stored: StoredRecord) -> Option<Arc<AdapterRecord>> {
    match stored {
        StoredRecord::Record(record) => return Some(record),
        StoredRecord::Missing => {}
        StoredRecord::Damaged(reason) | StoredRecord::Unreadable(reason) => warn!("{reason}"),
    }
    None
}
