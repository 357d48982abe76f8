//! `/v1/rerank` and `/score`. A cross-encoder, which is a classifier with one label, scores each
//! pair directly. An embedding model scores it by the similarity of its two embeddings.

use crate::http::body::RawBody;
use crate::http::errors::OpenAiError;
use crate::http::pooling::{
    CommonPoolingFields, ListResponse, ParsedPooling, ResolvedPooling, ResponseMetadata,
};
use axum::extract::State;
use axum::response::Response;
use lorabay_engine::{Engine, PoolingInput, PoolingOutput, activate, finish_embedding, similarity};
use lorabay_types::proto::Classifier;
use lorabay_types::{ErrorKind, Result, require};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use std::sync::Arc;
use utoipa::ToSchema;

type HandlerResult = std::result::Result<Response, OpenAiError>;

/// sentence-transformers' names for their prompts.
const QUERY_PROMPT_NAMES: [&str; 1] = ["query"];
const DOCUMENT_PROMPT_NAMES: [&str; 3] = ["document", "passage", "corpus"];
/// The template's variable for a request's instruction, as in vLLM.
const INSTRUCTION: &str = "instruction";

/// The fields that control how both routes score a pair.
#[derive(Deserialize, ToSchema)]
#[schema(as = Scoring)]
struct ScoringFields {
    /// If false, a classifier gives its logit.
    use_activation: Option<bool>,
    /// Describes the ranking task, for a model whose texts go through its chat template.
    instruction: Option<String>,
    /// SGLang's name for `instruction`.
    instruct: Option<String>,
    /// More variables for that template.
    #[schema(value_type = Option<Object>)]
    chat_template_kwargs: Option<Map<String, Value>>,
}

/// The texts to score. There is one query, or one for each document.
struct Pairs {
    queries: Vec<String>,
    documents: Vec<String>,
}

#[derive(Deserialize, ToSchema)]
#[schema(example = json!({"query": "Where is Paris?", "documents": ["In France", "At noon"]}))]
struct RerankRequest {
    query: String,
    documents: Vec<Document>,
    /// The number of results to return. 0 returns all.
    top_n: Option<usize>,
    /// True by default.
    return_documents: Option<bool>,
    #[serde(flatten)]
    scoring: ScoringFields,
    #[serde(flatten)]
    common: CommonPoolingFields,
}

#[derive(Deserialize, Serialize, ToSchema)]
#[serde(untagged, expecting = "expected a string, or an object with `text`")]
enum Document {
    Text(String),
    Object { text: String },
}

#[derive(Serialize, ToSchema)]
#[schema(as = Reranked)]
struct RerankResponse {
    #[serde(flatten)]
    metadata: ResponseMetadata,
    /// Sorted by descending relevance.
    results: Vec<RerankResult>,
}

#[derive(Serialize, ToSchema)]
#[schema(as = Ranked)]
struct RerankResult {
    index: usize,
    #[serde(skip_serializing_if = "Option::is_none")]
    document: Option<Document>,
    relevance_score: f32,
}

#[derive(Deserialize, ToSchema)]
#[schema(example = json!({"text_1": "Where is Paris?", "text_2": ["In France", "At noon"]}))]
struct ScoreRequest {
    /// One text, or one for each of `text_2`. Also named `queries` or `data_1`.
    #[serde(alias = "queries", alias = "data_1")]
    text_1: OneOrMany,
    /// Also named `documents`, `items` or `data_2`.
    #[serde(alias = "documents", alias = "items", alias = "data_2")]
    text_2: OneOrMany,
    #[serde(flatten)]
    scoring: ScoringFields,
    #[serde(flatten)]
    common: CommonPoolingFields,
}

#[derive(Deserialize, ToSchema)]
#[serde(untagged, expecting = "expected a string or a list of strings")]
enum OneOrMany {
    One(String),
    Many(Vec<String>),
}

impl OneOrMany {
    fn into_vec(self) -> Vec<String> {
        match self {
            Self::One(text) => vec![text],
            Self::Many(texts) => texts,
        }
    }
}

#[derive(Serialize, ToSchema)]
struct Score {
    index: usize,
    object: &'static str,
    score: f32,
}

struct ParsedRerank {
    pooling: ParsedPooling,
    pairs: Pairs,
    scoring: ScoringFields,
    top_n: usize,
    return_documents: bool,
}

