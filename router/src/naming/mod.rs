//! From what a request calls its adapter to a lease on it.

mod folders;
mod merge;
mod mount;
mod names;
mod preload;
mod record;
mod registry;
mod table;
mod unnamed;

pub use merge::Recipe;
pub use names::{NamedAdapter, Names};
pub use record::Record;

use crate::driver::Lease;
use crate::error::{Kind, Result, require};
use crate::text::Vocabulary;
use futures_util::future::try_join_all;

pub const SOURCES: [&str; 3] = ["local", "s3", "hub"];
const MAX_ID_BYTES: usize = 1024;

#[derive(Default)]
pub struct Selector {
    pub choice: Choice,
    /// `local`, `s3` or `hub`. Without it, registered names come first.
    pub source: Option<String>,
    pub token: Option<String>,
}

#[derive(Default)]
pub enum Choice {
    #[default]
    Base,
    One(String),
    Merge(Recipe),
}

impl Choice {
    pub fn id(&self) -> Option<String> {
        match self {
            Choice::Base => None,
            Choice::One(id) => Some(id.clone()),
            Choice::Merge(recipe) => Some(recipe.id()),
        }
    }

    pub fn members(&self) -> Vec<String> {
        match self {
            Choice::Merge(recipe) => recipe.ids.clone(),
            other => other.id().into_iter().collect(),
        }
    }
}

impl Names {
    pub async fn resolve(&self, selector: Selector) -> Result<Option<Lease>> {
        let (source, token) = (selector.source.map(|source| source.to_lowercase()), selector.token);
        match selector.choice {
            Choice::Base => Ok(None),
            Choice::One(id) => self.lease(id, source, token).await.map(Some),
            Choice::Merge(recipe) => {
                let members = recipe
                    .ids
                    .iter()
                    .map(|id| self.lease(id.clone(), source.clone(), token.clone()));
                // Leasing the members authorises the caller, and finds their current versions.
                let members = try_join_all(members).await?;
                let order = recipe.order(&members);
                let vocabulary =
                    Vocabulary::common(members.iter().map(|member| &member.vocabulary));
                let differ = || {
                    Kind::AdapterUnusable
                        .error("its members differ in their vocabularies")
                        .about_adapter(&order.id)
                };
                let vocabulary = vocabulary.ok_or_else(differ)?;
                let mut merged = self.driver.acquire(order).await?;
                (merged.vocabulary, merged.source) = (vocabulary, members[0].source.clone());
                Ok(Some(merged))
            }
        }
    }

    async fn lease(
        &self,
        id: String,
        source: Option<String>,
        token: Option<String>,
    ) -> Result<Lease> {
        check_id(&id)?;
        if let Some(other) = source.as_deref().filter(|source| !SOURCES.contains(source)) {
            return Err(Kind::AdapterUnusable
                .error(format!("`adapter_source` is {other:?}, but must be local, s3 or hub")));
        }
        // LoRAX's clients send the source along with the id of a preloaded adapter.
        if (source.is_none() || self.pinned_sources.get(&id) == Some(&source))
            && let Some(lease) = self.lease_named(&id).await?
        {
            return Ok(lease);
        }
        self.lease_unnamed(id, source.or_else(|| self.default_source.clone()), token).await
    }
}

fn check_id(id: &str) -> Result<()> {
    require!(
        (1..=MAX_ID_BYTES).contains(&id.len()),
        "an adapter's name or path must have 1 to {MAX_ID_BYTES} bytes"
    );
    require!(
        !id.contains(char::is_control),
        "an adapter's name or path cannot have control characters"
    );
    Ok(())
}
