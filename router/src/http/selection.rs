//! Works out which adapter a request selects, and with which Hub token.

use super::body::JsonBody;
use lorabay_engine::config::BASE_MODEL;
use lorabay_engine::{AdapterChoice, Engine, MergeRecipe};
use lorabay_types::{Result, require};

/// Turns a request's adapter id or merge into a choice. A request that names neither, or the base
/// model by any name but [`BASE_MODEL`], gets the server's default adapter.
pub fn select_adapter(
    engine: &Engine,
    id: Option<String>,
    merge: Option<MergeRecipe>,
) -> Result<AdapterChoice> {
    let config = engine.config();
    let forces_base_model = id.as_deref() == Some(BASE_MODEL);
    let default = if forces_base_model { None } else { config.adapters.default_adapter() };
    let id = id.filter(|id| !config.is_base_model(id));
    let Some(recipe) = merge else {
        return Ok(id.or(default).map_or(AdapterChoice::Base, AdapterChoice::One));
    };
    require!(id.is_none(), "a request can name an adapter or a merge, but not both");
    require!(
        !recipe.ids.iter().any(|id| config.is_base_model(id)),
        "the base model cannot be part of a merge"
    );
    recipe.validate(config.limits.max_merged_adapters).map(AdapterChoice::Merge)
}

/// Returns the request's Hub token. It skips the server's own keys, which must not reach the Hub.
pub fn hub_token(engine: &Engine, api_token: Option<String>, body: &JsonBody) -> Option<String> {
    let mut offered = api_token.into_iter().chain(body.hub_token.clone());
    offered.find(|token| !engine.config().access.is_key(token))
}
