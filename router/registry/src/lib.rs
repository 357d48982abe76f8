//! The adapter registry stores what each adapter name means, and the files of uploaded versions.
//!
//! [`Registry`] is the entry point. It keeps one [`AdapterRecord`] for each name in a [`Store`],
//! which replicas may share, and replaces a record only by compare-and-swap. It knows nothing of
//! the scheduler or the shards.

mod cache;
mod config;
mod documents;
mod history;
mod lookup;
mod permissions;
mod recent_reads;
mod record;
mod registry;
mod store;
#[cfg(test)]
mod tests;
mod traffic;
mod uploads;
mod usage;
mod versions;

pub use config::{RegistryConfig, RegistryLocation, S3_SCHEME};
pub use documents::Documents;
pub use history::{UploadedVersion, VersionHistory, split_version};
pub use record::{AdapterName, AdapterRecord, Persistence};
pub use registry::{ChangeListener, Registry};
pub use store::{Store, StoredRecord, UPLOADS_DIR, VersionFile, open_store};
pub use traffic::{Activation, Routing, TrafficSplit};
pub use uploads::{IncomingUpload, UploadLimits, Uploads, VersionHold};
pub use usage::{Account, Day, DayRange, OTHER_ADAPTERS, Usage, UsageLog, UsageRow};
