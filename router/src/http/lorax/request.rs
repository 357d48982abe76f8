//! Translates LoRAX's generation request.

use super::response::ResponseOptions;
use crate::http::body::JsonBody;
use crate::http::response_format::{ResponseFormat, at_most_one, json_schema_grammar};
use crate::http::selection::{EndUserFields, hub_token, select_adapter};
use lorabay_engine::config::LimitFlags;
use lorabay_engine::{
    AdapterSelector, Engine, GenerateRequest, LogitBias, MergeRecipe, Prompt, StoppingCriteria,
    TokenizeOptions,
};
use lorabay_text::{Grammar, StopStrings};
use lorabay_types::proto::logprobs_params::Mode;
use lorabay_types::proto::{LogprobsParams, SamplingParams};
use lorabay_types::{Result, require};
use serde::Deserialize;
use serde_json::Value;
use utoipa::ToSchema;

#[derive(Deserialize, ToSchema)]
#[schema(example = json!({"inputs": "Once upon a time", "parameters": {"max_new_tokens": 16}}))]
#[schema(as = GenerateRequest)]
pub struct LoraxGenerateRequest {
    inputs: String,
    parameters: Option<Parameters>,
    /// Only / and /invocations read this field.
    pub stream: Option<bool>,
    /// Orders the request among its tenant's others. A lower value runs sooner, and 0 is the default.
    priority: Option<i64>,
    #[serde(flatten)]
    end_user: EndUserFields,
}

#[derive(Default, Deserialize, ToSchema)]
struct Parameters {
    /// A name, a directory, a Hub id or an S3 address. By default, the base model.
    adapter_id: Option<String>,
    /// `local`, `s3` or `hub`.
    adapter_source: Option<String>,
    merged_adapters: Option<MergeRecipe>,
    /// A Hub token, for a private adapter.
    api_token: Option<String>,
    /// By default, as many as fit in the context.
    max_new_tokens: Option<usize>,
    /// Implied by `top_k`, `top_p`, `typical_p`, or a temperature other than 0 and 1.
    do_sample: Option<bool>,
    temperature: Option<f32>,
    top_k: Option<u32>,
    top_p: Option<f32>,
    typical_p: Option<f32>,
    repetition_penalty: Option<f32>,
    frequency_penalty: Option<f32>,
    presence_penalty: Option<f32>,
    seed: Option<u64>,
    /// Samples this many sequences, and returns the one with the highest mean logprob.
    best_of: Option<usize>,
    /// Stop strings. The output includes the one that matched.
    stop: Option<Vec<String>>,
    ignore_eos_token: Option<bool>,
    /// Keeps only this many of the prompt's last tokens.
    truncate: Option<usize>,
    return_full_text: Option<bool>,
    details: Option<bool>,
    /// Also returns the prompt's logprobs.
    decoder_input_details: Option<bool>,
    return_k_alternatives: Option<u32>,
    response_format: Option<ResponseFormat>,
    grammar: Option<InferenceClientGrammar>,
    #[serde(flatten)]
    end_user: EndUserFields,
}

/// The field that huggingface_hub's `InferenceClient` sends in place of `response_format`.
#[derive(Deserialize, ToSchema)]
#[serde(tag = "type", content = "value", rename_all = "snake_case")]
enum InferenceClientGrammar {
    Json(Value),
    JsonSchema { schema: Value },
    Regex(String),
}

impl InferenceClientGrammar {
    fn grammar(self, limits: &LimitFlags) -> Result<Grammar> {
        match self {
            Self::Json(schema) | Self::JsonSchema { schema } => json_schema_grammar(schema, limits),
            Self::Regex(regex) => Ok(Grammar::Regex(regex)),
        }
    }
}

