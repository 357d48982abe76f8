//! How a request names its adapter.

use super::body::Body;
use crate::error::{Result, require};
use crate::naming::{Choice, Recipe};
use crate::{App, BASE_MODEL};

pub fn choose(app: &App, id: Option<String>, merge: Option<Recipe>) -> Result<Choice> {
    let default = app.config.default_adapter.clone().filter(|_| id.as_deref() != Some(BASE_MODEL));
    let id = id.filter(|id| !app.config.is_base_model(id));
    let Some(recipe) = merge else { return Ok(id.or(default).map_or(Choice::Base, Choice::One)) };
    require!(id.is_none(), "a request can name an adapter or a merge, but not both");
    require!(
        !recipe.ids.iter().any(|id| app.config.is_base_model(id)),
        "the base model cannot be part of a merge"
    );
    recipe.checked(app.config.policy.max_merged_adapters).map(Choice::Merge)
}

/// The first that is none of the server's keys, which must not reach the Hub.
pub fn hub_token(app: &App, api_token: Option<String>, body: &Body) -> Option<String> {
    let mut offered = api_token.into_iter().chain(body.hub_token.clone());
    offered.find(|token| !app.config.policy.access.is_key(token))
}
