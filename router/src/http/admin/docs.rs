//! `/docs` and the OpenAPI document.

use crate::http::errors::ErrorFormat;
use crate::http::fields::RouteKind;
use crate::http::group::{RouteGroup, RouteRules};
use axum::Json;
use axum::http::Method;
use axum::routing::get;
use lorabay_engine::{AccessControl, Credentials, Role};
use std::sync::Arc;
use utoipa::openapi::path::Operation;
use utoipa::openapi::schema::{AnyOfBuilder, ObjectBuilder, Type};
use utoipa::openapi::security::{Http, HttpAuthScheme, SecurityRequirement, SecurityScheme};
use utoipa::openapi::{OpenApi, Ref, RefOr, Schema};
use utoipa_swagger_ui::{Config, SwaggerUi};

const SECURITY_SCHEME: &str = "key";

/// Returns the OpenAPI document before any route has been added.
pub fn empty_document() -> OpenApi {
    #[derive(utoipa::OpenApi)]
    #[openapi(info(
        title = "lorabay",
        description = "Serves many LoRA adapters on one base model."
    ))]
    struct Api;

    let mut document = <Api as utoipa::OpenApi>::openapi();
    let scheme = SecurityScheme::Http(Http::new(HttpAuthScheme::Bearer));
    document.components.get_or_insert_default().add_security_scheme(SECURITY_SCHEME, scheme);
    document
}

pub fn routes(document: OpenApi) -> RouteGroup {
    // By default, the page would call a validator on the internet.
    let config = Config::default().validator_url("none");
    let page =
        SwaggerUi::new("/docs").url("/api-doc/openapi.json", document.clone()).config(config);
    RouteGroup::new(ErrorFormat::Lorax)
        .role(Role::Anyone)
        .kind(RouteKind::Status)
        .undocumented_routes(page.into())
        // This is where vLLM serves the document.
        .undocumented_route("/openapi.json", get(Json(Arc::new(document))))
}

/// Adds a group's rules to its operations: which of them need a key, so that `/docs` asks for one,
/// and which errors their streams can carry.
pub fn describe_rules(document: &mut OpenApi, rules: RouteRules, access: &AccessControl) {
    for item in document.paths.paths.values_mut() {
        for (method, operation) in [
            (Method::GET, &mut item.get),
            (Method::POST, &mut item.post),
            (Method::PUT, &mut item.put),
            (Method::DELETE, &mut item.delete),
        ] {
            let Some(operation) = operation else { continue };
            if access.check(rules.required_role(&method), &Credentials::default()).is_err() {
                operation.security = Some(vec![SecurityRequirement::new(SECURITY_SCHEME, [""; 0])]);
            }
            describe_events(operation, rules.error_format);
        }
    }
}

/// A handler declares the JSON that it streams, but OpenAPI describes the event around that JSON.
fn describe_events(operation: &mut Operation, error_format: ErrorFormat) {
    for response in operation.responses.responses.values_mut() {
        if let RefOr::T(response) = response
            && let Some(RefOr::T(stream)) = response.content.get_mut("text/event-stream")
        {
            stream.schema = stream.schema.take().map(|json| event_schema(json, error_format));
        }
    }
}

fn event_schema(json: RefOr<Schema>, error_format: ErrorFormat) -> RefOr<Schema> {
    let text = || ObjectBuilder::new().schema_type(Type::String);
    let error = Ref::from_schema_name(match error_format {
        ErrorFormat::OpenAi => "OpenAiError",
        ErrorFormat::Anthropic => "AnthropicError",
        ErrorFormat::Lorax => "NativeError",
    });
    let json = Schema::from(AnyOfBuilder::new().item(json).item(error));
    let json_text = text().content_media_type("application/json").content_schema(Some(json));
    let mut data = AnyOfBuilder::new().item(json_text);
    if error_format == ErrorFormat::OpenAi {
        data = data.item(text().enum_values(Some(["[DONE]"])));
    }
    ObjectBuilder::new().property("data", data).required("data").into()
}