impl LoraxGenerateRequest {
    pub fn translate(
        self,
        engine: &Engine,
        body: JsonBody,
        is_stream: bool,
    ) -> Result<(GenerateRequest, ResponseOptions)> {
        let inputs = self.inputs;
        let parameters = self.parameters.unwrap_or_default();
        require!(!inputs.is_empty(), "`inputs` cannot be empty");
        parameters.validate(engine, is_stream)?;
        let prompt_logprobs = parameters.decoder_input_details == Some(true);
        let options = ResponseOptions {
            prefix: if parameters.return_full_text == Some(true) {
                inputs.clone()
            } else {
                String::new()
            },
            details: prompt_logprobs || parameters.details == Some(true),
            prompt_logprobs,
            top_logprobs: parameters.return_k_alternatives.is_some(),
        };
        let n = parameters.best_of.unwrap_or(1);
        let needs_logprobs = options.details || is_stream || n > 1;
        let request = GenerateRequest {
            sampling_params: parameters.sampling_params(),
            selector: AdapterSelector {
                tenant: body.tenant.clone(),
                choice: select_adapter(engine, parameters.adapter_id, parameters.merged_adapters)?,
                source: parameters.adapter_source,
                hub_token: hub_token(engine, parameters.api_token, &body),
                routing: parameters.end_user.or(self.end_user).routing(),
                priority: body.priority(self.priority),
                parsed_bytes: body.parsed_bytes,
            },
            prompts: vec![Prompt::Text(inputs)],
            tokenize_options: TokenizeOptions {
                add_special_tokens: true,
                truncate: parameters.truncate,
            },
            n,
            seed: parameters.seed,
            logit_bias: LogitBias::default(),
            prediction: String::new(),
            max_new_tokens: parameters.max_new_tokens,
            clamp_max_new_tokens: false,
            stopping: StoppingCriteria {
                ignore_eos: parameters.ignore_eos_token == Some(true),
                stop_strings: StopStrings::new(
                    parameters.stop.unwrap_or_default(),
                    true,
                    engine.config().limits.max_lorax_stop_sequences(),
                )?,
                stop_token_ids: Vec::new(),
                max_reasoning_tokens: None,
            },
            skip_special_tokens: true,
            logprobs_params: LogprobsParams {
                mode: if needs_logprobs { Mode::Processed } else { Mode::None }.into(),
                prompt_logprobs,
                num_top_logprobs: parameters.return_k_alternatives.unwrap_or(0),
                returns_sampling_mask: false,
            },
            grammar: at_most_one([
                parameters.response_format.and_then(ResponseFormat::grammar),
                parameters
                    .grammar
                    .map(|grammar| grammar.grammar(&engine.config().limits))
                    .transpose()?,
            ])?,
            cache_salt: None,
            stream: is_stream,
            ..GenerateRequest::default()
        };
        Ok((request, options))
    }
}

impl Parameters {
    fn validate(&self, engine: &Engine, is_stream: bool) -> Result<()> {
        let max_input = engine.info().max_input_length;
        let max_best_of = engine.config().limits.max_best_of;
        require!(self.max_new_tokens != Some(0), "`max_new_tokens` must be at least 1");
        require!(
            self.return_k_alternatives != Some(0),
            "`return_k_alternatives` must be at least 1"
        );
        require!(
            self.truncate.is_none_or(|kept| (1..=max_input).contains(&kept)),
            "`truncate` must be from 1 to {max_input}, the most tokens that a prompt may have"
        );
        require!(
            !(is_stream && self.decoder_input_details == Some(true)),
            "`decoder_input_details` is not supported when streaming"
        );
        if let Some(best_of) = self.best_of.filter(|best_of| *best_of != 1) {
            require!(
                (1..=max_best_of).contains(&best_of),
                "`best_of` must be from 1 to {max_best_of} (--max-best-of)"
            );
            require!(self.is_sampling(), "`best_of` above 1 needs sampling, such as `do_sample`");
            require!(self.seed.is_none(), "`best_of` above 1 cannot have a `seed`");
            require!(!is_stream, "`best_of` above 1 is not supported when streaming");
        }
        Ok(())
    }

    /// Returns whether the request samples rather than decodes greedily, by LoRAX's rules.
    fn is_sampling(&self) -> bool {
        let has_best_of = self.best_of.is_some_and(|best_of| best_of > 1);
        let is_on = |value: f32| value != 1.0 || has_best_of;
        self.do_sample == Some(true)
            || self.temperature.is_some_and(|value| value != 0.0 && is_on(value))
            || self.top_k.is_some()
            || [self.top_p, self.typical_p].into_iter().flatten().any(is_on)
    }

    fn sampling_params(&self) -> SamplingParams {
        let unless_one = |value: Option<f32>| value.filter(|value| *value != 1.0);
        let temperature = self.temperature.filter(|value| *value != 0.0).unwrap_or(1.0);
        SamplingParams {
            temperature: if self.is_sampling() { temperature } else { 0.0 },
            top_k: self.top_k,
            top_p: unless_one(self.top_p),
            typical_p: unless_one(self.typical_p),
            repetition_penalty: unless_one(self.repetition_penalty),
            frequency_penalty: self.frequency_penalty.unwrap_or(0.0),
            presence_penalty: self.presence_penalty.unwrap_or(0.0),
            penalises_prompt: true,
            ..SamplingParams::default()
        }
    }
}
