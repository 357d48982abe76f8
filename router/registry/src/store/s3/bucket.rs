//! Reads and writes the objects below the registry's prefix, and notices when S3 is down.

use super::errors::{describe, is_missing_object};
use super::settings::{Credentials, S3Settings};
use crate::config::S3Address;
use anyhow::{Context, Result};
use bytes::Bytes;
use futures_util::TryStreamExt;
use object_store::aws::{AmazonS3, AmazonS3Builder};
use object_store::path::Path as ObjectPath;
use object_store::{
    Attribute, Attributes, Certificate, ClientOptions, ObjectMeta, ObjectStore, ObjectStoreExt,
    PutMode, PutOptions, RetryConfig,
};
use std::path::Path;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;
use tokio::runtime::{self, Handle};
use tokio::sync::{oneshot, watch};

/// S3 counts as down once a read has taken this long.
const SLOW_READ: Duration = Duration::from_secs(2);
/// Sending a part of a large file may take this many times as long as a small request.
const TRANSFER_TIMEOUT_FACTOR: u32 = 12;
const MAX_RETRIES: usize = 2;
/// The metadata that lists an object's last conditional writes.
const WRITES: Attribute = Attribute::Metadata(std::borrow::Cow::Borrowed("lorabay-writes"));

/// A small object with its content.
pub struct Object {
    pub bytes: Bytes,
    pub version: ObjectVersion,
}

#[derive(Clone, PartialEq)]
pub struct ObjectVersion {
    pub etag: String,
    /// The ids of the last conditional writes to the object, oldest first.
    pub writes: Vec<String>,
}

pub struct ListedObject {
    /// The key within the registry.
    pub key: String,
    pub size: u64,
    pub etag: String,
}

pub struct Bucket {
    client: Arc<AmazonS3>,
    /// The client for versions' files, which has longer timeouts.
    pub transfers: Arc<AmazonS3>,
    prefix: ObjectPath,
    /// Signing, encrypting and parsing run on a thread of their own, and not on the serving thread.
    runtime: Handle,
    _stops_runtime: oneshot::Sender<()>,
    /// Whether the last read has failed or is slow.
    is_down: watch::Sender<bool>,
}

impl Bucket {
    pub async fn connect(address: &S3Address, python: &Path) -> Result<Self> {
        let settings = S3Settings::look_up(python).await?;
        let (credentials, renew_credentials) = Credentials::new(&settings, python.into());
        let timeout = Duration::try_from_secs_f64(settings.timeout_s)?;
        let options = client_options(&settings)?.with_connect_timeout(timeout);
        let retry =
            RetryConfig { max_retries: MAX_RETRIES, retry_timeout: timeout, ..Default::default() };
        let builder = AmazonS3Builder::new()
            .with_endpoint(settings.endpoint)
            .with_region(settings.region)
            .with_bucket_name(&address.bucket)
            .with_credentials(credentials);
        let client = builder.clone().with_retry(retry.clone());
        let transfer_timeout = timeout * TRANSFER_TIMEOUT_FACTOR;
        let transfers =
            builder.with_retry(RetryConfig { retry_timeout: transfer_timeout, ..retry });
        let transfer_options =
            options.clone().with_timeout_disabled().with_read_timeout(transfer_timeout);

        let (runtime, _stops_runtime) = start_runtime()?;
        runtime.spawn(renew_credentials);
        Ok(Self {
            client: client.with_client_options(options.with_timeout(timeout)).build()?.into(),
            transfers: transfers.with_client_options(transfer_options).build()?.into(),
            prefix: ObjectPath::parse(&address.prefix)?,
            runtime,
            _stops_runtime,
            is_down: watch::Sender::new(false),
        })
    }

    /// Waits until S3 is down.
    pub async fn outage(&self) {
        _ = self.is_down.subscribe().wait_for(|is_down| *is_down).await;
    }

    pub async fn get(&self, key: &str) -> Result<Option<Object>> {
        let (client, path) = (self.client.clone(), self.path(key)?);
        let mut read = pin!(self.run(async move {
            let result = match client.get(&path).await {
                Err(error) if is_missing_object(&error) => return Ok(None),
                result => result?,
            };
            let writes = result.attributes.get(&WRITES).map_or("", |writes| writes.as_ref());
            let version = ObjectVersion {
                etag: result.meta.e_tag.clone().unwrap_or_default(),
                writes: writes.split_whitespace().map(Into::into).collect(),
            };
            Ok(Some(Object { bytes: result.bytes().await?, version }))
        }));
        let result = match tokio::time::timeout(SLOW_READ, &mut read).await {
            Ok(result) => result,
            Err(_) => {
                self.is_down.send_replace(true);
                read.await
            }
        };
        self.is_down.send_replace(result.is_err());
        result
    }

