//! Stores what each adapter name means, and the files of uploaded versions. Replicas may share one
//! registry. It knows nothing of the scheduler or the shards.

mod client;
mod config;
mod history;
mod permissions;
mod record;
mod store;
mod uploads;

pub use client::{REGISTRY_READ_TIMEOUT, RegistryClient};
pub use config::RegistryConfig;
pub use history::{UploadedVersion, VersionHistory, split_version};
pub use record::{AdapterName, AdapterRecord, Persistence};
pub use store::{ChangeStamp, StoredRecord};
pub use uploads::{IncomingUpload, UploadLimits, UploadStore, VersionDir};
