//! `--adapter-registry`: one file per name, replaced whole.

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use std::fs::{self, File, Permissions};
use std::io::{ErrorKind, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

const FORMAT_VERSION: u32 = 1;

#[derive(Clone, Serialize, Deserialize)]
pub struct Record {
    format_version: u32,
    pub name: String,
    /// `None` records an unload, which must also hide a name given at start.
    pub path: Option<String>,
    /// Random, so that replicas notice a load of the same path.
    pub version: u64,
}

impl Record {
    pub fn new(name: &str, path: Option<&str>) -> Self {
        // Within the integers that every JSON reader keeps exact.
        Self {
            format_version: FORMAT_VERSION,
            name: name.into(),
            path: path.map(Into::into),
            version: fastrand::u64(1..1 << 53),
        }
    }
}

/// Every method blocks.
#[derive(Clone)]
pub struct Registry(PathBuf);

impl Registry {
    pub fn open(folder: PathBuf) -> Result<Self> {
        fs::create_dir_all(&folder)
            .with_context(|| format!("cannot create --adapter-registry {folder:?}"))?;
        Ok(Self(folder))
    }

    pub fn read(&self, name: &str) -> Result<Option<Record>> {
        read(&self.path(name))
    }

    /// A damaged file is reported and spoils only its own name.
    pub fn read_all(&self) -> Result<Vec<Record>> {
        let paths =
            fs::read_dir(&self.0)?.map(|entry| Ok(entry?.path())).collect::<Result<Vec<_>>>()?;
        let records = paths
            .iter()
            .filter(|path| path.extension().is_some_and(|extension| extension == "json"));
        Ok(records
            .filter_map(|path| read(path).inspect_err(|error| tracing::warn!("{error:#}")).ok()?)
            .collect())
    }

    pub fn last_change(&self) -> Result<SystemTime> {
        Ok(self.0.metadata()?.modified()?)
    }

    /// Once this returns, the record survives a crash. Until then, readers see the old one.
    pub fn write(&self, record: &Record) -> Result<()> {
        // Replicas may run as other users; the umask still applies.
        let mut file = tempfile::Builder::new()
            .permissions(Permissions::from_mode(0o666))
            .tempfile_in(&self.0)?;
        file.write_all(&serde_json::to_vec_pretty(record)?)?;
        file.as_file().sync_all()?;
        file.persist(self.path(&record.name))?;
        Ok(File::open(&self.0)?.sync_all()?)
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.join(file_name(name))
    }
}

/// Hashed, as a name may be long or have slashes.
fn file_name(name: &str) -> String {
    format!("{:x}.json", Sha256::digest(name))
}

fn read(path: &Path) -> Result<Option<Record>> {
    #[derive(Deserialize)]
    struct Header {
        format_version: u32,
    }
    let parse = |bytes: &[u8]| {
        let Header { format_version } = serde_json::from_slice(bytes)?;
        ensure!(
            format_version == FORMAT_VERSION,
            "it has format version {format_version}, and this release reads {FORMAT_VERSION}"
        );
        let record: Record = serde_json::from_slice(bytes)?;
        // A stray copy of an old record would otherwise undo later loads and unloads.
        ensure!(
            path.ends_with(file_name(&record.name)),
            "its file name is not that of {:?}",
            record.name
        );
        Ok(record)
    };
    let record = match fs::read(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
        bytes => {
            bytes.map_err(Into::into).and_then(|bytes| parse(crate::text::without_bom(&bytes)))
        }
    };
    record.map(Some).with_context(|| {
        format!("cannot read {:?} in the adapter registry", path.file_name().unwrap_or_default())
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    fn paths(registry: &Registry) -> Vec<(String, Option<String>)> {
        registry.read_all().unwrap().into_iter().map(|record| (record.name, record.path)).collect()
    }

    proptest! {
        #![proptest_config(crate::seeded(100))]

        #[test]
        fn a_damaged_file_spoils_only_its_own_name(name in "[./a é]{1,6}", place in 0..80_usize, byte: Option<u8>) {
            let folder = tempfile::tempdir().unwrap();
            let registry = Registry::open(folder.path().into()).unwrap();
            registry.write(&Record::new(&name, Some("path"))).unwrap();
            let mut bytes = serde_json::to_vec(&Record::new("b", Some("other"))).unwrap();
            match (bytes.get_mut(place), byte) {
                (Some(old), Some(new)) => *old = new,
                _ => bytes.truncate(place),
            }
            fs::write(registry.path("b"), bytes).unwrap();
            let mut others = paths(&registry);
            others.retain(|(name, _)| name != "b");
            prop_assert_eq!(others, [(name, Some("path".into()))]);
        }
    }

    #[test]
    fn a_copy_of_an_old_record_does_not_undo_an_unload() {
        let folder = tempfile::tempdir().unwrap();
        let registry = Registry::open(folder.path().into()).unwrap();
        registry.write(&Record::new("sql", Some("old"))).unwrap();
        fs::copy(registry.path("sql"), folder.path().join("copy.json")).unwrap();
        registry.write(&Record::new("sql", None)).unwrap();
        assert_eq!(paths(&registry), [("sql".into(), None)]);
    }
}
