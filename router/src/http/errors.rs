//! The error bodies of each dialect.

use crate::error::{Error, Kind};
use axum::Json;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};

/// LoRAX's flat form.
pub struct NativeError(pub StatusCode, pub Value);

/// OpenAI's nested form, with vLLM's types.
pub struct OpenAiError(pub StatusCode, pub Value);

impl From<Error> for NativeError {
    fn from(error: Error) -> Self {
        let (status, error_type, prefix) = match error.kind {
            Kind::Invalid => {
                (StatusCode::UNPROCESSABLE_ENTITY, "validation", "Input validation error: ")
            }
            Kind::TooLong => {
                (StatusCode::PAYLOAD_TOO_LARGE, "validation", "Input validation error: ")
            }
            Kind::Forbidden => (StatusCode::FORBIDDEN, "forbidden", ""),
            Kind::Overloaded => (StatusCode::TOO_MANY_REQUESTS, "overloaded", ""),
            Kind::AdapterNotFound | Kind::AdapterUnusable | Kind::Unavailable => {
                (StatusCode::FAILED_DEPENDENCY, "generation", "Request failed during generation: ")
            }
            Kind::Internal => (StatusCode::INTERNAL_SERVER_ERROR, "incomplete_generation", ""),
        };
        Self(status, json!({"error": format!("{prefix}{error}"), "error_type": error_type}))
    }
}

impl From<Error> for OpenAiError {
    fn from(error: Error) -> Self {
        let (status, error_type) = match error.kind {
            Kind::Invalid | Kind::AdapterUnusable => (StatusCode::BAD_REQUEST, "BadRequestError"),
            Kind::TooLong => (StatusCode::PAYLOAD_TOO_LARGE, "BadRequestError"),
            Kind::Forbidden => (StatusCode::FORBIDDEN, "PermissionDeniedError"),
            Kind::Overloaded => (StatusCode::TOO_MANY_REQUESTS, "RateLimitError"),
            Kind::AdapterNotFound => (StatusCode::NOT_FOUND, "NotFoundError"),
            Kind::Unavailable => (StatusCode::SERVICE_UNAVAILABLE, "ServiceUnavailableError"),
            Kind::Internal => (StatusCode::INTERNAL_SERVER_ERROR, "InternalServerError"),
        };
        let param = (error.kind == Kind::AdapterNotFound).then_some("model");
        Self(
            status,
            json!({"error": {"message": error.message, "type": error_type, "param": param, "code": status.as_u16()}}),
        )
    }
}

impl IntoResponse for NativeError {
    fn into_response(self) -> Response {
        (self.0, Json(self.1)).into_response()
    }
}

impl IntoResponse for OpenAiError {
    fn into_response(self) -> Response {
        (self.0, Json(self.1)).into_response()
    }
}