    /// Sends one write, and returns false if S3 refuses its condition. The client may have repeated
    /// it, so that is no proof that it was not applied: see [`Self::put_if`].
    pub async fn put(
        &self,
        key: &str,
        bytes: Bytes,
        mode: PutMode,
        writes: &[String],
    ) -> Result<bool> {
        let (client, path) = (self.client.clone(), self.path(key)?);
        let mut attributes = Attributes::new();
        if !writes.is_empty() {
            attributes.insert(WRITES, writes.join(" ").into());
        }
        self.run(async move {
            use object_store::Error::{AlreadyExists, Precondition};
            let is_conditional = mode != PutMode::Overwrite;
            let options = PutOptions { mode, attributes, ..PutOptions::default() };
            match client.put_opts(&path, bytes.into(), options).await {
                Err(AlreadyExists { .. } | Precondition { .. }) if is_conditional => Ok(false),
                result => result.map(|_| true),
            }
        })
        .await
    }

    pub async fn overwrite(&self, key: &str, bytes: Bytes) -> Result<()> {
        self.put(key, bytes, PutMode::Overwrite, &[]).await.map(drop)
    }

    pub async fn delete(&self, key: &str) -> Result<()> {
        let (client, path) = (self.client.clone(), self.path(key)?);
        self.run(async move {
            match client.delete(&path).await {
                Err(error) if is_missing_object(&error) => Ok(()),
                result => result,
            }
        })
        .await
    }

    /// Lists the objects that lie in no directory of the registry.
    pub async fn list_top_level(&self) -> Result<Vec<ListedObject>> {
        let (client, prefix) = (self.client.clone(), self.prefix.clone());
        self.run(async move {
            Ok(relative_to(&prefix, client.list_with_delimiter(Some(&prefix)).await?.objects))
        })
        .await
    }

    /// Lists the objects below `dir/`, at any depth.
    pub async fn list_below(&self, dir: &str) -> Result<Vec<ListedObject>> {
        let (client, prefix, path) = (self.client.clone(), self.prefix.clone(), self.path(dir)?);
        self.run(
            async move { Ok(relative_to(&prefix, client.list(Some(&path)).try_collect().await?)) },
        )
        .await
    }

    pub fn path(&self, key: &str) -> Result<ObjectPath> {
        ObjectPath::parse(format!("{}/{key}", self.prefix)).ok().context("that is no key in S3")
    }

    /// Runs requests on the bucket's thread. They go on if the caller stops waiting.
    pub async fn run<T: Send + 'static>(
        &self,
        requests: impl Future<Output = object_store::Result<T>> + Send + 'static,
    ) -> Result<T> {
        self.runtime.spawn(requests).await?.map_err(|error| describe(&error))
    }
}

fn client_options(settings: &S3Settings) -> Result<ClientOptions> {
    // This fails only if a provider has been installed already.
    #[allow(deprecated, reason = "ring lacks only the post-quantum key exchange")]
    let _ = rustls::crypto::ring::default_provider().install_default();
    let bundle = &settings.ca_bundle;
    let pem = std::fs::read(bundle).with_context(|| format!("cannot read {bundle:?}"))?;
    let options = ClientOptions::new()
        .with_allow_http(settings.endpoint.starts_with("http://"))
        .with_no_system_certificates(true);
    let certificates = Certificate::from_pem_bundle(&pem)?;
    Ok(certificates.into_iter().fold(options, ClientOptions::with_root_certificate))
}

/// Starts a runtime on a new thread, which ends when the sender is dropped.
fn start_runtime() -> Result<(Handle, oneshot::Sender<()>)> {
    let runtime = runtime::Builder::new_current_thread().enable_all().build()?;
    let handle = runtime.handle().clone();
    let (stop, stopped) = oneshot::channel();
    std::thread::Builder::new()
        .name("registry-s3".into())
        .spawn(move || runtime.block_on(stopped))?;
    Ok((handle, stop))
}

fn relative_to(prefix: &ObjectPath, objects: Vec<ObjectMeta>) -> Vec<ListedObject> {
    let relative = |object: ObjectMeta| {
        let key = object.location.as_ref().strip_prefix(prefix.as_ref())?.trim_start_matches('/');
        let etag = object.e_tag.unwrap_or_default();
        Some(ListedObject { key: key.into(), size: object.size, etag })
    };
    objects.into_iter().filter_map(relative).collect()
}
