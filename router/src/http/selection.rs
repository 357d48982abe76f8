//! Works out which adapter a request selects, which version of it, and with which Hub token.

use super::body::JsonBody;
use lorabay_engine::config::BASE_MODEL;
use lorabay_engine::{AdapterChoice, Engine, MergeRecipe};
use lorabay_registry::Routing;
use lorabay_types::{Result, require};
use serde::Deserialize;
use serde_json::Value;
use utoipa::ToSchema;

/// The fields that identify a request's end user. Clients also send numbers here, so they take any
/// JSON value.
#[derive(Default, Deserialize, ToSchema)]
#[schema(as = EndUser)]
pub struct EndUserFields {
    /// While a name's traffic is split, requests with the same `user` get the same version.
    #[schema(value_type = Option<String>)]
    user: Option<Value>,
    /// OpenAI's later name for `user`. It applies if `user` is absent.
    #[schema(value_type = Option<String>)]
    safety_identifier: Option<Value>,
}

impl EndUserFields {
    /// Takes the fields that are absent from `other`. LoRAX's requests may have them at their top
    /// level or among their `parameters`.
    pub fn or(self, other: Self) -> Self {
        Self {
            user: self.user.or(other.user),
            safety_identifier: self.safety_identifier.or(other.safety_identifier),
        }
    }

    /// An empty string names no user, so that anonymous requests do not all get one version.
    pub fn routing(&self) -> Routing {
        let mut given = self.user.iter().chain(&self.safety_identifier);
        match given.find(|user| *user != "") {
            None => Routing::Random,
            Some(Value::String(user)) => Routing::for_user(user),
            Some(other) => Routing::for_user(&other.to_string()),
        }
    }
}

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
    let api_token = api_token.filter(|token| !engine.config().access.is_key(token));
    api_token.or_else(|| body.hub_token.clone())
}
