//! Parses the `--tenants` file field by field, as serde's errors would quote a misplaced key.

use super::{Entries, Grant, Scope};
use crate::policy::key::Key;
use anyhow::{Context, Result, anyhow, bail, ensure};
use bytesize::ByteSize;
use lorabay_types::{Tenant, TenantId, without_bom};
use serde::de::{self, Deserialize, DeserializeOwned, Deserializer, MapAccess, SeqAccess, Visitor};
use serde_json::{Map, Value};
use std::collections::HashSet;
use std::fmt;
use std::path::Path;
use std::sync::Arc;

const MAX_NAME_BYTES: usize = 128;
const WEIGHT_RANGE: std::ops::RangeInclusive<f64> = 1e-3..=1e6;

type Fields = Map<String, Value>;

pub(super) fn parse_file(bytes: &[u8], operator_keys: &[Key]) -> Result<Entries> {
    let Value::Array(list) = serde_json::from_slice(without_bom(bytes))? else {
        bail!("it must hold a JSON list");
    };
    serde_json::from_slice::<UniqueFields>(without_bom(bytes))?;
    let mut entries = Entries::default();
    for (number, entry) in (1..).zip(list) {
        let (tenant, keys) = parse_entry(entry).with_context(|| format!("entry {number}"))?;
        let tenant = Arc::new(tenant);
        ensure!(
            entries.by_id.insert(tenant.id, tenant.clone()).is_none(),
            "entry {number} has the name of an earlier one"
        );
        for (key, scope) in keys {
            let grant = Grant { tenant: tenant.clone(), scope };
            ensure!(
                !operator_keys.contains(&key)
                    && entries.by_key.insert(key.digest().into(), grant).is_none(),
                "entry {number} repeats an earlier key, or that of --api-key or --admin-key"
            );
        }
    }
    Ok(entries)
}

fn parse_entry(entry: Value) -> Result<(Tenant, Vec<(Key, Scope)>)> {
    let Value::Object(mut fields) = entry else { bail!("it must be an object") };
    let fields = &mut fields;
    let name: String = take_field(fields, "name", "a string")?.context("it has no `name`")?;
    ensure!(
        (1..=MAX_NAME_BYTES).contains(&name.len()) && !name.contains(char::is_control),
        "`name` must have 1 to {MAX_NAME_BYTES} bytes, and no control characters"
    );
    let keys = take_keys(fields)?;
    let max_stored_size: Option<ByteSize> =
        take_field(fields, "max_stored_size", "a size such as \"20GiB\"")?;
    let tenant = Tenant {
        id: TenantId::named(&name),
        weight: take_field(fields, "weight", "a number")?,
        max_concurrent_requests: take_field(fields, "max_concurrent_requests", "a whole number")?,
        requests_per_minute: take_field(fields, "requests_per_minute", "a whole number above 0")?,
        tokens_per_minute: take_field(fields, "tokens_per_minute", "a whole number above 0")?,
        max_adapter_names: take_field(fields, "max_adapter_names", "a whole number")?,
        max_stored_size: max_stored_size.map(|size| size.as_u64()),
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
    ensure!(!fields.contains_key("scope"), "`scope` belongs to an item of `keys`");
    // A misspelt quota would otherwise be ignored.
    if let Some(unknown) = fields.keys().next() {
        bail!("{unknown:?} is not a field of a tenant");
    }
    Ok((tenant, keys))
}

/// Takes a tenant's single key and its list of keys, of which it may have either or both.
fn take_keys(fields: &mut Fields) -> Result<Vec<(Key, Scope)>> {
    let single = take_key(fields)?;
    let list: Option<Vec<Fields>> = take_field(fields, "keys", "a list of objects")?;
    ensure!(single.is_some() || list.is_some(), "it must have `keys`, `key` or `key_sha256`");
    let mut keys = Vec::from_iter(single.map(|key| (key, Scope::Manage)));
    for (number, item) in (1..).zip(list.unwrap_or_default()) {
        keys.push(parse_listed_key(item).with_context(|| format!("item {number} of `keys`"))?);
    }
    Ok(keys)
}

fn parse_listed_key(mut fields: Fields) -> Result<(Key, Scope)> {
    let key = take_key(&mut fields)?.context("it must have either `key` or `key_sha256`")?;
    let scope: Option<String> = take_field(&mut fields, "scope", "a string")?;
    let scope = match scope.as_deref() {
        None | Some("manage") => Scope::Manage,
        Some("inference") => Scope::Inference,
        Some(_) => bail!("`scope` must be \"manage\" or \"inference\""),
    };
    ensure!(fields.is_empty(), "it can have only `key` or `key_sha256`, and `scope`");
    Ok((key, scope))
}

fn take_key(fields: &mut Fields) -> Result<Option<Key>> {
    let key: Option<String> = take_field(fields, "key", "a string")?;
    let key_sha256: Option<String> = take_field(fields, "key_sha256", "a string")?;
    match (key, key_sha256) {
        (None, None) => Ok(None),
        (Some(key), None) => Key::new("`key`", &key).map(Some),
        (None, Some(digest)) => Key::from_sha256("`key_sha256`", &digest).map(Some),
        (Some(_), Some(_)) => bail!("it cannot have both `key` and `key_sha256`"),
    }
}

fn take_field<T: DeserializeOwned>(
    fields: &mut Fields,
    name: &str,
    kind: &str,
) -> Result<Option<T>> {
    let value = fields.remove(name).unwrap_or_default();
    serde_json::from_value(value).map_err(|_| anyhow!("`{name}` must be {kind}"))
}

/// Deserializes from any JSON in which no object repeats a field. `Value` keeps only the last, so a
/// second `key` would silently revoke the first.
struct UniqueFields;

impl<'de> Deserialize<'de> for UniqueFields {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Self)
    }
}