/// Orders documents by their relevance to a query. Also at /rerank and /v2/rerank.
#[utoipa::path(post, path = "/v1/rerank", tag = "Pooling", request_body = RerankRequest,
    responses((status = 200, body = RerankResponse), (status = "4XX", body = OpenAiError), (status = "5XX", body = OpenAiError)))]
pub async fn rerank(State(engine): State<Arc<Engine>>, body: RawBody) -> HandlerResult {
    let parsed = body.parse(|engine, body| -> Result<_> {
        let RerankRequest { query, documents, top_n, return_documents, scoring, common } =
            body.deserialize().map_err(|error| {
                CommonPoolingFields::error_in::<ScoringFields>(&body).unwrap_or(error)
            })?;
        let text = |(Document::Text(text) | Document::Object { text })| text;
        let documents = documents.into_iter().map(text).collect();
        let pairs = Pairs { queries: vec![query], documents };
        Ok(ParsedRerank {
            pooling: common.translate(engine, &body, "rerank")?,
            pairs,
            scoring,
            top_n: top_n.filter(|count| *count > 0).unwrap_or(usize::MAX),
            return_documents: return_documents != Some(false),
        })
    });
    let ParsedRerank { pooling, pairs, scoring, top_n, return_documents } = parsed.await?;
    let resolved = pooling.resolve(&engine, pairs.documents.len()).await?;
    let documents = pairs.documents.clone();
    let response = score_pairs(&engine, resolved, pairs, scoring, move |metadata, scores| {
        let ranked = |(index, (text, relevance_score))| {
            let document = return_documents.then_some(Document::Object { text });
            RerankResult { index, document, relevance_score }
        };
        let mut results = Vec::from_iter(documents.into_iter().zip(scores).enumerate().map(ranked));
        results.sort_by(|a, b| b.relevance_score.total_cmp(&a.relevance_score));
        results.truncate(top_n);
        RerankResponse { metadata, results }
    });
    Ok(response.await?)
}

/// Scores pairs of texts. Also at /v1/score.
#[utoipa::path(post, path = "/score", tag = "Pooling", request_body = ScoreRequest,
    responses((status = 200, body = ListResponse<Score>), (status = "4XX", body = OpenAiError), (status = "5XX", body = OpenAiError)))]
pub async fn score(State(engine): State<Arc<Engine>>, body: RawBody) -> HandlerResult {
    let parsed = body.parse(|engine, body| -> Result<_> {
        let ScoreRequest { text_1, text_2, scoring, common } = body
            .deserialize()
            .map_err(|error| CommonPoolingFields::error_in::<ScoringFields>(&body).unwrap_or(error))?;
        let pairs = Pairs { queries: text_1.into_vec(), documents: text_2.into_vec() };
        let num_queries = pairs.queries.len();
        let num_documents = pairs.documents.len();
        require!(
            num_queries == 1 || num_queries == num_documents,
            "`text_1` has {num_queries} texts, but needs one or as many as `text_2`, which has {num_documents}"
        );
        Ok((common.translate(engine, &body, "score")?, pairs, scoring))
    });
    let (request, pairs, scoring) = parsed.await?;
    let resolved = request.resolve(&engine, pairs.documents.len()).await?;
    let response = score_pairs(&engine, resolved, pairs, scoring, |metadata, scores| {
        let to_score = |(index, score)| Score { index, object: "score", score };
        ListResponse { metadata, data: scores.into_iter().enumerate().map(to_score).collect() }
    });
    Ok(response.await?)
}

/// Scores each pair, and responds with what `build` makes of the scores.
async fn score_pairs<T: Serialize>(
    engine: &Engine,
    mut resolved: ResolvedPooling,
    pairs: Pairs,
    scoring: ScoringFields,
    build: impl FnOnce(ResponseMetadata, Vec<f32>) -> T + Send + 'static,
) -> Result<Response> {
    let use_activation = scoring.use_activation != Some(false);
    if let Ok(classifier) = resolved.pooling.classifier() {
        let prompt = query_prompt(&mut resolved, scoring, &[]).await?;
        return classify_pairs(engine, resolved, pairs, prompt, classifier, use_activation, build)
            .await;
    }
    resolved.pooling.embedder()?;
    resolved.pooling.set_query_count(pairs.queries.len());
    let prompt = query_prompt(&mut resolved, scoring, &QUERY_PROMPT_NAMES).await?;
    compare_embeddings(engine, resolved, pairs, prompt, build).await
}

