//! Defines the flags that say where uploads are kept, and where requests may read adapters from.

use super::values::count;
use anyhow::{Context, Result, bail, ensure};
use clap::Args;
use lorabay_registry::{RegistryConfig, RegistryLocation, S3_SCHEME, UPLOADS_DIR};
use sha2::{Digest, Sha256};
use std::path::{Path, PathBuf};

#[derive(Args)]
pub struct StorageFlags {
    /// A directory or s3://bucket/prefix that requests may read adapters from. Can be repeated
    /// [default: . on loopback without --tenants, and otherwise none]
    #[arg(long, env, value_name = "DIR")]
    adapter_dir: Vec<PathBuf>,
    /// The directory or s3://bucket/prefix that stores uploads, loads, pauses and usage, for
    /// restarts and for other replicas [default: only uploads and usage, in a directory for this
    /// model under $XDG_DATA_HOME/lorabay]
    #[arg(long, value_name = "DIR")]
    adapter_registry: Option<PathBuf>,
    /// The most versions that an uploaded name keeps. The oldest are deleted first [default: all]
    #[arg(long, value_name = "N", value_parser = count(1000))]
    max_adapter_versions: Option<usize>,
    /// Keeps the default registry in the temporary directory, so that uploads end with the server
    #[arg(long, hide = true)]
    temporary_uploads: bool,
    /// Takes the callers to be remote even on loopback, for the default of --adapter-dir
    #[arg(long, hide = true)]
    behind_proxy: bool,
}

/// Holds the storage flags, with their defaults filled in.
#[derive(Clone)]
pub struct Storage {
    pub registry: RegistryConfig,
    pub max_adapter_versions: Option<usize>,
    pub adapter_dirs: Vec<PathBuf>,
    /// Requests may name these S3 prefixes. `None` allows any.
    pub adapter_buckets: Option<Vec<String>>,
    /// These directories and S3 prefixes hold uploads, which no request may name by their path.
    pub private_dirs: Vec<PathBuf>,
}

impl StorageFlags {
    pub fn resolve(
        &self,
        model_id: &str,
        is_loopback: bool,
        has_tenants: bool,
        temporary_data_dir: &Path,
    ) -> Result<Storage> {
        let mut adapter_dirs = Vec::new();
        let mut buckets = Vec::new();
        for value in &self.adapter_dir {
            if let Some(address) = value.to_str().filter(|text| text.starts_with(S3_SCHEME)) {
                let bucket = address[S3_SCHEME.len()..].split('/').next();
                ensure!(bucket != Some(""), "--adapter-dir {address:?} names no bucket");
                buckets.push(address.to_owned());
            } else {
                ensure!(value.is_dir(), "--adapter-dir {value:?} is not a directory");
                adapter_dirs.push(value.clone());
            }
        }
        let has_local_callers = is_loopback && !self.behind_proxy;
        if self.adapter_dir.is_empty() && has_local_callers && !has_tenants {
            adapter_dirs.push(".".into());
        }
        let allows_any_bucket = has_local_callers && buckets.is_empty();

        let data_dir = if self.temporary_uploads {
            temporary_data_dir.to_owned()
        } else {
            // An account without a home directory is a system service's.
            dirs::data_dir().unwrap_or("/var/lib".into()).join("lorabay")
        };
        let registry = match &self.adapter_registry {
            Some(value) => RegistryConfig {
                // The message leaves the value out, as a URL may have a password.
                location: RegistryLocation::parse(value).context("invalid --adapter-registry")?,
                stores_loads: true,
            },
            None => RegistryConfig {
                location: RegistryLocation::Directory(data_dir.join(registry_name(model_id))),
                stores_loads: false,
            },
        };
        let private_dir = match &registry.location {
            RegistryLocation::Directory(path) => path.join(UPLOADS_DIR),
            RegistryLocation::S3(address) => {
                if let Some(bucket) = buckets.iter().find(|bucket| address.contains(bucket)) {
                    bail!(
                        "--adapter-dir {bucket:?} lies within --adapter-registry, which no request may read"
                    );
                }
                address.to_string().into()
            }
        };
        Ok(Storage {
            private_dirs: vec![private_dir, data_dir],
            registry,
            max_adapter_versions: self.max_adapter_versions,
            adapter_dirs,
            adapter_buckets: (!allows_any_bucket).then_some(buckets),
        })
    }
}

/// Names a model's default registry. Users' uploads are stored there, so the name may never change.
fn registry_name(model_id: &str) -> String {
    let identity = match Path::new(model_id).canonicalize() {
        Ok(path) if path.is_dir() => path.to_string_lossy().into_owned(),
        _ => model_id.trim_end_matches('/').to_owned(),
    };
    let last_part = identity.rsplit('/').next().unwrap_or_default();
    let is_safe =
        |character: &char| character.is_ascii_alphanumeric() || "-_.".contains(*character);
    let label = String::from_iter(last_part.chars().filter(is_safe).take(64));
    let hash = format!("{:x}", Sha256::digest(&identity));
    format!("{label}-{}", &hash[..16])
}

#[cfg(test)]
mod tests {
    use super::*;

    fn resolve(adapter_dirs: &[&str], is_loopback: bool, has_tenants: bool) -> Storage {
        let flags = StorageFlags {
            adapter_dir: adapter_dirs.iter().map(Into::into).collect(),
            adapter_registry: None,
            max_adapter_versions: None,
            temporary_uploads: false,
            behind_proxy: false,
        };
        flags.resolve("acme/model", is_loopback, has_tenants, Path::new("unused")).unwrap()
    }

    #[test]
    fn only_a_private_server_reads_its_working_directory_and_any_bucket() {
        let private = resolve(&[], true, false);
        assert_eq!((private.adapter_dirs, private.adapter_buckets), (vec![".".into()], None));
        assert!(resolve(&[], true, true).adapter_dirs.is_empty());
        let public = resolve(&[], false, false);
        assert_eq!((public.adapter_dirs, public.adapter_buckets), (vec![], Some(vec![])));
        let listed = resolve(&["s3://bucket/prefix", "/"], true, false);
        assert_eq!(listed.adapter_dirs, [Path::new("/")]);
        assert_eq!(listed.adapter_buckets.unwrap(), ["s3://bucket/prefix"]);
    }

    #[test]
    fn a_default_registry_is_named_after_the_hub_id_or_the_resolved_path() {
        assert_eq!(registry_name("acme/model"), "model-8609b2a09c15c95d");
        assert_ne!(registry_name("other/model"), registry_name("acme/model"));
        let parent = tempfile::tempdir().unwrap();
        let model = parent.path().join("model");
        let link = parent.path().join("link");
        std::fs::create_dir(&model).unwrap();
        std::os::unix::fs::symlink(&model, &link).unwrap();
        let name_of = |path: &Path| registry_name(path.to_str().unwrap());
        assert_eq!(name_of(&link), name_of(&model.join("../model/")));
    }
}
