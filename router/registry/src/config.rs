//! Where the registry is, and what it stores.

use crate::record::AdapterName;
use crate::store::VersionKey;
use anyhow::{Result, bail, ensure};
use std::fmt;
use std::path::{self, Path, PathBuf};

pub const S3_SCHEME: &str = "s3://";

#[derive(Clone)]
pub struct RegistryConfig {
    pub location: RegistryLocation,
    /// True with `--adapter-registry`. The default registry stores neither loads nor pauses, since
    /// unrelated servers of one model share it.
    pub stores_loads: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub enum RegistryLocation {
    /// An absolute path.
    Directory(PathBuf),
    S3(S3Address),
}

#[derive(Clone, Debug, PartialEq)]
pub struct S3Address {
    pub bucket: String,
    /// It has no slash at either end, and is empty for a whole bucket.
    pub prefix: String,
}

impl RegistryLocation {
    /// Parses the value of `--adapter-registry`.
    pub fn parse(value: &Path) -> Result<Self> {
        let text = value.to_string_lossy();
        if text.starts_with(S3_SCHEME) {
            return S3Address::parse(&text).map(Self::S3);
        }
        // A program that has taken the address for a path has merged its slashes.
        ensure!(!text.starts_with("s3:"), "an address in S3 begins with {S3_SCHEME}");
        if let Some((scheme, _)) = text.split_once("://") {
            bail!("{scheme}:// is not supported; give a directory or s3://bucket/prefix");
        }
        Ok(Self::Directory(path::absolute(value)?))
    }

    /// Returns the `adapter_source` by which the shard reads uploads.
    pub fn adapter_source(&self) -> &'static str {
        match self {
            Self::Directory(_) => "local",
            Self::S3(_) => "s3",
        }
    }

    /// Returns the id by which the shard reads an uploaded version.
    pub fn version_address(&self, name: &AdapterName, version_id: u64) -> String {
        let path = VersionKey::new(name, version_id).path();
        match self {
            Self::Directory(root) => root.join(path).to_string_lossy().into(),
            Self::S3(address) => format!("{address}/{path}"),
        }
    }
}

impl S3Address {
    /// Accepts only an address that boto3, `object_store` and any proxy all read in the same way.
    fn parse(text: &str) -> Result<Self> {
        let rest = text[S3_SCHEME.len()..].trim_end_matches('/');
        let (bucket, prefix) = rest.split_once('/').unwrap_or((rest, ""));
        let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte);
        ensure!(
            bucket.starts_with(char::is_alphanumeric) && bucket.bytes().all(is_plain),
            "it must begin with a bucket's name, as in s3://bucket/prefix"
        );
        let is_part = |part: &str| !["", ".", ".."].contains(&part);
        ensure!(
            prefix.is_empty() || prefix.split('/').all(is_part),
            "its prefix cannot have `//`, `.` or `..`"
        );
        ensure!(
            !prefix
                .contains(|character: char| character.is_control() || "\\?#".contains(character)),
            "its prefix cannot have a backslash, `?`, `#` or a control character"
        );
        Ok(Self { bucket: bucket.into(), prefix: prefix.into() })
    }

    /// Returns whether an `s3://` address is this one, or lies below it.
    pub fn contains(&self, address: &str) -> bool {
        format!("{address}/").starts_with(&format!("{self}/"))
    }
}

impl fmt::Display for S3Address {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let separator = if self.prefix.is_empty() { "" } else { "/" };
        write!(formatter, "{S3_SCHEME}{}{separator}{}", self.bucket, self.prefix)
    }
}

#[test]
fn an_address_is_a_directory_or_in_s3_or_refused_by_name() {
    let parse = |text: &str| RegistryLocation::parse(Path::new(text));
    let s3 = |prefix: &str| {
        RegistryLocation::S3(S3Address { bucket: "b".into(), prefix: prefix.into() })
    };
    assert_eq!(parse("/data/s3").unwrap(), RegistryLocation::Directory("/data/s3".into()));
    assert_eq!([parse("s3://b").unwrap(), parse("s3://b/").unwrap()], [s3(""), s3("")]);
    assert_eq!(parse("s3://b/a é/c/").unwrap(), s3("a é/c"));
    for (text, cause) in [
        ("gs://b/p", "gs:// is not supported"),
        ("file:///data", "file:// is not supported"),
        ("S3://b/p", "S3:// is not supported"),
        ("s3:/b/p", "begins with s3://"),
        ("s3:///p", "bucket's name"),
        ("s3://key:secret@b/p", "bucket's name"),
        ("s3://b//p", "`//`"),
        ("s3://b/p/../q", "`..`"),
        ("s3://b/p?region=eu", "`?`"),
    ] {
        assert!(parse(text).unwrap_err().to_string().contains(cause), "{text}");
    }
}
