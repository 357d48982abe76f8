//! Blocking access to the registry's directory, which has one JSON file for each name. A write
//! replaces a whole file by renaming.

use super::file_writer::{FileWriter, LOCK_FILE};
use crate::permissions;
use crate::record::{AdapterName, AdapterRecord, random_id};
use crate::store::StoredRecord;
use crate::store::record_format::{cannot_read, file_name, parse, valid_or_logged};
use anyhow::Result;
use std::collections::HashMap;
use std::fs::{self, File, Metadata};
use std::io::{self, ErrorKind, Read};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, SystemTime};
use tracing::warn;

/// A file's modification time is coarse, so it proves nothing until it is this old.
const MTIME_SETTLE_TIME: Duration = Duration::from_secs(2);

/// Tells whether a file or a directory has changed.
#[derive(Clone, Copy, Debug, PartialEq)]
struct ChangeStamp {
    inode: u64,
    size: u64,
    modified: SystemTime,
}

impl ChangeStamp {
    /// Returns `None` while a further change could still leave the stamp the same.
    fn settled(metadata: &Metadata) -> Option<Self> {
        let modified = metadata.modified().ok()?;
        let stamp = Self { inode: metadata.ino(), size: metadata.len(), modified };
        modified.elapsed().is_ok_and(|age| age > MTIME_SETTLE_TIME).then_some(stamp)
    }
}

/// Every method blocks. An error means that the file system has failed, and not one record.
pub struct RecordFiles {
    path: PathBuf,
    writer: FileWriter,
    /// Caches parsed files, since every request reads its name's record, which may list thousands
    /// of versions.
    parsed: Mutex<HashMap<PathBuf, (ChangeStamp, StoredRecord)>>,
}

impl RecordFiles {
    pub fn new(path: PathBuf) -> Self {
        Self { writer: FileWriter::new(path.clone()), path, parsed: Mutex::default() }
    }

    pub fn read(&self, name: &AdapterName) -> Result<StoredRecord> {
        self.read_file(&self.path_of(name))
    }

    /// Reads all records.
    pub fn read_all(&self) -> Result<Vec<Arc<AdapterRecord>>> {
        let mut records = Vec::new();
        for path in self.record_paths()? {
            match self.read_file(&path) {
                Ok(stored) => records.extend(valid_or_logged(stored)),
                Err(error) => warn!("{error:#}"),
            }
        }
        Ok(records)
    }

    /// Returns a tag that stays the same only while the records do.
    pub fn etag(&self) -> Result<Option<String>> {
        let stamp = ChangeStamp::settled(&self.path.metadata()?);
        Ok(stamp.map(|stamp| format!("{stamp:?}")))
    }

    /// Writes `record` if the stored one matches `expected`. A file lock keeps other replicas from
    /// writing in between. Readers see the old record until the new one is complete.
    pub fn compare_and_swap(
        &self,
        expected: &StoredRecord,
        record: &AdapterRecord,
    ) -> Result<bool> {
        let path = self.path_of(&record.name);
        let bytes = serde_json::to_vec_pretty(record)?;
        let write = self.writer.begin(&self.path, &bytes)?;
        let old = self.read_file(&path)?;
        if !old.matches(expected) {
            return Ok(false);
        }
        if let StoredRecord::Damaged(_) = old {
            // It may be the only list of the name's uploaded versions.
            fs::copy(&path, path.with_extension(format!("damaged-{}", random_id())))?;
        }
        let adds_name = matches!(old, StoredRecord::Missing) && record.is_loaded();
        write.commit(&path, !adds_name)?;
        Ok(true)
    }

    /// Fills the reserve if there are records, and takes other users' access to them away.
    pub fn maintain(&self) -> Result<()> {
        let records = self.record_paths()?;
        for path in records.iter().chain([&self.path.join(LOCK_FILE)]) {
            permissions::make_private(path);
        }
        let sizes = records.iter().filter_map(|path| Some(path.metadata().ok()?.len() as usize));
        if let Some(largest) = sizes.max() {
            let _lock = self.writer.lock()?;
            self.writer.fill_reserve(largest)?;
        }
        Ok(())
    }

    fn path_of(&self, name: &AdapterName) -> PathBuf {
        self.path.join(file_name(name))
    }

    fn record_paths(&self) -> io::Result<Vec<PathBuf>> {
        let entries = fs::read_dir(&self.path)?.map(|entry| Ok(entry?.path()));
        let mut paths = entries.collect::<io::Result<Vec<_>>>()?;
        paths.retain(|path| path.extension().is_some_and(|extension| extension == "json"));
        Ok(paths)
    }

