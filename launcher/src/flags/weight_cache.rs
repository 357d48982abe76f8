//! Defines the flags of the disk cache that makes a model's later starts quick.

use bytesize::ByteSize;
use clap::Args;
use std::env;
use std::path::PathBuf;

#[derive(Args)]
pub struct WeightCacheFlags {
    /// Where quantised weights are kept for later starts [default: $XDG_CACHE_HOME/lorabay/weights]
    #[arg(long, env = "LORABAY_WEIGHT_CACHE_DIR", value_name = "DIR")]
    weight_cache_dir: Option<PathBuf>,
    /// The most that the weight cache holds, for all models together. 0 switches it off
    #[arg(long, value_name = "SIZE", default_value = "32GiB")]
    pub weight_cache_size: ByteSize,
}

impl WeightCacheFlags {
    /// Returns `None` if the cache is switched off, or if the user has no directory for it.
    pub fn directory(&self) -> Option<PathBuf> {
        if self.weight_cache_size.as_u64() == 0 {
            return None;
        }
        self.weight_cache_dir.clone().or_else(|| Some(cache_home()?.join("lorabay/weights")))
    }
}

fn cache_home() -> Option<PathBuf> {
    let configured = env::var_os("XDG_CACHE_HOME").map(PathBuf::from);
    configured.filter(|path| path.is_absolute()).or_else(|| Some(env::home_dir()?.join(".cache")))
}
