//! What requests carry, and the reply to one that is wrong.

use std::time::Duration;

use axum::Json;
use axum::body::Bytes;
use axum::extract::{FromRequest, FromRequestParts, Path, Query, Request};
use axum::http::request::Parts;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::options::Group;

pub(super) const MAX_BODY: usize = 16 * 1024;
const MAX_REASON: usize = 200;
const DEFAULT_TTL: Duration = Duration::from_secs(15 * 60);
/// What is needed for longer belongs in the file, where it outlives a restart.
const MAX_TTL: Duration = Duration::from_secs(7 * 24 * 60 * 60);

pub(super) type Reply = Result<Json<Value>, Problem>;

/// Is sent as `{"error": "…"}`.
pub(super) struct Problem(StatusCode, String);

impl Problem {
    pub fn new(status: StatusCode, cause: impl ToString) -> Self {
        Self(status, cause.to_string())
    }

    pub fn invalid(cause: impl ToString) -> Self {
        Self::new(StatusCode::UNPROCESSABLE_ENTITY, cause)
    }

    pub fn no_such(kind: Group, name: &str) -> Self {
        Self::new(StatusCode::NOT_FOUND, format!("there is no {} `{name:.250}`", kind.name().replace('_', " ")))
    }
}

impl IntoResponse for Problem {
    fn into_response(self) -> Response {
        (self.0, Json(json!({ "error": self.1 }))).into_response()
    }
}

/// The route's own parameter, decoded. The path under which the router is mounted may have others before it.
pub(super) struct Tail(pub String);

impl<S: Send + Sync> FromRequestParts<S> for Tail {
    type Rejection = Problem;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Result<Self, Problem> {
        let parameters = Path::<Vec<String>>::from_request_parts(parts, state).await;
        let Path(mut parameters) = parameters.map_err(|error| Problem::new(error.status(), error.body_text()))?;
        Ok(Self(parameters.pop().unwrap_or_default()))
    }
}

/// The query's parameters.
#[derive(Deserialize)]
pub(super) struct Parameters {
    /// Stands in for a name in the path, from which clients remove `.` and `..`.
    pub name: Option<String>,
    /// The `started` of the snapshot that an override's id was read from.
    pub started: Option<String>,
}

impl<S: Send + Sync> FromRequestParts<S> for Parameters {
    type Rejection = Problem;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, Problem> {
        let parsed = Query::try_from_uri(&parts.uri);
        parsed.map(|Query(parameters)| parameters).map_err(|error| Problem::new(error.status(), error.body_text()))
    }
}

/// A body that says it is JSON, which a form on another site cannot.
pub(super) struct JsonBody(Bytes);

impl<S: Send + Sync> FromRequest<S> for JsonBody {
    type Rejection = Problem;

    async fn from_request(request: Request, state: &S) -> Result<Self, Problem> {
        let media =
            request.headers().get(header::CONTENT_TYPE).and_then(|value| value.to_str().ok()?.split(';').next());
        if !media.is_some_and(|media| media.trim().eq_ignore_ascii_case("application/json")) {
            let cause = "a POST needs the header `Content-Type: application/json`";
            return Err(Problem::new(StatusCode::UNSUPPORTED_MEDIA_TYPE, cause));
        }
        Bytes::from_request(request, state).await.map(Self).map_err(|error| match error.status() {
            status @ StatusCode::PAYLOAD_TOO_LARGE => {
                Problem::new(status, format!("the body is larger than {MAX_BODY} bytes"))
            }
            status => Problem::new(status, error.body_text()),
        })
    }
}

impl JsonBody {
    /// No body is as good as `{}`.
    pub fn parse<T: DeserializeOwned>(&self) -> Result<T, Problem> {
        let parsed = Json::from_bytes(if self.0.is_empty() { b"{}" } else { &self.0 });
        parsed.map(|Json(value)| value).map_err(|error| Problem::new(error.status(), error.body_text()))
    }
}

pub(super) fn ttl(given: Option<String>) -> Result<Duration, Problem> {
    let Some(text) = given else { return Ok(DEFAULT_TTL) };
    let ttl = humantime::parse_duration(&text).ok().filter(|ttl| !ttl.is_zero() && *ttl <= MAX_TTL);
    ttl.ok_or_else(|| {
        Problem::invalid(format!(
            "`ttl` must be a duration such as \"15m\", above 0 and at most 7 days, but is {text:?}"
        ))
    })
}

pub(super) fn reason(given: Option<String>) -> Result<String, Problem> {
    let reason = given.unwrap_or_default();
    if reason.chars().count() > MAX_REASON {
        return Err(Problem::invalid(format!("`reason` must be at most {MAX_REASON} characters")));
    }
    Ok(reason)
}
