//! Finds S3's endpoint and credentials by asking boto3.
//!
//! The shard reads with boto3 what the router writes, so the two must agree on every variable,
//! profile and role. `object_store` reads only some of those, and would ask the instance metadata
//! service even with `AWS_EC2_METADATA_DISABLED`.

use anyhow::{Context, Result, bail};
use async_trait::async_trait;
use object_store::CredentialProvider;
use object_store::aws::AwsCredential;
use serde::Deserialize;
use std::fmt;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;
use tokio::process::Command;
use tracing::warn;

const LOOKUP_TIMEOUT: Duration = Duration::from_secs(120);

/// What `lorabay.utils.s3_settings` prints.
#[derive(Deserialize)]
pub struct S3Settings {
    pub endpoint: String,
    pub region: String,
    /// The file of the certificates that are trusted.
    pub ca_bundle: PathBuf,
    pub timeout_s: f64,
    access_key: String,
    secret_key: String,
    token: Option<String>,
    /// When to look the credentials up again. Those of the environment never change.
    refresh_after_s: Option<u64>,
}

impl S3Settings {
    pub async fn look_up(python: &Path) -> Result<Self> {
        let output = Command::new(python)
            .args(["-P", "-m", "lorabay.utils.s3_settings"])
            .stdin(Stdio::null())
            .kill_on_drop(true)
            .output();
        let output = tokio::time::timeout(LOOKUP_TIMEOUT, output).await;
        let output = output.context("looking up the AWS credentials took too long")??;
        if !output.status.success() {
            let stderr = String::from_utf8_lossy(&output.stderr);
            bail!("{}", stderr.lines().last().unwrap_or("looking up the AWS credentials failed"));
        }
        // The parser's own message may quote a secret.
        serde_json::from_slice(&output.stdout).ok().context("the AWS settings cannot be read")
    }

    fn credential(&self) -> Arc<AwsCredential> {
        Arc::new(AwsCredential {
            key_id: self.access_key.clone(),
            secret_key: self.secret_key.clone(),
            token: self.token.clone(),
        })
    }
}

/// The latest credentials. No request to S3 waits for their renewal.
pub struct Credentials(Mutex<Arc<AwsCredential>>);

impl Credentials {
    /// Returns the credentials, and the task that renews them.
    pub fn new(
        settings: &S3Settings,
        python: PathBuf,
    ) -> (Arc<Self>, impl Future<Output = ()> + use<>) {
        let credentials = Arc::new(Self(settings.credential().into()));
        let shared = credentials.clone();
        let mut refresh_after_s = settings.refresh_after_s;
        let renew = async move {
            while let Some(seconds) = refresh_after_s {
                tokio::time::sleep(Duration::from_secs(seconds)).await;
                match S3Settings::look_up(&python).await {
                    Ok(new) => {
                        *shared.0.lock().unwrap_or_else(PoisonError::into_inner) = new.credential();
                        refresh_after_s = new.refresh_after_s;
                    }
                    Err(error) => warn!("The adapter registry keeps its credentials: {error:#}"),
                }
            }
        };
        (credentials, renew)
    }
}

impl fmt::Debug for Credentials {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("Credentials")
    }
}

#[async_trait]
impl CredentialProvider for Credentials {
    type Credential = AwsCredential;

    async fn get_credential(&self) -> object_store::Result<Arc<AwsCredential>> {
        Ok(self.0.lock().unwrap_or_else(PoisonError::into_inner).clone())
    }
}
