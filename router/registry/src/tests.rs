//! Tests of replicas that share one directory.

use crate::*;
use lorabay_types::TenantId;
use std::path::Path;
use std::sync::mpsc;

pub(crate) fn replica(dir: &Path, stores_loads: bool, on_change: ChangeListener) -> Registry {
    let config = RegistryConfig { location: RegistryLocation::Directory(dir.into()), stores_loads };
    let limits =
        UploadLimits { max_versions: None, max_adapter_size: 0, max_adapter_config_size: 100 };
    let store = std::sync::Arc::new(store::DirectoryStore::open(dir, !stores_loads).unwrap());
    Registry::new(store, &config, Uploads::new(limits, &["config".into()]), on_change)
}

async fn load(registry: &Registry, name: &AdapterName, path: &str) {
    registry.update(name, |_| Ok(AdapterRecord::new(name, Some(path)))).await.unwrap();
}

#[tokio::test]
async fn concurrent_updates_are_all_applied() {
    let dir = tempfile::tempdir().unwrap();
    let name = AdapterName::of_operator("sql");
    let append_ten_times = async || {
        let registry = replica(dir.path(), true, Box::new(|_, _| {}));
        let append = |stored: &StoredRecord| {
            let path = stored.record().and_then(|record| record.path.clone()).unwrap_or_default();
            Ok(AdapterRecord::new(&name, Some(&(path + "x"))))
        };
        for _ in 0..10 {
            registry.update(&name, append).await.unwrap();
        }
        registry
    };
    let (registry, ..) = tokio::join!(append_ten_times(), append_ten_times(), append_ten_times());
    assert_eq!(registry.get(&name).await.record().unwrap().path, Some("x".repeat(30)));
}

#[tokio::test]
async fn the_listener_hears_of_another_replicas_change() {
    let dir = tempfile::tempdir().unwrap();
    let name = AdapterName::of_operator("sql");
    let (sender, changes) = mpsc::channel();
    let on_change: ChangeListener =
        Box::new(move |old, new| sender.send([old.path.clone(), new.path.clone()]).unwrap());
    let reader = replica(dir.path(), true, on_change);
    reader.add_from_flag("sql", "old");
    load(&replica(dir.path(), true, Box::new(|_, _| {})), &name, "new").await;
    reader.get(&name).await;
    reader.refresh_all().await.unwrap();
    assert_eq!(Vec::from_iter(changes.try_iter()), [[Some("old".into()), Some("new".into())]]);
}

#[tokio::test]
async fn the_default_registry_keeps_a_load_in_memory() {
    let dir = tempfile::tempdir().unwrap();
    let [loader, other] = [(); 2].map(|()| replica(dir.path(), false, Box::new(|_, _| {})));
    load(&loader, &AdapterName::of_operator("sql"), "path").await;
    assert_eq!(loader.list(TenantId::OPERATOR).await.len(), 1);
    assert!(other.list(TenantId::OPERATOR).await.is_empty());
}
