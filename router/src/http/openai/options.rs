//! The request fields that completions and chat share.

use super::response::ResponseOptions;
use super::structured::StructuredOutputFields;
use crate::http::body::JsonBody;
use crate::http::selection::{EndUserFields, hub_token, select_adapter};
use lorabay_engine::{
    AdapterSelector, Engine, GenerateRequest, LogitBias, MergeRecipe, Prompt, StoppingCriteria,
    TokenizeOptions, UnsetSamplingParams,
};
use lorabay_text::StopStrings;
use lorabay_types::proto::logprobs_params::Mode;
use lorabay_types::proto::{LogprobsParams, SamplingParams};
use lorabay_types::{Error, ErrorKind, Result, require};
use serde::Deserialize;
use std::collections::HashMap;
use utoipa::ToSchema;

#[derive(Deserialize, ToSchema)]
#[schema(as = Target)]
pub struct AdapterFields {
    /// The adapter: a name, a directory, a Hub id or an S3 address. By default, the base model.
    model: Option<String>,
    /// `local`, `s3` or `hub`.
    adapter_source: Option<String>,
    /// A Hub token, for a private adapter.
    api_token: Option<String>,
    merged_adapters: Option<MergeRecipe>,
    /// A shorthand for a `linear` merge of these adapters.
    lora_adapters: Option<Vec<String>>,
    /// Orders the request among its tenant's others. A lower value runs sooner, and 0 is the default.
    priority: Option<i64>,
    #[serde(flatten)]
    end_user: EndUserFields,
}

impl AdapterFields {
    pub fn selector(self, engine: &Engine, body: &JsonBody) -> Result<AdapterSelector> {
        require!(
            self.merged_adapters.is_none() || self.lora_adapters.is_none(),
            "give `merged_adapters` or `lora_adapters`, not both"
        );
        let merge =
            self.lora_adapters.map(MergeRecipe::linear).transpose()?.or(self.merged_adapters);
        Ok(AdapterSelector {
            tenant: body.tenant.clone(),
            choice: select_adapter(engine, self.model, merge)?,
            source: self.adapter_source,
            hub_token: hub_token(engine, self.api_token, body),
            routing: self.end_user.routing(),
            priority: body.priority(self.priority),
            parsed_bytes: body.parsed_bytes,
        })
    }
}

/// The model's generation config gives the defaults of `temperature`, `top_k`, `top_p`, `min_p`
/// and `repetition_penalty`.
#[derive(Deserialize, ToSchema)]
#[schema(as = Options)]
pub struct GenerationFields {
    /// The number of sequences for each prompt.
    n: Option<usize>,
    /// 0 is greedy.
    temperature: Option<f32>,
    /// 0 and -1 switch it off.
    top_k: Option<i64>,
    top_p: Option<f32>,
    min_p: Option<f32>,
    typical_p: Option<f32>,
    repetition_penalty: Option<f32>,
    frequency_penalty: Option<f32>,
    presence_penalty: Option<f32>,
    /// Maps token ids to the values that are added to their logits.
    logit_bias: Option<HashMap<String, f32>>,
    allowed_token_ids: Option<Vec<u32>>,
    seed: Option<i64>,
    stop: Option<Stop>,
    stop_token_ids: Option<Vec<u32>>,
    include_stop_str_in_output: Option<bool>,
    ignore_eos: Option<bool>,
    /// LoRAX's name for `ignore_eos`.
    ignore_eos_token: Option<bool>,
    /// The output does not stop before it has this many tokens.
    min_tokens: Option<u32>,
    skip_special_tokens: Option<bool>,
    add_special_tokens: Option<bool>,
    /// Keeps only this many of the prompt's last tokens. -1 keeps as many as fit.
    truncate_prompt_tokens: Option<i64>,
    /// Returns the prompt's logprobs, with this many top logprobs. It cannot be used with `stream`.
    prompt_logprobs: Option<u32>,
    return_token_ids: Option<bool>,
    /// Shows each token in the logprobs as `token_id:123`.
    return_tokens_as_token_ids: Option<bool>,
    /// Only requests with equal salts share cached prefixes.
    cache_salt: Option<String>,
    stream: Option<bool>,
    stream_options: Option<StreamOptions>,
}

