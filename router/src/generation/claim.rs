//! What a request holds from its arrival to its last token.

use crate::App;
use crate::driver::Lease;
use crate::error::{Error, Kind, Result, require};
use crate::naming::Selector;
use crate::text::Vocabulary;
use tokio::sync::{OwnedSemaphorePermit, TryAcquireError};
use tracing::{Instrument, info_span};

/// The weights that a request runs on, and its share of `--max-concurrent-requests`.
pub struct Claim {
    pub(super) lease: Option<Lease>,
    pub vocabulary: Vocabulary,
    _permits: OwnedSemaphorePermit,
}

impl Claim {
    pub async fn new(app: &App, selector: Selector, sequences: usize) -> Result<Self> {
        let limit = app.config.max_concurrent_requests;
        require!(
            sequences <= limit,
            "the request asks for {sequences} outputs, but --max-concurrent-requests is {limit}"
        );
        let permits = app.permits.clone().try_acquire_many_owned(sequences as u32);
        let permits = permits.map_err(|refusal| match refusal {
            TryAcquireError::Closed => Error::stopping(),
            TryAcquireError::NoPermits => Kind::Overloaded
                .error(format!("Model is overloaded: --max-concurrent-requests is {limit}")),
        })?;
        let lease = app.names.resolve(selector).instrument(info_span!("adapter")).await?;
        let vocabulary = lease.as_ref().map_or(&app.vocabulary, |lease| &lease.vocabulary).clone();
        Ok(Self { lease, vocabulary, _permits: permits })
    }
}
