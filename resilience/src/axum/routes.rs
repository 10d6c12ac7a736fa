//! Finds a request's policy in a table that is fixed at start-up, so that no request adds to it.

use std::collections::HashMap;

use axum::extract::rejection::RawPathParamsRejection;
use axum::extract::{FromRequestParts, MatchedPath, RawPathParams};
use http::request::Parts;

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
    pub async fn find(&self, request: &mut Parts) -> Result<Option<(&str, &Policy)>, RawPathParamsRejection> {
        let rest = self.rest.as_ref().map(|policy| (policy.name(), policy));
        let route = request.extensions.get::<MatchedPath>().filter(|_| !self.services.is_empty());
        let Some(route) = route.cloned() else { return Ok(rest) };
        let route = route.as_str();
        let service = if route.contains("{service}") {
            // Decoded as the handler will see it, or `/%6Frders` would slip past the policy of `orders`.
            let params = RawPathParams::from_request_parts(request, &()).await?;
            params.iter().find(|(param, _)| *param == "service").and_then(|(_, name)| self.services.get_key_value(name))
        } else {
            route.split('/').nth(1).and_then(|name| self.services.get_key_value(name))
        };
        let listed = service.and_then(|(name, service)| {
            Some((name.as_str(), service.endpoints.get(route).or(service.policy.as_ref())?))
        });
        Ok(listed.or(rest))
    }
}
