//! `/v1/rerank` and `/score`. A classifier of one label reads each pair together. An embedder
//! scores it by the similarity of its two texts' embeddings.

use super::{Begun, Envelope, List, Shared};
use crate::http::body::Body;
use crate::http::errors::OpenAiError;
use axum::extract::State;
use axum::response::Response;
use lorabay_engine::{Engine, PoolingInput, PoolingOutput, activate, finish_embedding, similarity};
use lorabay_types::proto::Classifier;
use lorabay_types::{ErrorKind, Result, require};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use std::sync::Arc;
use utoipa::ToSchema;

type Reply = std::result::Result<Response, OpenAiError>;

/// sentence-transformers' names for their prompts.
const QUERY: [&str; 1] = ["query"];
const DOCUMENT: [&str; 3] = ["document", "passage", "corpus"];
/// The template's variable for a request's instruction, as in vLLM.
const INSTRUCTION: &str = "instruction";

/// How both routes score a pair.
#[derive(Deserialize, ToSchema)]
struct Scoring {
    /// If false, a classifier gives its logit.
    use_activation: Option<bool>,
    /// The task to judge by, for a model whose texts go through its chat template.
    instruction: Option<String>,
    /// SGLang's name for `instruction`.
    instruct: Option<String>,
    /// More variables for that template.
    #[schema(value_type = Option<Object>)]
    chat_template_kwargs: Option<Map<String, Value>>,
}

/// There is one query, or one for each document.
struct Pairs {
    queries: Vec<String>,
    documents: Vec<String>,
}

#[derive(Deserialize, ToSchema)]
#[schema(example = json!({"query": "Where is Paris?", "documents": ["In France", "At noon"]}))]
struct RerankRequest {
    query: String,
    documents: Vec<Document>,
    /// 0 is all.
    top_n: Option<usize>,
    /// True by default.
    return_documents: Option<bool>,
    #[serde(flatten)]
    scoring: Scoring,
    #[serde(flatten)]
    shared: Shared,
}

#[derive(Deserialize, Serialize, ToSchema)]
#[serde(untagged, expecting = "expected a string, or an object with `text`")]
enum Document {
    Text(String),
    Object { text: String },
}

#[derive(Serialize, ToSchema)]
struct Reranked {
    #[serde(flatten)]
    envelope: Envelope,
    /// The best first.
    results: Vec<Ranked>,
}

#[derive(Serialize, ToSchema)]
struct Ranked {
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
    scoring: Scoring,
    #[serde(flatten)]
    shared: Shared,
}

#[derive(Deserialize, ToSchema)]
#[serde(untagged, expecting = "expected a string or a list of strings")]
enum OneOrMany {
    One(String),
    Many(Vec<String>),
}

#[derive(Serialize, ToSchema)]
struct Score {
    index: usize,
    object: &'static str,
    score: f32,
}

/// Orders documents by their relevance to a query. Also at /rerank and /v2/rerank.
#[utoipa::path(post, path = "/v1/rerank", tag = "Pooling", request_body = RerankRequest,
    responses((status = 200, body = Reranked), (status = "4XX", body = OpenAiError), (status = "5XX", body = OpenAiError)))]
pub async fn rerank(State(engine): State<Arc<Engine>>, body: Body) -> Reply {
    Shared::check(&body).and(body.check::<Scoring>())?;
    let RerankRequest { query, documents, top_n, return_documents, scoring, shared } =
        body.parse()?;
    let texts = |(Document::Text(text) | Document::Object { text })| text;
    let documents = Vec::from_iter(documents.into_iter().map(texts));
    let begun = shared.begin(&engine, body, documents.len(), "rerank").await?;
    let pairs = Pairs { queries: vec![query], documents: documents.clone() };
    let reply = scored(&engine, begun, pairs, scoring, move |envelope, scores| {
        let ranked = |(index, (text, relevance_score))| {
            let document = (return_documents != Some(false)).then_some(Document::Object { text });
            Ranked { index, document, relevance_score }
        };
        let mut results = Vec::from_iter(documents.into_iter().zip(scores).enumerate().map(ranked));
        results.sort_by(|a, b| b.relevance_score.total_cmp(&a.relevance_score));
        results.truncate(top_n.filter(|count| *count > 0).unwrap_or(usize::MAX));
        Reranked { envelope, results }
    });
    Ok(reply.await?)
}

/// Scores pairs of texts. Also at /v1/score.
#[utoipa::path(post, path = "/score", tag = "Pooling", request_body = ScoreRequest,
    responses((status = 200, body = List<Score>), (status = "4XX", body = OpenAiError), (status = "5XX", body = OpenAiError)))]
