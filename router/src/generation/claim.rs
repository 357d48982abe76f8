//! What a request holds from its arrival to its last token.

use crate::App;
use crate::driver::Lease;
use crate::error::Result;
use crate::naming::Selector;
use crate::policy::Permit;
use crate::text::Vocabulary;
use tracing::{Instrument, info_span};

/// The weights that a request runs on, and its share of `--max-concurrent-requests`.
pub struct Claim {
    pub(super) lease: Option<Lease>,
    pub vocabulary: Vocabulary,
    _permit: Permit,
}

impl Claim {
    pub async fn new(app: &App, selector: Selector, sequences: usize) -> Result<Self> {
        let permit = app.places.take(selector.choice.id(), sequences)?;
        let lease = app.names.resolve(selector).instrument(info_span!("adapter")).await?;
        let vocabulary = lease.as_ref().map_or(&app.vocabulary, |lease| &lease.vocabulary).clone();
        Ok(Self { lease, vocabulary, _permit: permit })
    }
}
