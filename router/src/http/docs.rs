//! `/docs`: the OpenAPI reference.

use axum::routing::get;
use axum::{Json, Router};
use lorabay_engine::Engine;
use std::sync::Arc;
use utoipa::openapi::schema::{AnyOfBuilder, ObjectBuilder, Type};
use utoipa::openapi::{Ref, RefOr, Schema};
use utoipa::{OpenApi, openapi};
use utoipa_swagger_ui::{Config, SwaggerUi};

/// The routes add the rest.
#[derive(OpenApi)]
#[openapi(info(title = "lorabay", description = "Serves many LoRA adapters on one base model."))]
pub struct Api;

pub fn page(mut api: openapi::OpenApi) -> Router<Arc<Engine>> {
    for (path, item) in &mut api.paths.paths {
        let responses = item.post.iter_mut().flat_map(|post| post.responses.responses.values_mut());
        for response in responses {
            if let RefOr::T(response) = response
                && let Some(RefOr::T(stream)) = response.content.get_mut("text/event-stream")
            {
                stream.schema =
                    stream.schema.take().map(|data| event(data, path.starts_with("/v1/")));
            }
        }
    }
    // By default the page would call a validator on the internet.
    let config = Config::default().validator_url("none");
    let vllms_address = get(Json(Arc::new(api.clone())));
    Router::from(SwaggerUi::new("/docs").url("/api-doc/openapi.json", api).config(config))
        .route("/openapi.json", vllms_address)
}

/// A route names the JSON that it streams, but OpenAPI describes the event around it.
fn event(json: RefOr<Schema>, is_openai: bool) -> RefOr<Schema> {
    let text = || ObjectBuilder::new().schema_type(Type::String);
    let error = Ref::from_schema_name(if is_openai { "OpenAiError" } else { "NativeError" });
    let json = Schema::from(AnyOfBuilder::new().item(json).item(error));
    let mut data = AnyOfBuilder::new()
        .item(text().content_media_type("application/json").content_schema(Some(json)));
    if is_openai {
        data = data.item(text().enum_values(Some(["[DONE]"])));
    }
    ObjectBuilder::new().property("data", data).required("data").into()
}