    fn read_file(&self, path: &Path) -> Result<StoredRecord> {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        let mut file = match File::open(path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(StoredRecord::Missing),
            Err(error) if error.kind() == ErrorKind::PermissionDenied && path.exists() => {
                return Ok(StoredRecord::Unreadable(cannot_read(&name, error)));
            }
            file => file?,
        };
        let stamp = ChangeStamp::settled(&file.metadata()?);
        if let Some((cached_stamp, stored)) = self.parsed().get(path)
            && stamp == Some(*cached_stamp)
        {
            return Ok(stored.clone());
        }
        let mut bytes = Vec::new();
        if let Err(error) = file.read_to_end(&mut bytes) {
            // After an error, the registry falls back to its cached record. A file that was never
            // read has none, and the name could then resolve to other weights.
            if !self.parsed().contains_key(path) {
                return Ok(StoredRecord::Unreadable(cannot_read(&name, error)));
            }
            return Err(error.into());
        }
        let stored = parse(&name, &bytes);
        if let Some(stamp) = stamp {
            self.parsed().insert(path.into(), (stamp, stored.clone()));
        }
        Ok(stored)
    }

    fn parsed(&self) -> MutexGuard<'_, HashMap<PathBuf, (ChangeStamp, StoredRecord)>> {
        self.parsed.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    fn record(name: &str, path: Option<&str>) -> AdapterRecord {
        AdapterRecord::new(&AdapterName::of_operator(name), path)
    }

    fn overwrite(files: &RecordFiles, record: AdapterRecord) {
        assert!(files.compare_and_swap(&files.read(&record.name).unwrap(), &record).unwrap());
    }

    fn paths(files: &RecordFiles) -> Vec<(String, Option<String>)> {
        files
            .read_all()
            .unwrap()
            .into_iter()
            .map(|record| (record.name.text.clone(), record.path.clone()))
            .collect()
    }

    proptest! {
        #![proptest_config(lorabay_types::seeded!(100))]

        #[test]
        fn a_damaged_file_spoils_only_its_own_name(name in "[./a é]{1,6}", offset in 0..80_usize, byte: Option<u8>) {
            let dir = tempfile::tempdir().unwrap();
            let files = RecordFiles::new(dir.path().into());
            overwrite(&files, record(&name, Some("path")));
            let mut bytes = serde_json::to_vec(&record("b", Some("other"))).unwrap();
            match (bytes.get_mut(offset), byte) {
                (Some(old), Some(new)) => *old = new,
                _ => bytes.truncate(offset),
            }
            fs::write(files.path_of(&AdapterName::of_operator("b")), bytes).unwrap();
            let mut others = paths(&files);
            others.retain(|(name, _)| name != "b");
            prop_assert_eq!(others, [(name, Some("path".into()))]);
        }
    }

    #[test]
    fn a_record_that_has_never_been_readable_is_not_taken_for_none() {
        let dir = tempfile::tempdir().unwrap();
        let files = RecordFiles::new(dir.path().into());
        let name = AdapterName::of_operator("sql");
        fs::create_dir(files.path_of(&name)).unwrap();
        assert!(matches!(files.read(&name), Ok(StoredRecord::Unreadable(_))));
    }

    #[test]
    fn a_copy_of_an_old_record_does_not_undo_an_unload() {
        let dir = tempfile::tempdir().unwrap();
        let files = RecordFiles::new(dir.path().into());
        overwrite(&files, record("sql", Some("old")));
        fs::copy(files.path_of(&AdapterName::of_operator("sql")), dir.path().join("copy.json"))
            .unwrap();
        overwrite(&files, record("sql", None));
        assert_eq!(paths(&files), [("sql".into(), None)]);
    }

    #[test]
    fn of_replicas_that_write_one_new_name_at_once_one_wins() {
        let dir = tempfile::tempdir().unwrap();
        for name in (0..100).map(|number: u32| number.to_string()) {
            let write = || {
                let files = RecordFiles::new(dir.path().into());
                files
                    .compare_and_swap(&StoredRecord::Missing, &record(&name, Some("path")))
                    .unwrap()
            };
            let won = std::thread::scope(|scope| {
                [(); 3].map(|()| scope.spawn(write)).map(|replica| replica.join().unwrap())
            });
            assert_eq!(won.iter().filter(|has_won| **has_won).count(), 1);
        }
    }
}
