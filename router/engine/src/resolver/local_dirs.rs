//! Where an id leads, as far as the router must know: which downloads its own may wait for, and
//! whether a directory has changed. The shard finds the directory for itself, and checks the right to it.

use lorabay_scheduler::DownloadQueue;
use lorabay_types::proto::AdapterSource;
use lorabay_types::{BlockingPool, unix_time};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::unix::fs::MetadataExt;
use std::path::{self, Component, Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};
use walkdir::WalkDir;

/// After this, a request gets the copy that is cached.
const TIMEOUT: Duration = Duration::from_secs(2);
/// Files that have changed within this time may not all be of one version yet.
const WRITING_TIME_S: i64 = 10;
/// By this much, a file system's times may lag.
const CLOCK_LAG: Duration = Duration::from_millis(100);
/// The shard refuses a checkpoint with more.
const MAX_ENTRIES: usize = 4096;

/// An adapter's directory as it is now.
pub struct LocalDirState {
    /// Changes with its files.
    pub stamp: u64,
    pub has_just_changed: bool,
    /// With links resolved.
    pub directory: String,
    /// When any file was last added to it or removed, or a little later.
    pub listing_changed_at: Option<Instant>,
}

pub struct LocalDirs {
    /// Each `--adapter-dir`, and last the working directory, in the order in which they are tried.
    roots: Vec<(PathBuf, BlockingPool)>,
    elsewhere: BlockingPool,
    /// Every adapter has the first.
    files: Arc<[String]>,
}

impl LocalDirs {
    pub fn new(adapter_dirs: &[PathBuf], files: &[String]) -> std::io::Result<Self> {
        let mut roots: Vec<(PathBuf, BlockingPool)> = Vec::new();
        for root in adapter_dirs.iter().map(PathBuf::as_path).chain([Path::new(".")]) {
            let root = path::absolute(root)?;
            if roots.iter().all(|(other, _)| *other != root) {
                roots.push((root, BlockingPool::new(TIMEOUT)));
            }
        }
        Ok(Self { roots, elsewhere: BlockingPool::new(TIMEOUT), files: files.into() })
    }

    /// A tenant's. The root is absolute, or empty if there is none.
    pub fn with_root(&self, root: PathBuf) -> Self {
        let roots = vec![(root, BlockingPool::new(TIMEOUT))];
        Self { roots, elsewhere: BlockingPool::new(TIMEOUT), files: self.files.clone() }
    }

    /// By the id's form alone.
    pub fn lane(&self, adapter: &AdapterSource) -> DownloadQueue {
        let AdapterSource { id, source, is_unconfined: anywhere, is_stored, .. } = adapter;
        let is_path = id.starts_with(['/', '.']) || !id.contains('/');
        match source.as_deref() {
            Some("s3") => DownloadQueue::S3,
            Some("hub") => DownloadQueue::Hub,
            None if id.starts_with("s3://") => DownloadQueue::S3,
            None if !is_path => DownloadQueue::Hub,
            _ => self.lane_of_folder(Path::new(id), *anywhere || *is_stored),
        }
    }

    /// Also returns the lane in which the shard will look for it, if that is one of directories.
    pub async fn look_up(&self, id: &str) -> (Option<DownloadQueue>, Option<LocalDirState>) {
        let (tries, mut stuck) = (if id.starts_with('/') { 1 } else { self.roots.len() }, None);
        for (root, _) in &self.roots[..tries] {
            let (folder, files) = (root.join(id), self.files.clone());
            let lane = self.lane_of_folder(&folder, false);
            let mount = self.root_of(&folder).map_or(&self.elsewhere, |(_, mount)| mount);
            match mount.run(move || examine(&folder, &files)).await {
                Some(Some(found)) => return (stuck.or(Some(lane)), Some(found)),
                Some(None) => {}
                None => stuck = stuck.or(Some(lane)),
            }
        }
        (stuck, None)
    }

    fn lane_of_folder(&self, folder: &Path, is_trusted: bool) -> DownloadQueue {
        let root = match self.root_of(folder) {
            Some((root, _)) => root.clone(),
            // Such as /mnt/adapters. A caller could make up any number of these.
            None if is_trusted && folder.is_absolute() => folder.components().take(3).collect(),
            None => PathBuf::new(),
        };
        DownloadQueue::Directory(root.to_string_lossy().into())
    }

    fn root_of(&self, folder: &Path) -> Option<&(PathBuf, BlockingPool)> {
        let stays_inside = folder.components().all(|part| part != Component::ParentDir);
        let roots = self.roots.iter().filter(|(root, _)| stays_inside && folder.starts_with(root));
        roots.max_by_key(|(root, _)| root.as_os_str().len())
    }
}

fn examine(folder: &Path, files: &[String]) -> Option<LocalDirState> {
    folder.join(files.first()?).metadata().ok()?;
    let directory = folder.canonicalize().ok()?.to_string_lossy().into();
    let (mut hasher, mut latest) = (DefaultHasher::new(), 0);
    for (index, name) in files.iter().enumerate() {
        let entries = WalkDir::new(folder.join(name)).follow_links(true).into_iter();
        for file in entries.take(MAX_ENTRIES).filter_map(|entry| entry.ok()?.metadata().ok()) {
            // With the time of the last change, as a copy may keep the time of modification.
            (index, file.ino(), file.len(), file.ctime(), file.ctime_nsec()).hash(&mut hasher);
            latest = file.mtime().max(latest);
        }
    }
    let age = unix_time().as_secs().cast_signed().saturating_sub(latest);
    Some(LocalDirState {
        stamp: hasher.finish(),
        has_just_changed: (-1..WRITING_TIME_S).contains(&age),
        directory,
        listing_changed_at: modified_at(folder),
    })
}

fn modified_at(folder: &Path) -> Option<Instant> {
    let age = folder.metadata().ok()?.modified().ok()?.elapsed().ok()?;
    Instant::now().checked_sub(age.saturating_sub(CLOCK_LAG))
}
