//! The routes that vLLM has beyond OpenAI's API.

mod classify;
mod info;
mod lora;
mod pause;
mod ranking;
mod tokenize;
mod tokens;

use super::errors::ErrorFormat;
use super::fields::RouteKind;
use super::group::RouteGroup;
use axum::routing::post;
use lorabay_engine::Role;
use utoipa_axum::routes;

pub fn routes() -> [RouteGroup; 7] {
    let generation = RouteGroup::new(ErrorFormat::OpenAi)
        .kind(RouteKind::Generation)
        .prefixes(&["/inference/"])
        .route(routes!(tokens::generate));
    let ranking = RouteGroup::new(ErrorFormat::OpenAi)
        .kind(RouteKind::Pooling)
        .prefixes(&["/v2/", "/rerank", "/score"])
        .route(routes!(ranking::rerank))
        .route(routes!(ranking::score))
        .undocumented_route("/rerank", post(ranking::rerank))
        .undocumented_route("/v2/rerank", post(ranking::rerank))
        .undocumented_route("/v1/score", post(ranking::score));
    let management = RouteGroup::new(ErrorFormat::OpenAi)
        .role(Role::Admin)
        .kind(RouteKind::Management)
        .route(routes!(lora::load))
        .route(routes!(lora::unload))
        .route(routes!(pause::pause))
        .route(routes!(pause::resume));
    let pause_status = RouteGroup::new(ErrorFormat::OpenAi)
        .kind(RouteKind::Status)
        .prefixes(&["/pause", "/resume", "/is_paused"])
        .route(routes!(pause::is_paused));
    let info = RouteGroup::new(ErrorFormat::Lorax)
        .kind(RouteKind::Status)
        .route(routes!(info::server_info))
        .route(routes!(info::version));

    // LoRAX has `/classify` and `/tokenize` too. Only the body tells whose client is calling, so an
    // error that comes before the body is read has LoRAX's format.
    let classification = RouteGroup::new(ErrorFormat::Lorax)
        .kind(RouteKind::Pooling)
        .route(routes!(classify::classify));
    let tokenizer = RouteGroup::new(ErrorFormat::Lorax)
        .kind(RouteKind::Tokenizer)
        .route(routes!(tokenize::tokenize))
        .route(routes!(tokenize::detokenize));
    [generation, ranking, management, pause_status, info, classification, tokenizer]
}
