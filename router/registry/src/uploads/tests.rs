//! Tests of uploads by replicas that share one directory.

use crate::tests::replica;
use crate::{AdapterName, AdapterRecord, IncomingUpload, Registry, UploadedVersion};
use futures_util::future::join_all;
use lorabay_types::{ErrorKind, Result, TenantId};
use std::path::Path;
use std::time::Duration;

fn replicas<const N: usize>(dir: &Path) -> [Registry; N] {
    [(); N].map(|()| replica(dir, true, Box::new(|_, _| {})))
}

/// Receives an upload of ten bytes.
async fn receive(registry: &Registry, name: &AdapterName, quota: Option<u64>) -> IncomingUpload {
    let mut upload = registry.begin_upload(name.clone(), false, quota).await.unwrap();
    upload.begin_file("config").await.unwrap();
    upload.write(&[0; 10]).await.unwrap();
    upload.finish().await.unwrap();
    upload
}

async fn commit(registry: &Registry, upload: IncomingUpload, quota: Option<u64>) -> Result<u32> {
    let version = UploadedVersion { id: upload.id, size: upload.size(), ..Default::default() };
    registry.commit_upload(upload, &version, quota).await
}

fn num_version_dirs(dir: &Path) -> usize {
    std::fs::read_dir(dir.join("uploads")).unwrap().count()
}

#[tokio::test]
async fn simultaneous_commits_fill_a_quota_and_never_exceed_it() {
    let dir = tempfile::tempdir().unwrap();
    let replicas: [_; 6] = replicas(dir.path());
    let quota = Some(35);
    let mut commits = Vec::new();
    for (index, registry) in replicas.iter().enumerate() {
        let name = AdapterName::new(TenantId::named("acme"), &index.to_string());
        commits.push(commit(registry, receive(registry, &name, quota).await, quota));
    }
    let errors = join_all(commits).await.into_iter().filter_map(Result::err);
    assert_eq!(Vec::from_iter(errors.map(|error| error.kind)), [ErrorKind::PayloadTooLarge; 3]);
    assert_eq!(num_version_dirs(dir.path()), 3);
}

#[tokio::test]
async fn a_deleted_version_stays_while_another_replica_holds_it() {
    let dir = tempfile::tempdir().unwrap();
    let [deleter, user, newcomer] = replicas(dir.path());
    let name = AdapterName::of_operator("sql");
    let upload = receive(&deleter, &name, None).await;
    let id = upload.id;
    commit(&deleter, upload, None).await.unwrap();
    newcomer.refresh_all().await.unwrap();
    let stale_record = newcomer.cached(&name).unwrap();

    let hold = user.hold_version(&name, id).await;
    deleter.update(&name, |_| Ok(AdapterRecord::new(&name, None))).await.unwrap();
    deleter.store.collect_garbage().await;
    newcomer.store.sweep(Default::default()).await;
    assert_eq!(user.version_files(&name, id).await.unwrap()[0].size, 10);

    drop(hold);
    let removal = async {
        while num_version_dirs(dir.path()) > 0 {
            deleter.store.collect_garbage().await;
        }
    };
    tokio::time::timeout(Duration::from_secs(300), removal).await.unwrap();
    // A request that has read the record just before the deletion starts over.
    newcomer.hold_version(&name, id).await;
    assert!(!newcomer.is_current(&stale_record));
}
