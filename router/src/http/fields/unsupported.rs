//! The fields that change the output in the API of OpenAI, Anthropic, vLLM, SGLang, LoRAX or
//! llama.cpp.
//!
//! A route refuses each of them that it does not declare, unless the value switches it off. So the
//! table also has fields that lorabay applies on other routes. It leaves out a field that has an
//! effect only together with a listed one, such as `mirostat_tau`.

use super::RouteKind;
use super::RouteKind::{Generation, Management, Pooling, Tokenizer};
use super::{Field, is_blank};
use serde_json::Value;
use std::collections::HashMap;
use std::sync::LazyLock;

pub(super) struct Rule {
    names: &'static [&'static str],
    /// The name of the object or list that has these fields, unless they are a request's options.
    parent: Option<&'static str>,
    off: OffValues,
    /// Fields that do the same job. A refusal suggests the first that the route declares.
    pub synonyms: &'static [&'static str],
    pub advice: Option<&'static str>,
}

/// The values that switch a field off, besides null.
enum OffValues {
    /// False, zero, and anything empty.
    Falsy,
    /// These values, written as JSON.
    Values(&'static [&'static str]),
    If(fn(&Field) -> bool),
}

const RULES: [(&[RouteKind], &[Rule]); 10] = [
    (&[Generation], SAMPLING),
    (&[Generation], CONTEXT),
    (&[Generation], STOPPING),
    (&[Generation], STRUCTURE),
    (&[Generation], OUTPUTS),
    (&[Generation, Pooling], ENCODING),
    (&[Generation, Pooling, Tokenizer], PROMPT),
    (&[Pooling], POOLING),
    (&[Tokenizer], TOKENIZER),
    (&[Management], &[fields(&["wait_for_inflight_requests"]).advise("use `mode=wait`")]),
];