#[derive(Deserialize, ToSchema)]
#[serde(untagged, expecting = "expected a string or a list of strings")]
enum Stop {
    One(String),
    Many(Vec<String>),
}

#[derive(Default, Deserialize, ToSchema)]
struct StreamOptions {
    /// Adds a last chunk that has the usage and no choices.
    include_usage: Option<bool>,
    /// With `include_usage`, every chunk has the usage so far.
    continuous_usage_stats: Option<bool>,
}

#[derive(Deserialize, ToSchema)]
#[schema(as = Shared)]
pub struct CommonGenerationFields {
    #[serde(flatten)]
    adapter_fields: AdapterFields,
    #[serde(flatten)]
    options: GenerationFields,
    #[serde(flatten)]
    structured_output: StructuredOutputFields,
}

/// The parameters whose fields differ between the routes.
pub struct RouteParams {
    pub prompts: Vec<Prompt>,
    pub max_tokens: Option<usize>,
    /// The number of top logprobs for each token, or `None` for no logprobs at all.
    pub logprobs: Option<u32>,
    /// Whether the response has token ids and no text.
    pub returns_only_ids: bool,
}

impl CommonGenerationFields {
    /// Finds the flattened field that made a request fail to deserialize, if it is among these.
    pub fn error_in(body: &JsonBody) -> Option<Error> {
        body.error_in::<AdapterFields>()
            .or_else(|| body.error_in::<GenerationFields>())
            .or_else(|| body.error_in::<StructuredOutputFields>())
    }

    pub fn translate(
        self,
        engine: &Engine,
        body: JsonBody,
        params: RouteParams,
    ) -> Result<(GenerateRequest, ResponseOptions)> {
        let options = self.options;
        let selector = self.adapter_fields.selector(engine, &body)?;
        let n = options.n.unwrap_or(1);
        let is_stream = options.stream == Some(true);
        let limits = &engine.config().limits;
        require!(
            (1..=limits.max_n).contains(&n),
            "`n` must be from 1 to {} (--max-n)",
            limits.max_n
        );
        require!(
            is_stream || options.stream_options.is_none(),
            "`stream_options` needs `stream: true`"
        );
        require!(
            !is_stream || options.prompt_logprobs.is_none(),
            "`prompt_logprobs` is not supported when streaming"
        );
        let sampling_params = options.sampling_params()?;
        let unset = options.unset_params();
        let logit_bias = options.logit_bias()?;
        let truncate = options.truncation(engine, params.max_tokens)?;
        let stream_options = options.stream_options.unwrap_or_default();
        let include_usage_chunk = stream_options.include_usage == Some(true);
        let tokens_as_ids = options.return_tokens_as_token_ids == Some(true);
        let logprobs_mode = engine
            .config()
            .generation
            .logprobs_mode
            .output(tokens_as_ids || params.returns_only_ids);
        let response_options = ResponseOptions {
            n,
            has_prediction: false,
            tokens_as_ids,
            request_id: body.request_id,
            model: selector
                .choice
                .id()
                .unwrap_or_else(|| engine.config().served_model_name.clone()),
            is_stream,
            include_usage_chunk,
            usage_in_every_chunk: include_usage_chunk
                && stream_options.continuous_usage_stats == Some(true),
            prompt_logprobs: options.prompt_logprobs,
            token_ids: options.return_token_ids == Some(true),
        };
        let stop_strings = match options.stop {
            None => Vec::new(),
            Some(Stop::One(stop)) => vec![stop],
            Some(Stop::Many(stop_strings)) => stop_strings,
        };
        // A chat template writes the special tokens itself.
        let is_chat = matches!(params.prompts[..], [Prompt::Chat(_)]);
        let request = GenerateRequest {
            selector,
            prompts: params.prompts,
            tokenize_options: TokenizeOptions {
                add_special_tokens: options.add_special_tokens.unwrap_or(!is_chat),
                truncate,
            },
            n,
            seed: options.seed.map(i64::cast_unsigned),
            max_new_tokens: params.max_tokens,
            clamp_max_new_tokens: false,
            is_prompt_only: false,
            stopping: StoppingCriteria {
                ignore_eos: options.ignore_eos.or(options.ignore_eos_token) == Some(true),
                stop_strings: StopStrings::new(
                    stop_strings,
                    options.include_stop_str_in_output == Some(true),
                    limits.max_openai_stop_sequences(),
                )?,
                stop_token_ids: options.stop_token_ids.unwrap_or_default(),
                max_reasoning_tokens: None,
            },
            skip_special_tokens: options.skip_special_tokens != Some(false),
            sampling_params,
            unset,
            logit_bias,
            prediction: String::new(),
            logprobs_params: LogprobsParams {
                mode: if params.logprobs.is_some() { logprobs_mode } else { Mode::None }.into(),
                prompt_logprobs: options.prompt_logprobs.is_some(),
                num_top_logprobs: params.logprobs.max(options.prompt_logprobs).unwrap_or(0),
                returns_sampling_mask: false,
            },
            grammar: self.structured_output.grammar(limits)?,
            cache_salt: options.cache_salt.map(Into::into),
            stream: is_stream,
        };
        Ok((request, response_options))
    }
}

