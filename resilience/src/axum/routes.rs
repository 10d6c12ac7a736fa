//! Finds a request's policy in a table that is fixed at start-up, so that no request adds to it.

use axum::RequestExt;
use axum::extract::rejection::RawPathParamsRejection;
use axum::extract::{MatchedPath, RawPathParams, Request};
use foldhash::HashMap;

use crate::policy::Policy;

#[derive(Clone, Debug, Default)]
pub(super) struct Service {
    pub policy: Option<Policy>,
    /// By route, as it is written in the router.
    pub endpoints: HashMap<String, Policy>,
}

#[derive(Clone, Debug, Default)]
pub(super) struct Routes {
    pub services: HashMap<String, Service>,
    /// For the requests that nothing else covers.
    pub rest: Option<Policy>,
}

impl Routes {
    /// The service's name and the policy. A path whose service cannot be read must not run unprotected.
    pub async fn find(&self, request: &mut Request) -> Result<Option<(&str, &Policy)>, RawPathParamsRejection> {
        let rest = self.rest.as_ref().map(|policy| (policy.name(), policy));
        if self.services.is_empty() {
            return Ok(rest);
        }
        let service = if route(request).contains("{service}") {
            // Decoded as the handler will see it, or `/%6Frders` would slip past the policy of `orders`. The box keeps
            // this large future out of every other request's.
            let params = Box::pin(request.extract_parts::<RawPathParams>()).await?;
            params.iter().find(|(param, _)| *param == "service").and_then(|(_, name)| self.services.get_key_value(name))
        } else {
            route(request).split('/').nth(1).and_then(|name| self.services.get_key_value(name))
        };
        let listed = service.and_then(|(name, service)| {
            Some((name.as_str(), service.endpoints.get(route(request)).or(service.policy.as_ref())?))
        });
        Ok(listed.or(rest))
    }
}

/// As it is written in the router, or empty if none matches.
fn route(request: &Request) -> &str {
    request.extensions().get().map_or("", MatchedPath::as_str)
}
