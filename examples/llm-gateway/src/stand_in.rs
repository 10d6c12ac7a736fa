//! A provider that says the prompt back a word at a time, and fails when it is told to.

use std::convert::Infallible;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use axum::extract::State;
use axum::http::StatusCode;
use axum::response::sse::{Event, Sse};
use axum::response::{IntoResponse, Response};
use axum::routing::post;
use axum::{Json, Router};
use futures_util::{StreamExt, stream};

use crate::gateway::{Completion, PATH};

#[derive(Clone, Default)]
pub struct StandIn(Arc<Mutex<Script>>);

#[derive(Default)]
struct Script {
    status: StatusCode,
    failures_left: u32,
    requests: u32,
}

impl StandIn {
    pub fn router(&self) -> Router {
        Router::new().route(PATH, post(complete)).with_state(self.clone())
    }

    /// Answers the next `times` requests with `status`.
    pub fn fail(&self, status: StatusCode, times: u32) {
        let mut script = self.script();
        (script.status, script.failures_left) = (status, times);
    }

    pub fn recover(&self) {
        self.script().failures_left = 0;
    }

    /// The requests since this was last asked.
    pub fn take_requests(&self) -> u32 {
        std::mem::take(&mut self.script().requests)
    }

    fn script(&self) -> MutexGuard<'_, Script> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

async fn complete(State(provider): State<StandIn>, Json(completion): Json<Completion>) -> Response {
    let mut script = provider.script();
    script.requests += 1;
    if script.failures_left > 0 {
        script.failures_left -= 1;
        let hint = (script.status == StatusCode::TOO_MANY_REQUESTS).then_some([("Retry-After", "1")]);
        return (script.status, hint, "try later").into_response();
    }
    let words: Vec<_> = completion.prompt.split_whitespace().map(|word| Event::default().data(word)).collect();
    let slowly = stream::iter(words).then(async |word| {
        tokio::time::sleep(Duration::from_millis(20)).await;
        Ok::<_, Infallible>(word)
    });
    Sse::new(slowly).into_response()
}