impl GenerationFields {
    /// Returns the parameters that the request sets, with neutral values for the others. The engine
    /// replaces those with the generation config's defaults.
    fn sampling_params(&self) -> Result<SamplingParams> {
        let unless_one = |value: Option<f32>| value.filter(|value| *value != 1.0);
        let top_k = self.top_k.unwrap_or(0);
        require!(top_k >= -1, "`top_k` must be above 0, or 0 or -1 for off");
        Ok(SamplingParams {
            temperature: self.temperature.unwrap_or(1.0),
            top_k: (top_k > 0).then(|| top_k.try_into().unwrap_or(u32::MAX)),
            top_p: unless_one(self.top_p),
            min_p: self.min_p,
            typical_p: unless_one(self.typical_p),
            repetition_penalty: unless_one(self.repetition_penalty),
            frequency_penalty: self.frequency_penalty.unwrap_or(0.0),
            presence_penalty: self.presence_penalty.unwrap_or(0.0),
            min_tokens: self.min_tokens.unwrap_or(0),
            ..SamplingParams::default()
        })
    }

    fn unset_params(&self) -> UnsetSamplingParams {
        UnsetSamplingParams {
            temperature: self.temperature.is_none(),
            top_k: self.top_k.is_none(),
            top_p: self.top_p.is_none(),
            min_p: self.min_p.is_none(),
            typical_p: self.typical_p.is_none(),
            repetition_penalty: self.repetition_penalty.is_none(),
            frequency_penalty: self.frequency_penalty.is_none(),
            presence_penalty: self.presence_penalty.is_none(),
        }
    }

    fn logit_bias(&self) -> Result<LogitBias> {
        require!(
            self.allowed_token_ids.as_ref().is_none_or(|ids| !ids.is_empty()),
            "`allowed_token_ids` cannot be empty"
        );
        let biases =
            self.logit_bias.iter().flatten().map(|(id, bias)| Some((id.parse().ok()?, *bias)));
        let not_ids =
            || ErrorKind::InvalidRequest.error("the keys of `logit_bias` must be token ids");
        Ok(LogitBias {
            biases: biases.collect::<Option<_>>().ok_or_else(not_ids)?,
            allowed_token_ids: self.allowed_token_ids.clone().unwrap_or_default(),
        })
    }

    fn truncation(&self, engine: &Engine, max_tokens: Option<usize>) -> Result<Option<usize>> {
        let available =
            (engine.info().shard.max_total_tokens as usize).saturating_sub(max_tokens.unwrap_or(1));
        match self.truncate_prompt_tokens {
            None => Ok(None),
            Some(-1) => Ok(Some(available.clamp(1, engine.info().max_input_length))),
            Some(kept @ 1..) => Ok(Some(kept as usize)),
            Some(_) => Err(ErrorKind::InvalidRequest
                .error("`truncate_prompt_tokens` must be -1, or at least 1")),
        }
    }
}
