//! JetStream's `Orchestrator` service, which generates text.

use super::proto::decode_request::Content;
use super::proto::decode_response;
use super::proto::decode_response::StreamContent;
use super::proto::decode_response::stream_content::Sample;
use super::proto::orchestrator_server::Orchestrator;
use super::proto::{DecodeRequest, DecodeResponse, HealthCheckRequest, HealthCheckResponse};
use super::{JetStream, caller};
use crate::http::priority::header_priority;
use crate::http::read_ahead::read_ahead;
use crate::http::selection::select_adapter;
use futures_util::stream::{self, BoxStream, StreamExt};
use lorabay_engine::{AdapterSelector, Delta, Engine, GenerateRequest, Prompt, TokenizeOptions};
use lorabay_types::proto::SamplingParams;
use lorabay_types::{Caller, ErrorKind, Priority, Result, require};
use tonic::{Request, Response, Status};

type GrpcResult<T> = std::result::Result<T, Status>;

#[tonic::async_trait]
impl Orchestrator for JetStream {
    type DecodeStream = BoxStream<'static, GrpcResult<DecodeResponse>>;

    async fn decode(
        &self,
        request: Request<DecodeRequest>,
    ) -> GrpcResult<Response<Self::DecodeStream>> {
        let engine = &self.engine;
        let priority = header_priority(request.metadata().as_ref())?.unwrap_or_default();
        let request = translate(engine, caller(&request), priority, request.into_inner())?;
        let has_text = matches!(request.prompts[..], [Prompt::Text(_)]);
        let generation = engine.generate(request).await?;
        let num_sequences = generation.n;
        let memory = engine.reserve_memory(generation.requester);
        let deltas = stream::unfold(generation, async |mut generation| {
            Some((generation.next().await?, generation))
        });
        let deltas = read_ahead(
            deltas,
            buffered_size,
            engine.config().limits.max_unread_size,
            memory,
            |error| vec![Err(error)],
        );
        let responses = deltas.map(move |next| {
            let (index, delta) = next?;
            Ok(response(index, num_sequences, delta, has_text))
        });
        Ok(Response::new(responses.boxed()))
    }

    async fn health_check(
        &self,
        _: Request<HealthCheckRequest>,
    ) -> GrpcResult<Response<HealthCheckResponse>> {
        let is_live = self.engine.health().await.is_ok();
        Ok(Response::new(HealthCheckResponse { is_live }))
    }
}

fn translate(
    engine: &Engine,
    caller: Caller,
    priority: Priority,
    request: DecodeRequest,
) -> Result<GenerateRequest> {
    // This pattern has no `..`, so that a new field of the message must be handled here.
    let DecodeRequest {
        session_cache,
        max_tokens,
        content,
        metadata: _,
        num_samples,
        lora_adapter_id,
        has_bos,
    } = request;
    require!(session_cache.is_empty(), "`session_cache` is not supported; send the whole prompt");
    let max_n = engine.config().limits.max_n;
    require!(max_tokens >= 0, "`max_tokens` cannot be negative");
    require!(
        usize::try_from(num_samples).is_ok_and(|n| n <= max_n),
        "`num_samples` must be from 0 to {max_n} (--max-n)"
    );
    let prompt = match content {
        Some(Content::TextContent(content)) => Prompt::Text(content.text),
        Some(Content::TokenContent(content)) => {
            require!(content.token_ids.iter().all(|id| *id >= 0), "a token id is negative");
            let mut ids = if has_bos { Vec::new() } else { leading_special_tokens(engine)? };
            ids.extend(content.token_ids.into_iter().map(i32::cast_unsigned));
            Prompt::Tokens(ids)
        }
        None => {
            return Err(ErrorKind::InvalidRequest.error("set `text_content` or `token_content`"));
        }
    };
    Ok(GenerateRequest {
        selector: AdapterSelector {
            tenant: caller.tenant,
            choice: select_adapter(engine, Some(lora_adapter_id), None)?,
            priority,
            ..AdapterSelector::default()
        },
        prompts: vec![prompt],
        tokenize_options: TokenizeOptions { add_special_tokens: !has_bos, truncate: None },
        n: num_samples.max(1) as usize,
        max_new_tokens: (max_tokens > 0).then_some(max_tokens as usize),
        clamp_max_new_tokens: true,
        skip_special_tokens: true,
        // A request has no sampling parameters, and several greedy sequences would be identical.
        sampling_params: SamplingParams {
            temperature: f32::from(num_samples > 1),
            ..SamplingParams::default()
        },
        stream: true,
        ..GenerateRequest::default()
    })
}

/// Returns the special tokens that the tokenizer puts before any text, such as BOS.
fn leading_special_tokens(engine: &Engine) -> Result<Vec<u32>> {
    let tokens = engine.info().text_processor.tokenizer.encode_fast("a", true);
    let tokens = tokens.map_err(|error| ErrorKind::Internal.error(error))?;
    let num_leading =
        tokens.get_special_tokens_mask().iter().take_while(|mask| **mask == 1).count();
    Ok(tokens.get_ids()[..num_leading].to_vec())
}

/// Estimates the memory of a buffered delta, which holds its text twice: there and in its token.
fn buffered_size(next: &Result<(usize, Delta)>) -> usize {
    size_of_val(next) + next.as_ref().map_or(0, |(_, delta)| 2 * delta.text.len())
}

fn response(index: usize, num_sequences: usize, delta: Delta, has_text: bool) -> DecodeResponse {
    let mut samples = vec![Sample::default(); num_sequences];
    samples[index] = Sample {
        text: if has_text { delta.text } else { String::new() },
        token_ids: vec![delta.token.id.cast_signed()],
    };
    let content = decode_response::Content::StreamContent(StreamContent { samples });
    DecodeResponse { content: Some(content) }
}
