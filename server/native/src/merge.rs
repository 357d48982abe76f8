//! Gives `lorabay merge` the router's rules for a merge's settings.

use lorabay_engine::MergeRecipe;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

/// The settings of a merge, with their defaults filled in. Python gets them as a dict.
#[derive(IntoPyObject)]
pub struct MergeSettings {
    weights: Vec<f64>,
    strategy: String,
    density: Option<f64>,
    majority_sign_method: String,
}

#[pyfunction]
pub fn merge_strategies() -> Vec<&'static str> {
    MergeRecipe::strategies()
}

/// Validates the settings for a merge of `count` adapters, and raises `ValueError` for bad ones.
#[pyfunction]
pub fn validate_merge(
    count: usize,
    weights: Vec<f64>,
    strategy: String,
    density: Option<f64>,
    majority_sign_method: String,
) -> PyResult<MergeSettings> {
    let recipe = MergeRecipe {
        ids: vec![String::new(); count],
        weights: Some(weights),
        merge_strategy: Some(strategy),
        density,
        majority_sign_method: Some(majority_sign_method),
    };
    let recipe =
        recipe.validate(usize::MAX).map_err(|error| PyValueError::new_err(error.message))?;
    Ok(MergeSettings {
        weights: recipe.weights.unwrap_or_default(),
        strategy: recipe.merge_strategy.unwrap_or_default(),
        density: recipe.density,
        majority_sign_method: recipe.majority_sign_method.unwrap_or_default(),
    })
}
