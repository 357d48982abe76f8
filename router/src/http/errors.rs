//! Maps the engine's errors to the statuses and error bodies of each API.

use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use lorabay_engine::is_context_length_error;
use lorabay_types::{Error, ErrorKind};
use serde::Serialize;
use utoipa::ToSchema;

/// An error in LoRAX's format.
#[derive(Serialize, ToSchema)]
#[schema(as = NativeError)]
pub struct LoraxError {
    pub error: String,
    pub error_type: &'static str,
    #[serde(skip)]
    pub status: StatusCode,
    #[serde(skip)]
    pub cause: Error,
}

/// An error in OpenAI's format, with vLLM's error types.
#[derive(Serialize, ToSchema)]
pub struct OpenAiError {
    pub error: OpenAiErrorDetail,
    #[serde(skip)]
    pub cause: Error,
}

#[derive(Serialize, ToSchema)]
pub struct OpenAiErrorDetail {
    message: String,
    pub r#type: &'static str,
    pub param: Option<&'static str>,
    code: u16,
}

/// An error in Anthropic's format. Its status is the same as in OpenAI's.
#[derive(Serialize, ToSchema)]
pub struct AnthropicError {
    /// Always `error`.
    r#type: &'static str,
    error: AnthropicErrorDetail,
    #[serde(skip)]
    status: StatusCode,
    #[serde(skip)]
    cause: Error,
}

#[derive(Serialize, ToSchema)]
struct AnthropicErrorDetail {
    r#type: &'static str,
    message: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    details: Option<AnthropicErrorCode>,
}

/// Identifies an error that Anthropic's SDKs recover from.
#[derive(Serialize, ToSchema)]
struct AnthropicErrorCode {
    error_code: &'static str,
}

/// The error of a route that both LoRAX and vLLM have. Its format follows that of the request.
#[derive(Serialize, ToSchema)]
#[serde(untagged)]
pub enum EitherError {
    Lorax(LoraxError),
    Vllm(OpenAiError),
}

/// Selects the error body of a route group.
#[derive(Clone, Copy, PartialEq)]
pub enum ErrorFormat {
    Lorax,
    OpenAi,
    Anthropic,
}

impl ErrorFormat {
    pub fn respond(self, error: Error) -> Response {
        match self {
            Self::Lorax => LoraxError::from(error).into_response(),
            Self::OpenAi => OpenAiError::from(error).into_response(),
            Self::Anthropic => AnthropicError::from(error).into_response(),
        }
    }
}

impl EitherError {
    pub fn vllm(error: Error) -> Self {
        Self::Vllm(error.into())
    }
}

/// Until the body shows which API the client speaks, errors have LoRAX's format.
impl From<Error> for EitherError {
    fn from(error: Error) -> Self {
        Self::Lorax(error.into())
    }
}

impl IntoResponse for EitherError {
    fn into_response(self) -> Response {
        match self {
            Self::Lorax(error) => error.into_response(),
            Self::Vllm(error) => error.into_response(),
        }
    }
}

impl From<Error> for LoraxError {
    fn from(cause: Error) -> Self {
        let (status, error_type, prefix) = match cause.kind {
            ErrorKind::InvalidRequest => {
                (StatusCode::UNPROCESSABLE_ENTITY, "validation", "Input validation error: ")
            }
            ErrorKind::PayloadTooLarge => {
                (StatusCode::PAYLOAD_TOO_LARGE, "validation", "Input validation error: ")
            }
            ErrorKind::Unauthorized => (StatusCode::UNAUTHORIZED, "unauthorized", ""),
            ErrorKind::Forbidden => (StatusCode::FORBIDDEN, "forbidden", ""),
            ErrorKind::RouteNotFound => (StatusCode::NOT_FOUND, "not_supported", ""),
            ErrorKind::Overloaded => (StatusCode::TOO_MANY_REQUESTS, "overloaded", ""),
            ErrorKind::AdapterNotFound
            | ErrorKind::AdapterUnusable
            | ErrorKind::HalfWritten
            | ErrorKind::Unavailable
            | ErrorKind::DiskFull => {
                (StatusCode::FAILED_DEPENDENCY, "generation", "Request failed during generation: ")
            }
            ErrorKind::NotServing => (StatusCode::SERVICE_UNAVAILABLE, "unavailable", ""),
            ErrorKind::Internal => (StatusCode::INTERNAL_SERVER_ERROR, "incomplete_generation", ""),
        };
        Self { error: format!("{prefix}{cause}"), error_type, status, cause }
    }
}

