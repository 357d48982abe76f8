//! Looks up an id in the local directories, to choose its download queue and to notice when its
//! files change. The shard decides where an id really leads, and checks the caller's right to it.
//!
//! A file system call may hang on a dead mount. Each root therefore has its own thread pool, and no
//! lock is held during a call.

use lorabay_scheduler::DownloadQueue;
use lorabay_types::proto::AdapterSource;
use lorabay_types::{BlockingPool, is_gguf, unix_time};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::unix::fs::MetadataExt;
use std::path::{self, Component, Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};
use walkdir::WalkDir;

/// A lookup that takes longer is given up, and the request gets the cached copy.
const TIMEOUT: Duration = Duration::from_secs(2);
/// A directory whose files have changed within this time may still be half written.
const WRITING_TIME_S: i64 = 10;
/// A file system's times may lag by this much.
const CLOCK_LAG: Duration = Duration::from_millis(100);
/// The shard refuses a checkpoint with more files.
const MAX_ENTRIES: usize = 4096;

/// An adapter's directory, or its one GGUF file, as it is now.
pub struct LocalDirState {
    /// A hash of the files' metadata, which changes when they do.
    pub stamp: u64,
    pub has_just_changed: bool,
    /// The directory's path, with links resolved.
    pub directory: String,
    /// When any file was last added to it or removed, or a little later.
    pub listing_changed_at: Option<Instant>,
}

pub struct DirLookup {
    /// The queue in which the shard will look for the adapter. It is `None` if every root has
    /// answered, and none has the adapter.
    pub download_queue: Option<DownloadQueue>,
    pub state: Option<LocalDirState>,
}

/// A directory under which adapters are looked up, and the threads for its file calls.
struct Root {
    path: PathBuf,
    pool: BlockingPool,
}

impl Root {
    fn new(path: PathBuf) -> Self {
        Self { path, pool: BlockingPool::new(TIMEOUT) }
    }
}

pub struct LocalDirs {
    /// Each `--adapter-dir`, and last the working directory, in the order in which they are tried.
    roots: Vec<Root>,
    /// The threads for paths outside all roots.
    elsewhere: BlockingPool,
    /// The files that the shard may read. Every adapter has the first, or else the GGUF file.
    files: Arc<[String]>,
}

impl LocalDirs {
    pub fn new(adapter_dirs: &[PathBuf], files: &[String]) -> std::io::Result<Self> {
        let mut roots: Vec<Root> = Vec::new();
        for root in adapter_dirs.iter().map(PathBuf::as_path).chain([Path::new(".")]) {
            let root = path::absolute(root)?;
            if roots.iter().all(|earlier| earlier.path != root) {
                roots.push(Root::new(root));
            }
        }
        Ok(Self { roots, elsewhere: BlockingPool::new(TIMEOUT), files: files.into() })
    }

    /// Returns the directories of a tenant. Its root is absolute, or empty if it has none.
    pub fn with_root(&self, root: PathBuf) -> Self {
        let roots = vec![Root::new(root)];
        Self { roots, elsewhere: BlockingPool::new(TIMEOUT), files: self.files.clone() }
    }

    /// Chooses a download queue by the form of the id alone, without any I/O.
    pub fn download_queue(&self, adapter: &AdapterSource) -> DownloadQueue {
        let AdapterSource { id, source, is_unconfined, is_stored, .. } = adapter;
        let is_path = id.starts_with(['/', '.']) || !id.contains('/');
        match source.as_deref() {
            Some("s3") => DownloadQueue::S3,
            Some("hub") => DownloadQueue::Hub,
            None if id.starts_with("s3://") => DownloadQueue::S3,
            None if !is_path => DownloadQueue::Hub,
            _ => self.queue_of_dir(Path::new(id), *is_unconfined || *is_stored),
        }
    }

    /// Searches the roots in order for an adapter's directory. If a root hangs, the shard will
    /// hang there too, so the download belongs to that root's queue.
    pub async fn look_up(&self, id: &str) -> DirLookup {
        let num_roots = if id.starts_with('/') { 1 } else { self.roots.len() };
        let mut hung_queue = None;
        for root in &self.roots[..num_roots] {
            let dir = root.path.join(id);
            let files = self.files.clone();
            let queue = self.queue_of_dir(&dir, false);
            let pool = self.root_of(&dir).map_or(&self.elsewhere, |root| &root.pool);
            match pool.run(move || read_dir_state(&dir, &files)).await {
                Some(Some(state)) => {
                    return DirLookup {
                        download_queue: hung_queue.or(Some(queue)),
                        state: Some(state),
                    };
                }
                Some(None) => {}
                None => hung_queue = hung_queue.or(Some(queue)),
            }
        }
        DirLookup { download_queue: hung_queue, state: None }
    }

    fn queue_of_dir(&self, dir: &Path, is_trusted: bool) -> DownloadQueue {
        let root = match self.root_of(dir) {
            Some(root) => root.path.clone(),
            // The queue is named after the first two levels, such as /mnt/adapters. An untrusted
            // caller could make up any number of these.
            None if is_trusted && dir.is_absolute() => dir.components().take(3).collect(),
            None => PathBuf::new(),
        };
        DownloadQueue::Directory(root.to_string_lossy().into())
    }

    fn root_of(&self, dir: &Path) -> Option<&Root> {
        let stays_inside = dir.components().all(|part| part != Component::ParentDir);
        let roots = self.roots.iter().filter(|root| stays_inside && dir.starts_with(&root.path));
        roots.max_by_key(|root| root.path.as_os_str().len())
    }
}

/// Returns the paths that the shard may read of the adapter at `location`, if there is one.
fn adapter_paths(location: &Path, files: &[String]) -> Option<Vec<PathBuf>> {
    if is_gguf(location) && location.is_file() {
        return Some(vec![location.into()]);
    }
    let mut configs = files.first().into_iter().chain(files.iter().filter(|name| is_gguf(name)));
    let has_config = configs.any(|name| location.join(name).exists());
    has_config.then(|| files.iter().map(|name| location.join(name)).collect())
}

fn read_dir_state(dir: &Path, files: &[String]) -> Option<LocalDirState> {
    let paths = adapter_paths(dir, files)?;
    let directory = dir.canonicalize().ok()?.to_string_lossy().into();
    let mut hasher = DefaultHasher::new();
    let mut latest_mtime = 0;
    for (index, path) in paths.iter().enumerate() {
        let entries = WalkDir::new(path).follow_links(true).into_iter();
        for file in entries.take(MAX_ENTRIES).filter_map(|entry| entry.ok()?.metadata().ok()) {
            // This uses ctime, as a copy may keep the modification time.
            (index, file.ino(), file.len(), file.ctime(), file.ctime_nsec()).hash(&mut hasher);
            latest_mtime = file.mtime().max(latest_mtime);
        }
    }
    let age = unix_time().as_secs().cast_signed().saturating_sub(latest_mtime);
    Some(LocalDirState {
        stamp: hasher.finish(),
        has_just_changed: (-1..WRITING_TIME_S).contains(&age),
        directory,
        listing_changed_at: modified_at(dir),
    })
}

fn modified_at(dir: &Path) -> Option<Instant> {
    let age = dir.metadata().ok()?.modified().ok()?.elapsed().ok()?;
    Instant::now().checked_sub(age.saturating_sub(CLOCK_LAG))
}