pub async fn score(State(engine): State<Arc<Engine>>, body: Body) -> Reply {
    Shared::check(&body).and(body.check::<Scoring>())?;
    let ScoreRequest { text_1, text_2, scoring, shared } = body.parse()?;
    let [queries, documents] = [text_1, text_2].map(|texts| match texts {
        OneOrMany::One(text) => vec![text],
        OneOrMany::Many(texts) => texts,
    });
    let (ones, others) = (queries.len(), documents.len());
    require!(
        ones == 1 || ones == others,
        "`text_1` has {ones} texts, but needs one or as many as `text_2`, which has {others}"
    );
    let begun = shared.begin(&engine, body, others, "score").await?;
    let reply =
        scored(&engine, begun, Pairs { queries, documents }, scoring, |envelope, scores| {
            let each = |(index, score)| Score { index, object: "score", score };
            List { envelope, data: scores.into_iter().enumerate().map(each).collect() }
        });
    Ok(reply.await?)
}

/// Scores each pair, and answers with what `build` makes of the scores.
async fn scored<T: Serialize>(
    engine: &Engine,
    mut begun: Begun,
    pairs: Pairs,
    scoring: Scoring,
    build: impl FnOnce(Envelope, Vec<f32>) -> T + Send + 'static,
) -> Result<Response> {
    let activates = scoring.use_activation != Some(false);
    if let Ok(classifier) = begun.pooling.classifier() {
        let prompt = query_prompt(engine, &mut begun, scoring, &[]).await?;
        return classify_pairs(engine, begun, pairs, prompt, (classifier, activates), build).await;
    }
    begun.pooling.embedder()?;
    begun.pooling.set_query_count(pairs.queries.len());
    let prompt = query_prompt(engine, &mut begun, scoring, &QUERY).await?;
    compare_embeddings(engine, begun, pairs, prompt, build).await
}

/// Hands the request's variables to the template, and returns the prompt that precedes a query.
///
/// vLLM's templates read an instruction from a variable, and those of sentence-transformers from
/// the system message. So an instruction that the template would leave out becomes the prompt.
async fn query_prompt(
    engine: &Engine,
    begun: &mut Begun,
    scoring: Scoring,
    usual_names: &[&str],
) -> Result<Arc<str>> {
    let prompt = begun.pooling.prompt(begun.prompt_name.as_deref(), usual_names)?;
    let mut variables = scoring.chat_template_kwargs.unwrap_or_default();
    let field = if variables.is_empty() { INSTRUCTION } else { "chat_template_kwargs" };
    if let Some(given) = scoring.instruction.or(scoring.instruct).filter(|text| !text.is_empty()) {
        variables.entry(INSTRUCTION).or_insert(given.into());
    }
    let instruction = variables.get(INSTRUCTION).filter(|value| !value.is_null()).cloned();
    begun.pooling.set_template_variables(field, variables)?;
    let Some(instruction) = instruction else { return Ok(prompt) };
    if begun.pooling.template_writes(engine, INSTRUCTION, &prompt).await? {
        return Ok(prompt);
    }
    require!(
        begun.prompt_name.is_none(),
        "give `instruction` or `prompt_name`, since both would be this template's system message"
    );
    let text = instruction.as_str().map(Arc::from);
    text.ok_or_else(|| ErrorKind::InvalidRequest.error("`instruction` must be a string"))
}

/// Has a cross-encoder read each pair.
async fn classify_pairs<T: Serialize>(
    engine: &Engine,
    begun: Begun,
    pairs: Pairs,
    prompt: Arc<str>,
    (classifier, activates): (Classifier, bool),
    build: impl FnOnce(Envelope, Vec<f32>) -> T + Send + 'static,
) -> Result<Response> {
    if classifier.labels.len() != 1 || classifier.is_per_token {
        return Err(begun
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
        if activates {
            activate(classifier.activation(), &mut output.values);
        }
        output.values
    };
    let reply = begun.answer(engine, inputs, |envelope, outputs| {
        build(envelope, outputs.into_iter().flat_map(score).collect())
    });
    reply.await
}

/// Embeds each text alone, and scores each pair by the embedder's similarity function.
async fn compare_embeddings<T: Serialize>(
    engine: &Engine,
    begun: Begun,
    pairs: Pairs,
    query_prompt: Arc<str>,
    build: impl FnOnce(Envelope, Vec<f32>) -> T + Send + 'static,
) -> Result<Response> {
    let embedder = begun.pooling.embedder()?;
    let document_prompt = begun.pooling.prompt(None, &DOCUMENT)?;
    let query_count = pairs.queries.len();
    let input = |prompt: &Arc<str>, text: String| PoolingInput::Text {
        prompt: prompt.clone(),
        first: text.into(),
        second: None,
    };
    let queries = pairs.queries.into_iter().map(|text| input(&query_prompt, text));
    let documents = pairs.documents.into_iter().map(|text| input(&document_prompt, text));
    let inputs = queries.chain(documents).collect();
    let reply = begun.answer(engine, inputs, move |envelope, mut outputs| {
        outputs.iter_mut().for_each(|output| finish_embedding(&embedder, &mut output.values));
        let (queries, documents) = outputs.split_at(query_count);
        let score = |(query, document): (&PoolingOutput, &PoolingOutput)| {
            similarity(embedder.similarity(), &query.values, &document.values)
        };
        build(envelope, queries.iter().cycle().zip(documents).map(score).collect())
    });
    reply.await
}
