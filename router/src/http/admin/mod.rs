//! lorabay's own routes for operators: probes, metrics, usage, adapter uploads, the dashboard and
//! the docs.

mod dashboard;
pub mod docs;
mod files;
mod form;
mod status;
mod uploads;
mod usage;
mod versions;

use super::errors::ErrorFormat;
use super::fields::RouteKind;
use super::group::RouteGroup;
use axum::routing::get;
use lorabay_engine::Role;
use utoipa_axum::routes;

pub fn routes() -> [RouteGroup; 4] {
    // Probes, scrapes, and a page that holds no data need no key.
    let public = RouteGroup::new(ErrorFormat::Lorax)
        .role(Role::Anyone)
        .kind(RouteKind::Status)
        .route(routes!(status::health))
        .route(routes!(status::root))
        .route(routes!(status::ping))
        .route(routes!(status::live))
        .route(routes!(status::metrics))
        .undocumented_route("/dashboard", get(dashboard::page));
    let tiers = RouteGroup::new(ErrorFormat::Lorax).route(routes!(status::adapters));
    let usage = RouteGroup::new(ErrorFormat::OpenAi).route(routes!(usage::usage));
    let uploads = RouteGroup::new(ErrorFormat::OpenAi)
        .role(Role::Admin)
        .prefixes(&["/adapters/"])
        .route(routes!(uploads::upload, versions::versions, uploads::delete))
        .route(routes!(versions::activate))
        .route(routes!(files::list))
        .wildcard_route("/adapters/{name}/files/{*file}", routes!(files::download));
    [public, tiers, usage, uploads]
}