macro_rules! accept_scalars {
    ($($visit:ident($type:ty)),*) => {
        $(fn $visit<E>(self, _: $type) -> Result<Self, E> { Ok(self) })*
    };
}

impl<'de> Visitor<'de> for UniqueFields {
    type Value = Self;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("JSON")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Self, A::Error> {
        let mut names = HashSet::new();
        while let Some((name, Self)) = map.next_entry::<String, Self>()? {
            if !names.insert(name) {
                return Err(de::Error::custom("an object repeats a field"));
            }
        }
        Ok(self)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Self, A::Error> {
        while items.next_element::<Self>()?.is_some() {}
        Ok(self)
    }

    fn visit_unit<E>(self) -> Result<Self, E> {
        Ok(self)
    }

    accept_scalars!(
        visit_bool(bool),
        visit_i64(i64),
        visit_u64(u64),
        visit_f64(f64),
        visit_str(&str)
    );
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(text: &str) -> Result<Entries> {
        parse_file(text.as_bytes(), &[Key::hash("admin")])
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
        let size = |key| entries.by_key[Key::hash(key).digest()].tenant.max_stored_size;
        assert_eq!(["abc", "k"].map(size), [Some(2048), Some(7)]);
    }

    #[test]
    fn a_tenant_has_any_number_of_keys() {
        let text = r#"[{"name": "suspended", "keys": []},
            {"name": "a", "key": "k", "keys": [{"key": "l"}, {"scope": "inference", "key": "m"}]}]"#;
        let entries = parse(text).unwrap();
        let scope = |key| entries.by_key[Key::hash(key).digest()].scope;
        assert_eq!(["k", "l", "m"].map(scope), [Scope::Manage, Scope::Manage, Scope::Inference]);
        assert_eq!((entries.by_id.len(), entries.by_key.len()), (2, 3));
    }

    #[test]
    fn an_error_names_the_cause_and_no_key() {
        for (text, cause) in [
            (r#"{"a": "secret"}"#, "a JSON list"),
            (r#"["secret"]"#, "entry 1: it must be an object"),
            (r#"[{"name": "a", "key": "secret"},]"#, "trailing comma"),
            (r#"[{"name": "a"}]"#, "`keys`, `key` or `key_sha256`"),
            (r#"[{"name": "", "key": "secret"}]"#, "`name` must have"),
            (r#"[{"name": "a", "key": ["secret"]}]"#, "`key` must be a string"),
            (r#"[{"name": "a", "key": "secret", "key": "k"}]"#, "repeats a field at line 1"),
            (r#"[{"name": "a", "key": "secret", "key_sha256": "secret"}]"#, "cannot have both"),
            (r#"[{"name": "a", "key": "secret", "scope": "inference"}]"#, "an item of `keys`"),
            (r#"[{"name": "a", "key_sha256": "secret"}]"#, "64 hexadecimal digits"),
            (r#"[{"name": "a", "keys": ["secret"]}]"#, "`keys` must be a list of objects"),
            (r#"[{"name": "a", "keys": [{"secret": "manage"}]}]"#, "item 1 of `keys`: it must"),
            (r#"[{"name": "a", "keys": [{"key": "k", "secret": 1}]}]"#, "can have only"),
            (r#"[{"name": "a", "keys": [{"key": "k", "scope": "secret"}]}]"#, "`scope` must be"),
            (r#"[{"name": "a", "key": "secret", "keys": [{"key": "secret"}]}]"#, "1 repeats"),
            (r#"[{"name": "a", "key": "k", "tokens_per_minute": 0}]"#, "a whole number above 0"),
            (r#"[{"name": "a", "key": "k", "weight": "secret"}]"#, "`weight` must be a number"),
            (r#"[{"name": "a", "key": "k", "weight": 0}]"#, "`weight` must be from"),
            (r#"[{"name": "a", "key": "k", "adapter_dir": "data"}]"#, "an absolute path"),
            (r#"[{"name": "a", "key": "k", "max_size": "secret"}]"#, "\"max_size\" is not a field"),
            (r#"[{"name": "a", "key": "admin"}]"#, "--admin-key"),
            (r#"[{"name": "a", "key": "secret"}, {"name": "b", "key": "secret"}]"#, "2 repeats"),
            (r#"[{"name": "a", "key": "secret"}, {"name": "a", "key": "k"}]"#, "2 has the name"),
        ] {
            let message = format!("{:#}", parse(text).err().unwrap());
            assert!(message.contains(cause) && !message.contains("secret"), "{message}");
        }
    }
}
