//! Errors, in OpenAI's shape or in Anthropic's.

use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};

use crate::Error;

pub(super) type Outcome<T> = Result<T, Failure>;

#[derive(Clone, Debug)]
pub(super) struct Failure {
    status: StatusCode,
    code: &'static str,
    message: String,
    /// The field of the request that is at fault.
    param: Option<String>,
    /// What only the log is told, since it may name the server's files.
    cause: Option<String>,
}

impl Failure {
    pub(super) fn new(status: StatusCode, code: &'static str, message: impl Into<String>) -> Self {
        Self { status, code, message: message.into(), param: None, cause: None }
    }

    pub(super) fn in_field(param: impl Into<String>, fault: impl std::fmt::Display) -> Self {
        let param = param.into();
        let failure = Self::new(StatusCode::BAD_REQUEST, "invalid_value", format!("{param}: {fault}"));
        Self { param: Some(param), ..failure }
    }

    pub(super) fn missing(param: String) -> Self {
        Self { code: "missing_required_parameter", ..Self::in_field(param, "this is missing") }
    }

    pub(super) fn invalid_json(message: impl Into<String>) -> Self {
        Self::new(StatusCode::BAD_REQUEST, "invalid_json", message)
    }

    /// Clients shorten a conversation when they find Anthropic's words for this, or OpenAI's, so it has both.
    pub(super) fn too_long(tokens: impl std::fmt::Display, context: usize) -> Self {
        let message = format!(
            "prompt is too long: {tokens} tokens > {context} maximum. This model's maximum context length is {context} \
             tokens: shorten the prompt, or start the server with a larger -c"
        );
        Self::new(StatusCode::BAD_REQUEST, "context_length_exceeded", message)
    }

    /// A thread has panicked.
    pub(super) fn crashed() -> Self {
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, "internal_error", "the request failed: see the server's log")
    }

    pub(super) fn model_unavailable(cause: &str) -> Self {
        let message = "the model cannot be loaded at the moment: try again later, or see the server's log";
        Self { cause: Some(cause.into()), ..Self::new(StatusCode::SERVICE_UNAVAILABLE, "model_unavailable", message) }
    }

    pub(super) fn model_loading() -> Self {
        Self::new(StatusCode::SERVICE_UNAVAILABLE, "model_unavailable", "the model is being loaded: try again later")
    }

    pub(super) fn shutting_down() -> Self {
        Self::new(StatusCode::SERVICE_UNAVAILABLE, "shutting_down", "the server is ending: send the request again")
    }

    pub(super) fn is_servers_fault(&self) -> bool {
        self.status.is_server_error()
    }

    pub(super) fn into_message(self) -> String {
        self.message
    }

    pub(super) fn for_log(&self) -> String {
        format!("{}: {}", self.code, self.cause.as_ref().unwrap_or(&self.message))
    }

    pub(super) fn to_json(&self) -> Value {
        let kind = match self.status {
            StatusCode::TOO_MANY_REQUESTS => "rate_limit_error",
            status if status.is_server_error() => "server_error",
            _ => "invalid_request_error",
        };
        json!({"error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}})
    }

    pub(super) fn to_anthropic_json(&self) -> Value {
        let kind = match self.status {
            StatusCode::UNAUTHORIZED => "authentication_error",
            StatusCode::FORBIDDEN => "permission_error",
            StatusCode::NOT_FOUND => "not_found_error",
            StatusCode::PAYLOAD_TOO_LARGE => "request_too_large",
            StatusCode::TOO_MANY_REQUESTS => "rate_limit_error",
            StatusCode::SERVICE_UNAVAILABLE => "overloaded_error",
            status if status.is_server_error() => "api_error",
            _ => "invalid_request_error",
        };
        json!({"type": "error", "error": {"type": kind, "message": self.message}})
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        let message = error.to_string();
        match error {
            Error::ContextFull { needed, context } => Self::too_long(needed, context),
            Error::InvalidInput(_) | Error::Template(_) => Self::new(StatusCode::BAD_REQUEST, "invalid_value", message),
            Error::Device(_) => Self::new(StatusCode::SERVICE_UNAVAILABLE, "device_lost", message),
            Error::FileChanged { .. } => {
                let public = "the model's file changed during the reply: send the request again";
                Self { cause: Some(message), ..Self::new(StatusCode::SERVICE_UNAVAILABLE, "model_unavailable", public) }
            }
            Error::NotFinite | Error::OutOfMemory(_) => Self { message, ..Self::crashed() },
            _ => Self { cause: Some(message), ..Self::crashed() },
        }
    }
}

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        let mut response =
            (self.status, [(header::CONTENT_TYPE, "application/json")], self.to_json().to_string()).into_response();
        let headers = response.headers_mut();
        match self.status {
            StatusCode::UNAUTHORIZED => {
                headers.insert(header::WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
            }
            StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE => {
                headers.insert(header::RETRY_AFTER, HeaderValue::from_static("1"));
            }
            _ => {}
        }
        // The request's line in the log is made from it.
        response.extensions_mut().insert(self);
        response
    }
}
