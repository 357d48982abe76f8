//! Reads the `--tenants` file, and reloads it whenever it changes.

use super::key::Key;
use anyhow::{Context, Result, anyhow, bail, ensure};
use bytesize::ByteSize;
use lorabay_types::{BlockingPool, Tenant, TenantId, without_bom};
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};
use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, PoisonError, RwLock, RwLockReadGuard};
use std::time::{Duration, Instant};
use tracing::{error, info};

const POLL_INTERVAL: Duration = Duration::from_secs(1);
const MAX_NAME_BYTES: usize = 128;
const WEIGHT_RANGE: std::ops::RangeInclusive<f64> = 1e-3..=1e6;

#[derive(Clone, Default)]
pub struct Tenants {
    file: Option<PathBuf>,
    /// The server's own keys, which no tenant may have.
    operator_keys: Vec<Key>,
    entries: Arc<RwLock<Entries>>,
}

#[derive(Default)]
struct Entries {
    by_key: HashMap<String, Arc<Tenant>>,
    by_id: HashMap<TenantId, Arc<Tenant>>,
    read_at: Option<Instant>,
}

impl Tenants {
    pub(super) fn open(file: Option<PathBuf>, operator_keys: Vec<Key>) -> Result<Self> {
        let tenants = Self { file, operator_keys, ..Self::default() };
        if let Some(file) = &tenants.file {
            tenants.reload(file, &std::fs::read(file).map_err(|error| error.to_string()))?;
        }
        Ok(tenants)
    }

    pub fn is_enabled(&self) -> bool {
        self.file.is_some()
    }

    pub fn get(&self, id: TenantId) -> Option<Arc<Tenant>> {
        self.entries().by_id.get(&id).cloned()
    }

    pub(super) fn find_by_name(&self, name: &str) -> Option<Arc<Tenant>> {
        let entries = self.entries();
        entries.by_id.values().find(|tenant| tenant.id.0 == Some(name)).cloned()
    }

    pub(super) fn find_by_key(&self, key: &Key) -> Option<Arc<Tenant>> {
        self.entries().by_key.get(key.digest()).cloned()
    }

    /// Returns every tenant's `adapter_dir`.
    pub fn adapter_dirs(&self) -> Vec<String> {
        let entries = self.entries();
        let dirs = entries.by_id.values().filter_map(|tenant| tenant.adapter_dir.as_ref());
        dirs.map(|dir| dir.to_string_lossy().into()).collect()
    }

    /// Returns when the tenants file was last loaded, if there is one.
    pub fn read_at(&self) -> Option<Instant> {
        self.entries().read_at
    }

    /// Polls the file for changes, and calls `on_removal` for each tenant that is gone. While the
    /// file is invalid, the last valid version stays in effect.
    pub async fn watch_file(&self, on_removal: impl Fn(TenantId)) {
        let file_threads = BlockingPool::new(10 * POLL_INTERVAL);
        let mut last_contents = None;
        while let Some(file) = &self.file {
            let path = file.clone();
            let read =
                file_threads.run(|| std::fs::read(path).map_err(|error| error.to_string())).await;
            let bytes = read.unwrap_or_else(|| Err("it does not answer".into()));
            if last_contents.as_ref() != Some(&bytes) {
                match self.reload(file, &bytes) {
                    Ok(previous) => {
                        info!("Read the tenants from {file:?}");
                        for id in previous.by_id.into_keys() {
                            if self.get(id).is_none() {
                                on_removal(id);
                            }
                        }
                    }
                    Err(cause) => error!("Keeping the tenants as they were: {cause:#}"),
                }
                last_contents = Some(bytes);
            }
            tokio::time::sleep(POLL_INTERVAL).await;
        }
    }

    fn entries(&self) -> RwLockReadGuard<'_, Entries> {
        self.entries.read().unwrap_or_else(PoisonError::into_inner)
    }

    /// Replaces the tenants with the file's contents, and returns the previous ones.
    fn reload(&self, file: &Path, bytes: &Result<Vec<u8>, String>) -> Result<Entries> {
        let parsed = match bytes {
            Ok(bytes) => self.parse(bytes),
            Err(cause) => Err(anyhow!("{cause}")),
        };
        let entries = parsed.with_context(|| format!("cannot read --tenants {file:?}"))?;
        let mut current = self.entries.write().unwrap_or_else(PoisonError::into_inner);
        let read_at = Some(Instant::now());
        Ok(std::mem::replace(&mut current, Entries { read_at, ..entries }))
    }

    fn parse(&self, bytes: &[u8]) -> Result<Entries> {
        let Value::Array(list) = serde_json::from_slice(without_bom(bytes))? else {
            bail!("it must hold a JSON list");
        };
        let mut entries = Entries::default();
        for (number, entry) in (1..).zip(list) {
            let (key, tenant) = parse_entry(entry).with_context(|| format!("entry {number}"))?;
            let tenant = Arc::new(tenant);
            ensure!(
                entries.by_id.insert(tenant.id, tenant.clone()).is_none(),
                "entry {number} has the name of an earlier one"
            );
            ensure!(
                !self.operator_keys.contains(&key)
                    && entries.by_key.insert(key.digest().into(), tenant).is_none(),
                "entry {number} has the key of an earlier one, or of --api-key or --admin-key"
            );
        }
        Ok(entries)
    }
}

