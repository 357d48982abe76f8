//! LoRAX's API. Its `/tokenize` and `/classify` share their paths with vLLM's, and are routed
//! there.

mod generate;
mod info;
pub mod pooling;
mod request;
mod response;

use super::errors::ErrorFormat;
use super::fields::RouteKind;
use super::group::RouteGroup;
use utoipa_axum::routes;

pub fn routes() -> [RouteGroup; 3] {
    let generation = RouteGroup::new(ErrorFormat::Lorax)
        .kind(RouteKind::Generation)
        .route(routes!(generate::generate))
        .route(routes!(generate::generate_stream))
        .route(routes!(generate::root))
        .route(routes!(generate::invocations));
    let pooling = RouteGroup::new(ErrorFormat::Lorax)
        .kind(RouteKind::Pooling)
        .route(routes!(pooling::embed))
        .route(routes!(pooling::classify_batch));
    let status = RouteGroup::new(ErrorFormat::Lorax)
        .kind(RouteKind::Status)
        .route(routes!(info::startup))
        .route(routes!(info::info));
    [generation, pooling, status]
}
