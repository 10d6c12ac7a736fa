//! An axum router with a dashboard, health, metrics, and the means to force circuits and override options.
//!
//! ```no_run
//! use resilience::admin::Admin;
//!
//! # fn main() -> Result<(), Box<dyn std::error::Error>> {
//! let admin = Admin::new(&resilience::registry(), &std::env::var("ADMIN_TOKEN")?)?;
//! let app: axum::Router = axum::Router::new().nest_service("/admin", admin.router());
//! # Ok(()) }
//! ```
//!
//! | Request | Purpose |
//! |---|---|
//! | `GET /` | the dashboard, which holds no data and asks for the token |
//! | `GET /health` | the status, and with the token the whole report; 503 if the service is not ready |
//! | `GET /metrics` | the metrics, for Prometheus |
//! | `GET /circuits`, `/circuits/NAME` | the circuits, or one with its open keys |
//! | `POST /circuits/NAME/force` | `{"state": "open", "ttl": "15m", "reason": "…"}` |
//! | `POST /circuits/NAME/reset` | ends any force, and closes the circuit |
//! | `GET /settings`, `/settings/NAME` | the effective options, with their origins |
//! | `GET /overrides` | the overrides in force |
//! | `POST /overrides` | `{"policy": "orders.fetch", "option": "retry.max", "value": 0, "ttl": "15m"}` |
//! | `DELETE /overrides/ID` | withdraws an override |
//! | `GET /events` | recent changes of state, reloads and ends of overrides |
//! | `GET /snapshot` | all that the dashboard shows |

mod circuits;
mod events;
mod overrides;
mod page;
mod replicas;
mod reports;
mod request;
mod token;

use std::fmt;
use std::sync::Arc;
use std::time::SystemTime;

use axum::Router;
use axum::extract::DefaultBodyLimit;
use axum::http::{HeaderValue, StatusCode, header};
use axum::middleware::{from_fn_with_state, map_response};
use axum::response::Response;
use axum::routing::{delete, get};

use crate::base::error::Error;
use crate::registry::Registry;
use events::Recent;
use request::{MAX_BODY, Problem};
use token::Token;

/// The admin endpoints of one registry. Needs the `admin` feature.
pub struct Admin {
    registry: Registry,
    token: Option<Token>,
    recent: Recent,
    /// Tells this run of the service from the last, whose forces and overrides are gone.
    started: String,
}

type State = axum::extract::State<Arc<Admin>>;

impl Admin {
    /// Everything but the empty page and a bare health status needs the header `Authorization: Bearer TOKEN`.
    ///
    /// # Errors
    ///
    /// If the token is empty, or holds anything but visible ASCII, which a header could not carry intact.
    pub fn new(registry: &Registry, token: &str) -> Result<Self, Error> {
        Ok(Self { token: Some(Token::new(token)?), ..Self::without_token(registry) })
    }

    /// Lets anyone who reaches the router read and change everything. It is for use behind authentication of your own.
    pub fn without_token(registry: &Registry) -> Self {
        let started = humantime::format_rfc3339_nanos(SystemTime::now().max(SystemTime::UNIX_EPOCH)).to_string();
        Self { registry: registry.clone(), token: None, recent: Recent::new(registry), started }
    }

    /// The router, to serve by itself or to mount. [`Router::nest_service`] puts the page at the path both with and
    /// without a trailing slash; [`Router::nest`] only at the path as it is written.
    pub fn router(self) -> Router {
        let admin = Arc::new(self);
        let wrong_method = async || Problem::new(StatusCode::METHOD_NOT_ALLOWED, "this path takes another method");
        Router::new()
            .route("/metrics", get(reports::metrics))
            .route("/snapshot", get(reports::snapshot))
            .route("/settings", get(reports::all_settings))
            .route("/settings/{*name}", get(reports::settings))
            .route("/events", get(events::list))
            .route("/circuits", get(circuits::list))
            .route("/circuits/{*name}", get(circuits::show).post(circuits::steer))
            .route("/overrides", get(overrides::list).post(overrides::set))
            .route("/overrides/{id}", delete(overrides::withdraw))
            .method_not_allowed_fallback(wrong_method)
            .route_layer(from_fn_with_state(admin.clone(), token::require))
            .route("/", get(page::serve))
            .route("/health", get(reports::health))
            .route_layer(DefaultBodyLimit::max(MAX_BODY))
            .route_layer(map_response(keep_private))
            .with_state(admin)
    }
}

async fn keep_private(mut response: Response) -> Response {
    response.headers_mut().insert(header::CACHE_CONTROL, HeaderValue::from_static("no-store"));
    response.headers_mut().insert(header::X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    response
}

impl fmt::Debug for Admin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Admin").field("needs_token", &self.token.is_some()).finish_non_exhaustive()
    }
}
