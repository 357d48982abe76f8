//! Blocking access to the documents in the registry's directory, each of which is one file.

use super::file_writer::FileWriter;
use crate::permissions;
use crate::store::{Document, DocumentKey, Precondition};
use anyhow::Result;
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

pub struct DocumentFiles {
    root: PathBuf,
    writer: FileWriter,
}

impl DocumentFiles {
    pub fn new(root: PathBuf) -> Self {
        Self { writer: FileWriter::new(root.clone()), root }
    }

    pub fn read(&self, key: &DocumentKey) -> Result<Option<Document>> {
        let bytes = self.unless_missing(fs::read(self.root.join(key.as_str())))?;
        Ok(bytes.map(|bytes| Document { bytes, version: None }))
    }

    pub fn write(
        &self,
        key: &DocumentKey,
        bytes: &[u8],
        precondition: &Precondition,
    ) -> Result<bool> {
        let path = self.root.join(key.as_str());
        let dir = path.parent().expect("it lies in the registry");
        self.create_dirs(dir)?;
        let write = self.writer.begin(dir, bytes)?;
        let old = self.read(key)?.map(|old| old.bytes);
        let holds = match precondition {
            Precondition::Missing => old.is_none(),
            Precondition::Unchanged(expected) => old.as_ref() == Some(&expected.bytes),
        };
        if holds {
            let frees_as_much = old.is_some_and(|old| old.len() >= bytes.len());
            write.commit(&path, frees_as_much)?;
        }
        Ok(holds)
    }

    pub fn list(&self, prefix: &DocumentKey) -> Result<Vec<DocumentKey>> {
        let mut keys = Vec::new();
        let entries = self.unless_missing(fs::read_dir(self.root.join(prefix.as_str())))?;
        for entry in entries.into_iter().flatten() {
            let entry = entry?;
            // A staged file's name starts with a dot, and is therefore no key.
            let key = format!("{prefix}/{}", entry.file_name().to_string_lossy());
            match DocumentKey::new(&key) {
                Ok(key) if entry.file_type()?.is_dir() => keys.extend(self.list(&key)?),
                Ok(key) => keys.push(key),
                Err(_) => {}
            }
        }
        Ok(keys)
    }

    /// Never creates the registry itself, which may be a volume that has been unmounted.
    fn create_dirs(&self, dir: &Path) -> io::Result<()> {
        if dir == self.root || dir.is_dir() {
            return Ok(());
        }
        let parent = dir.parent().expect("it lies in the registry");
        self.create_dirs(parent)?;
        match permissions::directory().create(dir) {
            Err(error) if error.kind() != ErrorKind::AlreadyExists => Err(error),
            _ => File::open(parent)?.sync_all(),
        }
    }

    /// Turns a missing file into `None`. If the whole registry is missing, that is an error.
    fn unless_missing<T>(&self, result: io::Result<T>) -> io::Result<Option<T>> {
        match result {
            Err(error) if error.kind() == ErrorKind::NotFound && self.root.is_dir() => Ok(None),
            result => result.map(Some),
        }
    }
}
