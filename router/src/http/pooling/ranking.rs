//! `/v1/rerank` and `/score`. A classifier of one label reads each pair together. An embedder
//! scores it by the cosine of its two texts.

use super::{Begun, Envelope, List, Shared, text, with_prompt};
use crate::App;
use crate::error::{Result, require};
use crate::http::body::Body;
use crate::http::errors::OpenAiError;
use crate::pooling::values::{activate, cosine};
use crate::pooling::{Input, Output};
use axum::extract::State;
use axum::response::Response;
use serde::{Deserialize, Serialize};
use std::sync::Arc;
use utoipa::ToSchema;

type Reply = std::result::Result<Response, OpenAiError>;

/// sentence-transformers' names for their prompts.
const QUERY: [&str; 1] = ["query"];
const DOCUMENT: [&str; 3] = ["document", "passage", "corpus"];

#[derive(Deserialize, ToSchema)]
#[schema(example = json!({"query": "Where is Paris?", "documents": ["In France", "At noon"]}))]
struct RerankRequest {
    query: String,
    documents: Vec<Document>,
    /// 0 is all.
    top_n: Option<usize>,
    /// True by default.
    return_documents: Option<bool>,
    /// If false, a classifier gives its logit.
    use_activation: Option<bool>,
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
    /// If false, a classifier gives its logit.
    use_activation: Option<bool>,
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
pub async fn rerank(State(app): State<Arc<App>>, body: Body) -> Reply {
    Shared::check(&body)?;
    let RerankRequest { query, documents, top_n, return_documents, use_activation, shared } =
        body.parse()?;
    let texts = |(Document::Text(text) | Document::Object { text })| text;
    let documents = Vec::from_iter(documents.into_iter().map(texts));
    let begun = shared.begin(&app, body, documents.len(), "rerank").await?;
    let pairs = (vec![query], documents.clone());
    let reply = scored(&app, begun, pairs, use_activation, move |envelope, scores| {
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
pub async fn score(State(app): State<Arc<App>>, body: Body) -> Reply {
    Shared::check(&body)?;
    let ScoreRequest { text_1, text_2, use_activation, shared } = body.parse()?;
    let [queries, documents] = [text_1, text_2].map(|texts| match texts {
        OneOrMany::One(text) => vec![text],
        OneOrMany::Many(texts) => texts,
    });
    let (ones, others) = (queries.len(), documents.len());
    require!(
        ones == 1 || ones == others,
        "`text_1` has {ones} texts, but needs one or as many as `text_2`, which has {others}"
    );
    let begun = shared.begin(&app, body, others, "score").await?;
    let reply = scored(&app, begun, (queries, documents), use_activation, |envelope, scores| {
        let each = |(index, score)| Score { index, object: "score", score };
        List { envelope, data: scores.into_iter().enumerate().map(each).collect() }
    });
    Ok(reply.await?)
}

/// There is one query, or one for each document.
async fn scored<T: Serialize>(
    app: &App,
    begun: Begun,
    (queries, documents): (Vec<String>, Vec<String>),
    use_activation: Option<bool>,
    build: impl FnOnce(Envelope, Vec<f32>) -> T + Send + 'static,
) -> Result<Response> {
    let Ok(classifier) = begun.pooling.classifier() else {
        let (count, named) = (queries.len(), begun.prompt_name.as_deref());
        let [queries, documents] =
            [queries, documents].map(|texts| texts.into_iter().map(text).collect());
        let mut inputs = with_prompt(&begun.pooling, (named, &QUERY), queries)?;
        inputs.extend(with_prompt(&begun.pooling, (None, &DOCUMENT), documents)?);
        let kept = begun.pooling.embedder()?.truncate_dim.map_or(usize::MAX, |n| n as usize);
        let reply = begun.answer(app, inputs, move |envelope, mut outputs| {
            outputs.iter_mut().for_each(|output| output.values.truncate(kept));
            let (queries, documents) = outputs.split_at(count);
            let pairs = queries.iter().cycle().zip(documents);
            build(envelope, pairs.map(|(one, other)| cosine(&one.values, &other.values)).collect())
        });
        return reply.await;
    };
    if classifier.labels.len() != 1 || classifier.is_per_token {
        return Err(begun.pooling.refusal("gives no score, which is one label for a whole pair"));
    }
    let queries = Vec::from_iter(queries.into_iter().map(Arc::<str>::from));
    let pair =
        |(first, second)| Input::Text { prompt: Arc::default(), first, second: Some(second) };
    let inputs =
        begun.with_prompt(queries.into_iter().cycle().zip(documents).map(pair).collect())?;
    let score = move |mut output: Output| {
        if use_activation != Some(false) {
            activate(classifier.activation(), &mut output.values);
        }
        output.values
    };
    let reply = begun.answer(app, inputs, |envelope, outputs| {
        build(envelope, outputs.into_iter().flat_map(score).collect())
    });
    reply.await
}