const SAMPLING: &[Rule] = &[
    fields(&["temperature", "top_p", "typical_p", "length_penalty"]).off_at(&["1"]),
    fields(&["top_k"]).off_at(&["0", "-1"]),
    fields(&["min_p", "frequency_penalty", "presence_penalty"]),
    fields(&["repetition_penalty", "repeat_penalty"])
        .off_at(&["1"])
        .synonyms(&["repetition_penalty"]),
    fields(&["repeat_last_n"]).off_if(|field| *field.value == -1 || !has_penalty(field)),
    fields(&["seed", "sampling_seed"]).off_at(&["-1"]).synonyms(&["seed"]),
    fields(&["do_sample"]).off_if(agrees_with_temperature).synonyms(&["temperature"]),
    fields(&["n", "n_cmpl"]).off_at(&["1"]).synonyms(&["n"]),
    fields(&["best_of", "beam_width", "num_beams"]).off_at(&["1"]),
    fields(&["use_beam_search", "logit_bias", "bad_words"]),
    fields(&["allowed_token_ids", "trace_decode_token_ids"]).off_if(is_empty),
    fields(&["logits_processors", "custom_logit_processor", "custom_params"]),
    fields(&["watermarking", "watermark"])
        .off_if(|field| is_falsy(field.value) || field.value["enabled"] == false),
    fields(&["samplers", "mirostat", "dry_multiplier", "dynatemp_range", "xtc_probability"]),
    fields(&["top_n_sigma"]).off_if(|field| field.value.as_f64().is_some_and(|sigma| sigma <= 0.0)),
    fields(&["adaptive_target"])
        .off_if(|field| field.value.as_f64().is_some_and(|target| target < 0.0)),
    fields(&["min_keep"]).off_at(&["0", "1"]),
    fields(&["thinking_token_budget", "thinking_budget_tokens"]).off_at(&["-1"]),
    fields(&["reasoning_budget_tokens", "max_thinking_tokens"]).off_at(&["-1"]),
    fields(&["verbosity"]).off_at(&[r#""medium""#]),
    fields(&["verbosity"]).inside("text").off_at(&[r#""medium""#]),
    fields(&["mode"]).inside("reasoning").off_at(&[r#""standard""#]),
];

/// These change the prompt of a generation, but have other meanings in pooling or none.
const CONTEXT: &[Rule] = &[
    fields(&["documents"]),
    fields(&["truncation_side"]).off_at(&[r#""left""#]),
    fields(&["moderation", "web_search_options"]).off_at(&[]),
];

const MAX_TOKENS: &[&str] =
    &["max_output_tokens", "max_completion_tokens", "max_tokens", "max_new_tokens", "n_predict"];

const STOPPING: &[Rule] = &[
    fields(MAX_TOKENS).off_if(|field| *field.value == -1).synonyms(MAX_TOKENS),
    fields(&["min_tokens", "min_new_tokens"]).synonyms(&["min_tokens"]),
    fields(&["stop", "stop_sequences"]).synonyms(&["stop"]),
    fields(&["stop_token_ids", "stop_regex", "repetition_detection", "n_indent"]),
    fields(&["t_max_predict_ms"]).off_at(&["0", "-1"]),
    fields(&["server_timeout_minutes"]),
    fields(&["task_budget"]).inside("output_config"),
    fields(&["ignore_eos", "ignore_eos_token"]).synonyms(&["ignore_eos", "ignore_eos_token"]),
    fields(&["no_stop_trim"]).synonyms(&["include_stop_str_in_output"]),
    // Only LoRAX's routes lack it, and they keep the stop string.
    fields(&["include_stop_str_in_output"]).off_at(&["true"]),
];

const CONSTRAINTS: &[&str] = &["structured_outputs", "response_format"];

const STRUCTURE: &[Rule] = &[
    fields(&["response_format"])
        .off_if(|field| is_falsy(field.value) || is_plain_text(field.value)),
    fields(&["structured_outputs", "grammar", "json_schema", "regex", "ebnf"])
        .synonyms(CONSTRAINTS),
    fields(&["guided_json", "guided_regex", "guided_choice", "guided_grammar"])
        .synonyms(CONSTRAINTS),
    fields(&["structural_tag", "guided_whitespace_pattern", "grammar_lazy", "grammar_triggers"]),
    fields(&["structural_tag", "whitespace_pattern"]).inside("structured_outputs"),
    fields(&["disable_any_whitespace", "disable_additional_properties"])
        .inside("structured_outputs"),
    fields(&["value"]).inside("response_format").advise("put the schema in `json_schema.schema`"),
];

const LOGPROBS: &[&str] = &["top_logprobs", "logprobs", "return_k_alternatives"];

/// These ask for a response that has other parts.
const OUTPUTS: &[Rule] = &[
    fields(&["echo", "return_full_text"]).synonyms(&["echo", "return_full_text"]),
    fields(&["logprobs", "top_logprobs", "return_k_alternatives"]).synonyms(LOGPROBS),
    fields(&["n_probs", "top_n_tokens", "return_logprob", "top_logprobs_num"]).synonyms(LOGPROBS),
    fields(&["prompt_logprobs"]).off_at(&[]).synonyms(&["decoder_input_details"]),
    fields(&["details", "decoder_input_details"]),
    fields(&["logprob_token_ids", "prompt_logprob_token_ids", "token_ids_logprob"]),
    fields(&["post_sampling_probs", "sampling_logprobs_mode", "return_sampling_mask"]),
    fields(&["return_token_ids", "return_tokens", "return_prompt_token_ids"]),
    fields(&["return_input_ids_in_sglext", "return_output_ids_in_sglext", "return_prompt_text"]),
    fields(&["return_hidden_states", "return_routed_experts", "return_prompt_features"]),
    fields(&["return_flat_raw_output_top_logprobs", "return_flat_raw_sampling_mask"]),
    fields(&["enable_response_messages", "response_fields", "preserved_tokens", "parse_context"]),
    fields(&["output_mode"]).off_at(&[r#""tokens""#]),
    fields(&["skip_special_tokens", "include_reasoning", "separate_reasoning"]).off_at(&["true"]),
    fields(&["reasoning_format"]).off_at(&[r#""auto""#, r#""deepseek""#]),
    fields(&["exclude"]).inside("reasoning").synonyms(&["include_reasoning"]),
    fields(&["audio"]),
    fields(&["modalities"]).off_at(&["[]", r#"["text"]"#]),
    fields(&["prewarm"]).inside("prompt_cache_options"),
    fields(&["background"]),
    fields(&["resumption"]).off_at(&[r#"{"type": "disabled"}"#]),
];

const TRUNCATION: &[&str] = &["truncate_prompt_tokens", "truncate"];

const ENCODING: &[Rule] = &[
    fields(TRUNCATION).synonyms(TRUNCATION),
    fields(&["truncation"]).off_at(&[r#""disabled""#, "false"]).synonyms(TRUNCATION),
    fields(&["add_special_tokens"]).off_at(&["true"]),
    // Ignoring these would share cached prefixes that the caller wants kept apart.
    fields(&["cache_salt", "extra_key"]).synonyms(&["cache_salt"]),
];

const NESTED_OPTIONS: &str =
    "put its fields at the top of the body, and an `adapter_id` in `model`";
const REASONING_EFFORT: &[&str] = &["reasoning_effort"];

const PROMPT: &[Rule] = &[
    fields(&["extra_body"]).off_if(is_empty).advise(
        "OpenAI's Python client merges it into the body, so other clients must put its fields there",
    ),
    fields(&["parameters"]).off_if(is_empty).advise(NESTED_OPTIONS),
    fields(&["sampling_params", "vllm_xargs", "extra_args"]).off_if(is_empty),
    fields(&["messages", "prompt", "system", "instructions", "suffix", "task"]),
    fields(&["input_ids", "input_embeds", "prompt_embeds", "features", "content_parts"]),
    fields(&["previous_response_id", "previous_input_messages", "conversation"]),
    fields(&["session_params", "compaction"]),
    fields(&["thread"]).advise("nothing is stored, so send the whole conversation"),
    fields(&["context_management"]).off_if(keeps_whole_context),
    fields(&["clear_at"]).inside("messages").off_at(&[r#""never""#]),
    // Chat templates.
    fields(&["chat_template", "chat_template_kwargs", "generation_prompt"]),
    fields(&["add_generation_prompt", "continue_final_message"]),
    fields(&["prefix"]).inside("messages").synonyms(&["continue_final_message"]),
    fields(&["audio", "images", "tools", "output_config"]).inside("messages"),
    // Only Anthropic's messages lack these.
    fields(&["tool_calls", "reasoning", "reasoning_content"])
        .inside("messages")
        .advise("use `tool_use` and `thinking` blocks"),
    // Reasoning.
    fields(&["reasoning_effort", "thinking", "enable_thinking"])
        .off_if(is_empty)
        .synonyms(REASONING_EFFORT),
    fields(&["reasoning"]).off_if(|field| is_blank(&field.value["effort"])),
    fields(&["enabled", "enable", "reasoning_effort"])
        .inside("reasoning")
        .off_at(&[])
        .synonyms(REASONING_EFFORT),
    fields(&["max_tokens", "experimental"]).inside("reasoning"),
    fields(&["context"]).inside("reasoning").off_at(&[r#""auto""#]),
    fields(&["encrypted_content"]).inside("input"),
    // Tools.
    fields(&["tools", "functions"]).synonyms(&["tools"]),
    fields(&["tool_choice", "function_call"])
        .off_at(&[r#""auto""#, r#""none""#])
        .synonyms(&["tool_choice"]),
    fields(&["defer_loading", "async", "custom", "input_examples"]).inside("tools"),
    fields(&["container", "mcp_servers"]),
    fields(&["toolset_name"]).inside("content"),
    fields(&["custom"]).inside("tool_calls"),
    fields(&["allowed_callers"]).inside("tools").off_at(&[r#"["direct"]"#]),
    fields(&["namespace"]).inside("input"),
    // Images.
    fields(&["image_data", "video_data", "audio_data", "images"]),
    fields(&["mm_processor_kwargs", "media_io_kwargs", "images_config", "doc_split_options"])
        .off_if(is_empty),
    fields(&["min_dynamic_patch", "max_dynamic_patch"]),
    fields(&["min_dynamic_patch", "max_dynamic_patch", "max_long_side_pixel"]).inside("image_url"),
    fields(&["detail"]).inside("content").off_at(FULL_DETAIL).advise("put it inside `image_url`"),
    fields(&["file_id"]).inside("content"),
    fields(&["file_id"]).inside("output"),
    fields(&["oversized_image"]).inside("transformations").off_at(&[r#""downsize""#]),
    fields(&["modalities"]).inside("content").off_at(&[r#""image""#, r#""multi-images""#]),
    fields(&["context_compression"]).inside("image").off_at(&[r#""auto""#, r#""disabled""#]),
];

/// These leave an image's size to the image processor.
const FULL_DETAIL: &[&str] = &[r#""auto""#, r#""high""#, r#""original""#];
const ACTIVATION: &[&str] = &["normalize", "use_activation"];

const POOLING: &[Rule] = &[
    fields(&["instruction", "instruct"]).synonyms(&["instruction", "prompt_name"]),
    fields(&["prompt_name", "input_type"]).synonyms(&["prompt_name"]),
    fields(&["max_tokens_per_query", "max_tokens_per_doc"]).synonyms(TRUNCATION),
    fields(&["padding"]).off_at(&[r#""do_not_pad""#, "false"]),
    fields(&["normalize", "use_activation", "activation", "softmax", "embd_normalize"])
        .off_at(&[])
        .synonyms(ACTIVATION),
    fields(&["dimensions", "output_dimension"]).synonyms(&["dimensions"]),
    fields(&["encoding_format"]).off_at(&[r#""float""#]),
    fields(&["embed_dtype"]).off_at(&[r#""float32""#]),
    fields(&["endianness"]).off_at(&[r#""native""#, r#""little""#]),
    fields(&["top_n"]),
    fields(&["truncation_side"]).off_at(&[r#""right""#]),
    fields(&["label_token_ids", "score_extraction_token", "apply_softmax", "item_first"]),
    fields(&["embed_overrides", "query_embed_overrides", "item_embed_overrides"]),
    fields(&["return_token_logprobs", "return_pooled_hidden_states"]),
];

const TOKENIZER: &[Rule] = &[
    fields(&["add_special"]).off_at(&[]).synonyms(&["add_special_tokens"]),
    fields(&["parse_special"]).off_at(&["true"]),
    fields(&["with_pieces"]).synonyms(&["return_token_strs"]),
];

/// Returns the rule for a field that this kind of route does not declare.
pub(super) fn find(route: RouteKind, field: &Field) -> Option<&'static Rule> {
    struct ScopedRule {
        routes: &'static [RouteKind],
        rule: &'static Rule,
    }
    static BY_NAME: LazyLock<HashMap<&str, Vec<ScopedRule>>> = LazyLock::new(|| {
        let mut by_name = HashMap::<_, Vec<_>>::new();
        for (routes, rules) in RULES {
            for rule in rules {
                for name in rule.names {
                    by_name.entry(*name).or_default().push(ScopedRule { routes, rule });
                }
            }
        }
        by_name
    });
    let applies = |ScopedRule { routes, rule }: &&ScopedRule| {
        routes.contains(&route) && rule.parent == field.parent()
    };
    BY_NAME.get(field.name)?.iter().find(applies).map(|scoped| scoped.rule)
}

const fn fields(names: &'static [&'static str]) -> Rule {
    Rule { names, parent: None, off: OffValues::Falsy, synonyms: &[], advice: None }
}

impl Default for &Rule {
    fn default() -> Self {
        const { &fields(&[]) }
    }
}

impl Rule {
    const fn inside(self, parent: &'static str) -> Self {
        Self { parent: Some(parent), ..self }
    }

    const fn off_at(self, values: &'static [&'static str]) -> Self {
        Self { off: OffValues::Values(values), ..self }
    }

    const fn off_if(self, is_off: fn(&Field) -> bool) -> Self {
        Self { off: OffValues::If(is_off), ..self }
    }

    const fn synonyms(self, synonyms: &'static [&'static str]) -> Self {
        Self { synonyms, ..self }
    }

    const fn advise(self, advice: &'static str) -> Self {
        Self { advice: Some(advice), ..self }
    }

    pub(super) fn is_switched_off(&self, field: &Field) -> bool {
        let is_written_as = |json: &&str| match field.value.as_f64() {
            Some(number) => json.parse() == Ok(number),
            None => serde_json::from_str::<Value>(json).is_ok_and(|off| off == *field.value),
        };
        match self.off {
            _ if field.value.is_null() => true,
            OffValues::Falsy => is_falsy(field.value),
            OffValues::Values(values) => values.iter().any(is_written_as),
            OffValues::If(is_off) => is_off(field),
        }
    }

    /// Returns the part of the error message that lists the accepted values.
    pub(super) fn exceptions(&self) -> String {
        match self.off {
            OffValues::Values(values @ [_, ..]) => format!(", except as {}", values.join(" or ")),
            _ => String::new(),
        }
    }
}

fn is_falsy(value: &Value) -> bool {
    *value == false || value.as_f64() == Some(0.0) || is_blank(value)
}

/// Replaces the default test for a field where `false` or 0 has an effect.
fn is_empty(field: &Field) -> bool {
    is_blank(field.value)
}

/// Whether `context_management` clears nothing, as Claude Code's does.
fn keeps_whole_context(field: &Field) -> bool {
    let keeps_all = |edit: &Value| edit["keep"] == "all" || edit["keep"]["type"] == "all";
    is_falsy(field.value)
        || field.value["edits"].as_array().is_some_and(|edits| edits.iter().all(keeps_all))
}

fn is_plain_text(format: &Value) -> bool {
    format["type"] == "text"
}

fn has_penalty(field: &Field) -> bool {
    !is_falsy(field.sibling("frequency_penalty"))
        || !is_falsy(field.sibling("presence_penalty"))
        || field.sibling("repetition_penalty").as_f64().is_some_and(|penalty| penalty != 1.0)
}

/// Whether `do_sample` asks for what the request does anyway.
///
/// Under `/v1`, only a temperature of 0 is greedy. LoRAX's routes are greedy by default.
fn agrees_with_temperature(field: &Field) -> bool {
    let is_greedy = field.sibling("temperature").as_f64() == Some(0.0);
    let is_lorax_body = field.siblings.contains_key("inputs");
    *field.value == (!is_lorax_body && !is_greedy)
}
