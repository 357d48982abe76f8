//! Recognises fields that seem to select or scale an adapter. Ignoring such a field would serve the
//! request with the wrong weights, and still return status 200.

use super::{Field, RouteKind, is_blank};
use lorabay_engine::config::EngineConfig;

/// The fields that do select an adapter, on one route or another.
pub const SELECTORS: &[&str] = &["model", "adapter_id"];

/// A name is about adapters if one of its words begins with one of these.
const ADAPTER_WORDS: [&str; 6] = ["adapter", "lora", "alora", "qlora", "multilora", "peft"];
/// A value of 1 for such a field changes nothing.
const SCALE_WORDS: [&str; 4] = ["scale", "scaling", "strength", "weight"];
/// These fields select an adapter unless they name the base model or repeat `model`.
const MODEL_FIELDS: [&str; 3] = ["model", "model_id", "model_name"];
/// These fields belong in `merged_adapters`, or in the adapter's id.
const MISPLACED_FIELDS: [&str; 6] =
    ["density", "majority_sign_method", "merge_strategy", "model_version", "scale", "weights"];
/// vLLM's load and unload routes take these fields. They are safe to ignore, as the name identifies
/// an adapter and its tensors show their layout.
const HARMLESS_IN_MANAGEMENT: [&str; 3] = ["is_3d_lora_weight", "lora_int_id", "lora_path"];

/// Whether an undeclared field seems to select or scale an adapter, and is switched on.
pub(super) fn is_selector(route: RouteKind, field: &Field, config: &EngineConfig) -> bool {
    if is_blank(field.value) {
        return false;
    }
    let is_top_level = field.parent().is_none();
    if route == RouteKind::Management {
        if HARMLESS_IN_MANAGEMENT.contains(&field.name) {
            return false;
        }
    } else if is_top_level && MODEL_FIELDS.contains(&field.name) {
        let names_base_model = field.value.as_str().is_some_and(|id| config.is_base_model(id));
        let repeats_model = field.name != "model" && field.value == field.sibling("model");
        return !(repeats_model || names_base_model && config.adapters.default_adapter().is_none());
    }
    let is_about_adapters = has_word(field.name, &ADAPTER_WORDS)
        || is_top_level && MISPLACED_FIELDS.contains(&field.name);
    let is_neutral = || field.value.as_f64() == Some(1.0) && has_word(field.name, &SCALE_WORDS);
    is_about_adapters && !is_neutral()
}

/// Whether a word of a name begins with one of `prefixes`. It may be in snake case or camel case.
fn has_word(name: &str, prefixes: &[&str]) -> bool {
    let bytes = name.as_bytes();
    let starts_word = |&index: &usize| {
        index == 0
            || !bytes[index - 1].is_ascii_alphabetic()
            || bytes[index - 1].is_ascii_lowercase() && bytes[index].is_ascii_uppercase()
    };
    (0..bytes.len()).filter(starts_word).any(|start| {
        prefixes.iter().any(|prefix| {
            let word = bytes.get(start..start + prefix.len());
            word.is_some_and(|word| word.eq_ignore_ascii_case(prefix.as_bytes()))
        })
    })
}
