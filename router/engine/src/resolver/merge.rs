//! Validates and normalises a request's merge. The shard does the arithmetic.
//!
//! The normalised recipe is the merge's cache key, and a bad one fails before any member is
//! downloaded. `lorabay merge` applies the same rules, through the extension module.

use super::ResolvedAdapter;
use lorabay_scheduler::AdapterSpec;
use lorabay_types::{Result, TenantId, proto, require};
use serde::Deserialize;

/// The strategies that keep all weights, and ignore `density`.
const DENSE_STRATEGIES: [&str; 3] = ["cat", "linear", "svd"];
/// The strategies that prune, and so need a `density`.
const PRUNING_STRATEGIES: [&str; 8] = [
    "ties",
    "ties_svd",
    "dare_ties",
    "dare_ties_svd",
    "dare_linear",
    "dare_linear_svd",
    "magnitude_prune",
    "magnitude_prune_svd",
];

/// A merge of adapters.
#[derive(Default, Deserialize, utoipa::ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(as = Recipe)]
pub struct MergeRecipe {
    pub ids: Vec<String>,
    /// 1 each by default.
    pub weights: Option<Vec<f64>>,
    /// One of PEFT's. The default is `cat`, the exact weighted sum.
    pub merge_strategy: Option<String>,
    pub density: Option<f64>,
    pub majority_sign_method: Option<String>,
}

impl MergeRecipe {
    /// Returns the names of PEFT's merge strategies.
    pub fn strategies() -> Vec<&'static str> {
        [DENSE_STRATEGIES.as_slice(), &PRUNING_STRATEGIES].concat()
    }

    /// Returns the merge that a request's `lora_adapters` stands for.
    pub fn linear(ids: Vec<String>) -> Result<Self> {
        require!(
            ids.len() >= 2,
            "`lora_adapters` needs two or more adapters; name a single one in `model`"
        );
        Ok(Self { ids, merge_strategy: Some("linear".into()), ..Self::default() })
    }

    /// Checks the recipe and fills in its defaults, so that equal merges have equal specs.
    pub fn validate(mut self, max_members: usize) -> Result<Self> {
        let count = self.ids.len();
        require!(
            (1..=max_members).contains(&count),
            "a merge takes 1 to {max_members} adapters (--max-merged-adapters), not {count}"
        );
        let weights =
            self.weights.take().filter(|weights| !weights.is_empty()).unwrap_or(vec![1.0; count]);
        require!(
            weights.len() == count,
            "the merge has {count} adapters but {} `weights`",
            weights.len()
        );
        require!(
            weights.iter().all(|weight| (*weight as f32).is_finite()),
            "the merge's `weights` must be finite"
        );

        let strategy = self.merge_strategy.as_deref().unwrap_or("cat").to_lowercase();
        let density = validate_strategy(&strategy, self.density)?;
        let method = self.majority_sign_method.as_deref().unwrap_or("total").to_lowercase();
        require!(
            matches!(&*method, "total" | "frequency"),
            "`majority_sign_method` must be total or frequency"
        );
        Ok(Self {
            ids: self.ids,
            weights: Some(weights),
            merge_strategy: Some(strategy),
            density,
            majority_sign_method: Some(method),
        })
    }

    pub fn id(&self) -> String {
        format!("{}({})", self.merge_strategy.as_deref().unwrap_or_default(), self.ids.join(", "))
    }

    pub(super) fn spec(self, tenant: TenantId, members: &[ResolvedAdapter]) -> AdapterSpec {
        let id = self.id();
        let merge = proto::Merge {
            handles: members.iter().map(|member| member.lease.handle).collect(),
            names: self.ids,
            weights: self.weights.unwrap_or_default(),
            strategy: self.merge_strategy.unwrap_or_default(),
            density: self.density,
            majority_sign_method: self.majority_sign_method.unwrap_or_default(),
        };
        AdapterSpec::for_merge(tenant, id, merge)
    }
}

/// Checks a strategy and its density. Returns the density, unless the strategy ignores it.
fn validate_strategy(strategy: &str, density: Option<f64>) -> Result<Option<f64>> {
    if DENSE_STRATEGIES.contains(&strategy) {
        return Ok(None);
    }
    require!(
        PRUNING_STRATEGIES.contains(&strategy),
        "`merge_strategy` is {strategy:?}, but must be one of {}",
        MergeRecipe::strategies().join(", ")
    );
    require!(
        density.is_some_and(|density| density > 0.0 && density <= 1.0),
        "`{strategy}` needs a `density` above 0 and at most 1"
    );
    Ok(density)
}