impl From<Error> for OpenAiError {
    fn from(cause: Error) -> Self {
        let (status, r#type) = match cause.kind {
            ErrorKind::InvalidRequest | ErrorKind::AdapterUnusable | ErrorKind::HalfWritten => {
                (StatusCode::BAD_REQUEST, "BadRequestError")
            }
            ErrorKind::PayloadTooLarge => (StatusCode::PAYLOAD_TOO_LARGE, "BadRequestError"),
            ErrorKind::Unauthorized => (StatusCode::UNAUTHORIZED, "AuthenticationError"),
            ErrorKind::Forbidden => (StatusCode::FORBIDDEN, "PermissionDeniedError"),
            ErrorKind::Overloaded => (StatusCode::TOO_MANY_REQUESTS, "RateLimitError"),
            ErrorKind::AdapterNotFound | ErrorKind::RouteNotFound => {
                (StatusCode::NOT_FOUND, "NotFoundError")
            }
            ErrorKind::Unavailable | ErrorKind::DiskFull | ErrorKind::NotServing => {
                (StatusCode::SERVICE_UNAVAILABLE, "ServiceUnavailableError")
            }
            ErrorKind::Internal => (StatusCode::INTERNAL_SERVER_ERROR, "InternalServerError"),
        };
        let param = (cause.kind == ErrorKind::AdapterNotFound).then_some("model");
        let message = cause.message.clone();
        Self { error: OpenAiErrorDetail { message, r#type, param, code: status.as_u16() }, cause }
    }
}

impl From<Error> for AnthropicError {
    fn from(cause: Error) -> Self {
        let status = OpenAiError::from(cause.clone()).status();
        let r#type = match status {
            StatusCode::BAD_REQUEST => "invalid_request_error",
            StatusCode::UNAUTHORIZED => "authentication_error",
            StatusCode::FORBIDDEN => "permission_error",
            StatusCode::NOT_FOUND => "not_found_error",
            StatusCode::PAYLOAD_TOO_LARGE => "request_too_large",
            StatusCode::TOO_MANY_REQUESTS => "rate_limit_error",
            StatusCode::SERVICE_UNAVAILABLE => "overloaded_error",
            _ => "api_error",
        };
        // Agents recognise Anthropic's wording, and then shorten the conversation.
        let prefix = if is_context_length_error(&cause) { "prompt is too long: " } else { "" };
        let error =
            AnthropicErrorDetail { r#type, message: format!("{prefix}{cause}"), details: None };
        Self { r#type: "error", error, status, cause }
    }
}

impl AnthropicError {
    pub fn with_code(mut self, error_code: &'static str) -> Self {
        self.error.details = Some(AnthropicErrorCode { error_code });
        self
    }
}

impl IntoResponse for AnthropicError {
    fn into_response(self) -> Response {
        respond(self.status, self.cause.clone(), self)
    }
}

impl IntoResponse for LoraxError {
    fn into_response(self) -> Response {
        respond(self.status, self.cause.clone(), self)
    }
}

impl OpenAiError {
    pub fn status(&self) -> StatusCode {
        StatusCode::from_u16(self.error.code).unwrap_or_default()
    }
}

impl IntoResponse for OpenAiError {
    fn into_response(self) -> Response {
        respond(self.status(), self.cause.clone(), self)
    }
}

fn respond(status: StatusCode, cause: Error, body: impl Serialize) -> Response {
    let extra_header = match cause.kind {
        ErrorKind::Overloaded
        | ErrorKind::NotServing
        | ErrorKind::Unavailable
        | ErrorKind::DiskFull => {
            Some([(header::RETRY_AFTER, cause.retry_after_s.unwrap_or(1).to_string())])
        }
        ErrorKind::Unauthorized => Some([(header::WWW_AUTHENTICATE, "Bearer".into())]),
        _ => None,
    };
    (status, extra_header, Extension(cause), Json(body)).into_response()
}
