//! Who may use the endpoints.

use axum::extract::Request;
use axum::http::{HeaderMap, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use subtle::ConstantTimeEq;

use super::request::Problem;
use super::{Admin, State};
use crate::base::error::Error;

/// It has no `Debug`, so that it cannot reach a log.
pub(super) struct Token(Box<[u8]>);

impl Token {
    pub fn new(token: &str) -> Result<Self, Error> {
        if token.is_empty() {
            return Err(Error::new("the admin token is empty. To go without one, use `Admin::without_token`"));
        }
        if !token.bytes().all(|byte| byte.is_ascii_graphic()) {
            return Err(Error::new("the admin token must be visible ASCII, with no space or line break"));
        }
        Ok(Self(token.as_bytes().into()))
    }
}

impl Admin {
    /// Whether the request may see and do everything, or why not.
    pub(super) fn authorize(&self, headers: &HeaderMap) -> Result<(), &'static str> {
        let Some(Token(token)) = &self.token else { return Ok(()) };
        let credentials = headers.get(header::AUTHORIZATION).and_then(|value| value.to_str().ok()?.split_once(' '));
        let (_, given) = credentials
            .filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"))
            .ok_or("this needs the admin token, in the header `Authorization: Bearer TOKEN`")?;
        if given.trim().as_bytes().ct_eq(token).into() { Ok(()) } else { Err("the token is wrong") }
    }
}

pub(super) async fn require(admin: State, request: Request, next: Next) -> Response {
    match admin.authorize(request.headers()) {
        Ok(()) => next.run(request).await,
        Err(why) => {
            ([(header::WWW_AUTHENTICATE, "Bearer")], Problem::new(StatusCode::UNAUTHORIZED, why)).into_response()
        }
    }
}