/// Parses a tenant field by field, as serde's errors would quote a key that is in the wrong field.
fn parse_entry(entry: Value) -> Result<(Key, Tenant)> {
    let Value::Object(mut fields) = entry else { bail!("it must be an object") };
    let fields = &mut fields;
    let name: String = take_field(fields, "name", "a string")?.context("it has no `name`")?;
    ensure!(
        (1..=MAX_NAME_BYTES).contains(&name.len()) && !name.contains(char::is_control),
        "`name` must have 1 to {MAX_NAME_BYTES} bytes, and no control characters"
    );
    let key: Option<String> = take_field(fields, "key", "a string")?;
    let key_sha256: Option<String> = take_field(fields, "key_sha256", "a string")?;
    let key = match (key, key_sha256) {
        (Some(key), None) => Key::new("`key`", &key)?,
        (None, Some(digest)) => Key::from_sha256("`key_sha256`", &digest)?,
        _ => bail!("it must have either `key` or `key_sha256`"),
    };
    let tenant = Tenant {
        id: TenantId::named(&name),
        weight: take_field(fields, "weight", "a number")?,
        max_concurrent_requests: take_field(fields, "max_concurrent_requests", "a whole number")?,
        max_stored_size: take_field::<ByteSize>(
            fields,
            "max_stored_size",
            "a size such as \"20GiB\"",
        )?
        .map(|size| size.as_u64()),
        adapter_dir: take_field(fields, "adapter_dir", "a string")?,
    };
    ensure!(
        tenant.weight.is_none_or(|weight| WEIGHT_RANGE.contains(&weight)),
        "`weight` must be from {} to {}",
        WEIGHT_RANGE.start(),
        WEIGHT_RANGE.end()
    );
    ensure!(
        tenant.adapter_dir.as_deref().is_none_or(Path::is_absolute),
        "`adapter_dir` must be an absolute path"
    );
    // A misspelt quota would otherwise be ignored.
    if let Some(unknown) = fields.keys().next() {
        bail!("{unknown:?} is not a field of a tenant");
    }
    Ok((key, tenant))
}

fn take_field<T: DeserializeOwned>(
    fields: &mut Map<String, Value>,
    name: &str,
    kind: &str,
) -> Result<Option<T>> {
    let value = fields.remove(name).unwrap_or_default();
    serde_json::from_value(value).map_err(|_| anyhow!("`{name}` must be {kind}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(text: &str) -> Result<Entries> {
        Tenants::open(None, vec![Key::hash("admin")])?.parse(text.as_bytes())
    }

    #[test]
    fn a_file_is_read_as_people_save_it() {
        // The SHA-256 of "abc".
        let digits = "BA7816BF8F01CFEA414140DE5DAE2223B00361A396177A9CB410FF61F20015AD";
        let text = format!(
            "\u{feff}[\r\n{{\"key_sha256\": \"{digits}\", \"name\": \"a\", \"max_stored_size\": \"2KiB\"}},\r\n\
             {{\"name\": \"b\", \"key\": \"k\\n\", \"max_stored_size\": 7, \"weight\": null}}]\r\n"
        );
        let entries = parse(&text).unwrap();
        let size = |key| entries.by_key[Key::hash(key).digest()].max_stored_size;
        assert_eq!(["abc", "k"].map(size), [Some(2048), Some(7)]);
    }

    #[test]
    fn an_error_names_the_cause_and_no_key() {
        for (text, cause) in [
            (r#"{"a": "secret"}"#, "a JSON list"),
            (r#"["secret"]"#, "entry 1: it must be an object"),
            (r#"[{"name": "a", "key": "secret"},]"#, "trailing comma"),
            (r#"[{"name": "a"}]"#, "either `key` or `key_sha256`"),
            (r#"[{"name": "", "key": "secret"}]"#, "`name` must have"),
            (r#"[{"name": "a", "key": ["secret"]}]"#, "`key` must be a string"),
            (r#"[{"name": "a", "key_sha256": "secret"}]"#, "64 hexadecimal digits"),
            (r#"[{"name": "a", "key": "k", "weight": "secret"}]"#, "`weight` must be a number"),
            (r#"[{"name": "a", "key": "k", "weight": 0}]"#, "`weight` must be from"),
            (r#"[{"name": "a", "key": "k", "adapter_dir": "data"}]"#, "an absolute path"),
            (r#"[{"name": "a", "key": "k", "max_size": "secret"}]"#, "\"max_size\" is not a field"),
            (r#"[{"name": "a", "key": "admin"}]"#, "--admin-key"),
            (
                r#"[{"name": "a", "key": "secret"}, {"name": "b", "key": "secret"}]"#,
                "2 has the key",
            ),
            (r#"[{"name": "a", "key": "secret"}, {"name": "a", "key": "k"}]"#, "2 has the name"),
        ] {
            let message = format!("{:#}", parse(text).err().unwrap());
            assert!(message.contains(cause) && !message.contains("secret"), "{message}");
        }
    }
}