/// Hands the request's variables to the template, and returns the prompt that precedes a query.
///
/// vLLM's templates read an instruction from a variable, and those of sentence-transformers from
/// the system message. So an instruction that the template would leave out becomes the prompt.
async fn query_prompt(
    resolved: &mut ResolvedPooling,
    scoring: ScoringFields,
    fallback_names: &[&str],
) -> Result<Arc<str>> {
    let prompt = resolved.pooling.prompt(resolved.prompt_name.as_deref(), fallback_names)?;
    let mut variables = scoring.chat_template_kwargs.unwrap_or_default();
    let field = if variables.is_empty() { INSTRUCTION } else { "chat_template_kwargs" };
    if let Some(instruction) =
        scoring.instruction.or(scoring.instruct).filter(|text| !text.is_empty())
    {
        variables.entry(INSTRUCTION).or_insert(instruction.into());
    }
    let instruction = variables.get(INSTRUCTION).filter(|value| !value.is_null()).cloned();
    resolved.pooling.set_template_variables(field, variables)?;
    let Some(instruction) = instruction else { return Ok(prompt) };
    if resolved.pooling.template_writes(INSTRUCTION, &prompt).await? {
        return Ok(prompt);
    }
    require!(
        resolved.prompt_name.is_none(),
        "give `instruction` or `prompt_name`, since both would be this template's system message"
    );
    let text = instruction.as_str().map(Arc::from);
    text.ok_or_else(|| ErrorKind::InvalidRequest.error("`instruction` must be a string"))
}

/// Scores each pair with a cross-encoder.
async fn classify_pairs<T: Serialize>(
    engine: &Engine,
    resolved: ResolvedPooling,
    pairs: Pairs,
    prompt: Arc<str>,
    classifier: Classifier,
    use_activation: bool,
    build: impl FnOnce(ResponseMetadata, Vec<f32>) -> T + Send + 'static,
) -> Result<Response> {
    if classifier.labels.len() != 1 || classifier.is_per_token {
        return Err(resolved
            .pooling
            .unsupported("gives no score, which is one label for a whole pair"));
    }
    let queries = Vec::from_iter(pairs.queries.into_iter().map(Arc::<str>::from));
    let pair = |(first, second)| PoolingInput::Text {
        prompt: prompt.clone(),
        first,
        second: Some(second),
    };
    let inputs = queries.into_iter().cycle().zip(pairs.documents).map(pair).collect();
    let score = move |mut output: PoolingOutput| {
        if use_activation {
            activate(classifier.activation(), &mut output.values);
        }
        output.values
    };
    let response = resolved.run_and_respond(engine, inputs, |metadata, outputs| {
        build(metadata, outputs.into_iter().flat_map(score).collect())
    });
    response.await
}

/// Embeds each text alone, and scores each pair by the embedder's similarity function.
async fn compare_embeddings<T: Serialize>(
    engine: &Engine,
    resolved: ResolvedPooling,
    pairs: Pairs,
    query_prompt: Arc<str>,
    build: impl FnOnce(ResponseMetadata, Vec<f32>) -> T + Send + 'static,
) -> Result<Response> {
    let embedder = resolved.pooling.embedder()?;
    let document_prompt = resolved.pooling.prompt(None, &DOCUMENT_PROMPT_NAMES)?;
    let query_count = pairs.queries.len();
    let input = |prompt: &Arc<str>, text: String| PoolingInput::Text {
        prompt: prompt.clone(),
        first: text.into(),
        second: None,
    };
    let queries = pairs.queries.into_iter().map(|text| input(&query_prompt, text));
    let documents = pairs.documents.into_iter().map(|text| input(&document_prompt, text));
    let inputs = queries.chain(documents).collect();
    let response = resolved.run_and_respond(engine, inputs, move |metadata, mut outputs| {
        outputs.iter_mut().for_each(|output| finish_embedding(&embedder, &mut output.values));
        let (queries, documents) = outputs.split_at(query_count);
        let score = |(query, document): (&PoolingOutput, &PoolingOutput)| {
            similarity(embedder.similarity(), &query.values, &document.values)
        };
        build(metadata, queries.iter().cycle().zip(documents).map(score).collect())
    });
    response.await
}
