//! Parses the adapters that are named at start, by `--lora-modules` and `--adapter-catalog`.

use anyhow::{Context, Result};
use lorabay_types::{is_gguf, without_bom};
use serde::de::{MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer, de::Error};
use serde_json::Value;
use std::path::{self, Path};
use std::{fmt, fs};

#[derive(Clone, Debug, Deserialize, PartialEq)]
#[serde(expecting = "an object with a name and a path")]
pub struct NamedAdapter {
    #[serde(alias = "lora_name")]
    pub name: String,
    #[serde(alias = "lora_path")]
    pub path: String,
}

/// Parses one value of `--lora-modules`: `NAME=PATH`, or vLLM's JSON form.
pub fn parse_entry(text: &str) -> Result<NamedAdapter> {
    if text.trim_start().starts_with('{') {
        return Ok(serde_json::from_str(text)?);
    }
    let (name, path) = text.split_once('=').context("expected NAME=PATH")?;
    Ok(NamedAdapter { name: name.into(), path: path.into() })
}

/// Reads a catalog, which is a JSON file or a directory of adapter directories and GGUF files.
pub fn read(catalog: &Path) -> Result<Vec<NamedAdapter>> {
    let read = if catalog.is_dir() { read_directory } else { read_file };
    read(&path::absolute(catalog)?)
        .with_context(|| format!("cannot read --adapter-catalog {catalog:?}"))
}

fn read_directory(dir: &Path) -> Result<Vec<NamedAdapter>> {
    let mut adapters = Vec::new();
    for entry in fs::read_dir(dir)? {
        let entry = entry?;
        let name = entry.file_name().to_string_lossy().into_owned();
        let path = entry.path();
        if is_local_adapter(&path) && !name.starts_with('.') {
            adapters.push(NamedAdapter { name, path: path.to_string_lossy().into() });
        }
    }
    adapters.sort_by(|a, b| a.name.cmp(&b.name));
    Ok(adapters)
}

fn read_file(file: &Path) -> Result<Vec<NamedAdapter>> {
    let bytes = fs::read(file)?;
    let mut json = serde_json::Deserializer::from_slice(without_bom(&bytes));
    let entries = json.deserialize_any(EntriesVisitor)?;
    json.end()?;
    let mut adapters = Vec::new();
    for NamedAdapter { name, mut path } in entries {
        // A path is relative to the catalog if it exists there. It may also be a Hub id.
        let local_path = file.parent().unwrap_or(file).join(&path);
        if !path.is_empty() && is_local_adapter(&local_path) {
            path = local_path.to_string_lossy().into();
        }
        adapters.push(NamedAdapter { name, path });
    }
    Ok(adapters)
}

fn is_local_adapter(path: &Path) -> bool {
    path.is_dir() || (is_gguf(path) && path.is_file())
}

/// Reads a JSON object or list of entries. Unlike a map, it keeps a name that is given twice, so
/// that the name can be refused.
struct EntriesVisitor;

impl<'de> Visitor<'de> for EntriesVisitor {
    type Value = Vec<NamedAdapter>;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(r#"{"name": "path", ...} or [{"name": ..., "path": ...}, ...]"#)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Vec<NamedAdapter>, A::Error> {
        let mut entries = Vec::new();
        while let Some((name, path)) = map.next_entry::<String, Value>()? {
            let Value::String(path) = path else {
                return Err(A::Error::custom(format!("the path of {name:?} is not a string")));
            };
            entries.push(NamedAdapter { name, path });
        }
        Ok(entries)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<Vec<NamedAdapter>, A::Error> {
        let mut entries = Vec::new();
        while let Some(entry) = list.next_element()? {
            entries.push(entry);
        }
        Ok(entries)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    fn read_text(text: &str) -> Result<Vec<NamedAdapter>> {
        let dir = tempfile::tempdir()?;
        fs::write(dir.path().join("catalog.json"), text)?;
        read(&dir.path().join("catalog.json"))
    }

    #[test]
    fn every_catalog_format_gives_the_same_adapters() {
        let expected = [
            parse_entry("a=org/a").unwrap(),
            parse_entry(r#"{"name": "b", "path": "s3://b/x=1"}"#).unwrap(),
        ];
        for text in [
            r#"{"a": "org/a", "b": "s3://b/x=1"}"#,
            "\u{feff}{\r\n\r\n\"a\": \"org/a\",\r\n\"b\": \"s3://b/x=1\"\r\n}\r\n\r\n",
            r#"[{"path": "org/a", "name": "a"}, {"lora_name": "b", "lora_path": "s3://b/x=1"}]"#,
        ] {
            assert_eq!(read_text(text).unwrap(), expected);
        }
    }

    #[test]
    fn a_catalog_finds_gguf_files() {
        let dir = tempfile::tempdir().unwrap();
        let catalog = dir.path().join("catalog.json");
        fs::write(&catalog, r#"{"sql.gguf": "sql.gguf"}"#).unwrap();
        let file = dir.path().join("sql.gguf");
        fs::write(&file, "").unwrap();
        let expected = [NamedAdapter { name: "sql.gguf".into(), path: file.display().to_string() }];
        assert_eq!(read(dir.path()).unwrap(), expected);
        assert_eq!(read(&catalog).unwrap(), expected);
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 500,
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn any_text_is_read_whole_or_refused(
            text in r#"[\[{](("name"|"path"|"\\u0000"|""):("a"|"a"|1|\[\]),?|[{},]){0,5}[\]}]"#,
        ) {
            match read_text(&text) {
                Ok(adapters) => {
                    let json: Value = serde_json::from_str(&text).unwrap();
                    let listed = json.as_array().map_or(text.matches(':').count(), Vec::len);
                    prop_assert_eq!(adapters.len(), listed);
                }
                Err(error) => prop_assert!(error.to_string().contains("--adapter-catalog")),
            }
        }
    }

    #[test]
    fn a_bad_entry_is_named_and_a_repeated_one_kept() {
        assert!(format!("{:#}", read_text(r#"{"sql": 3}"#).unwrap_err()).contains("\"sql\""));
        assert_eq!(read_text(r#"{"a": "x", "a": "y"}"#).unwrap().len(), 2);
    }
}
