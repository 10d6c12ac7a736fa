//! Finds a request's policy in a table that is fixed at start-up, so that no request adds to it.
//!
//! A route that fails to match would run unprotected, and nothing would say so. So every way to write the same route
//! matches: with or without the prefixes of nested routers, and whatever its parameters are called.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};

use axum::RequestExt;
use axum::extract::rejection::RawPathParamsRejection;
use axum::extract::{MatchedPath, RawPathParams, Request};
use foldhash::HashMap;

use crate::api::policy::Policy;
use crate::options::edit_distance;

/// A service that has matched nothing while this many requests went by is reported.
const MISSES_TO_WARN: u32 = 1_000;

#[derive(Clone, Debug, Default)]
pub(super) struct Service {
    pub policy: Option<Policy>,
    /// By route, in order of [`shape`].
    endpoints: Vec<(String, Policy)>,
    /// A request has had its name, or a warning has said that none has. The layer's copies on all routes share it.
    is_accounted_for: Arc<AtomicBool>,
}

#[derive(Clone, Debug, Default)]
pub(super) struct Routes {
    services: HashMap<String, Service>,
    /// For the requests that nothing else covers.
    pub rest: Option<Policy>,
    /// The requests that no service has covered, up to [`MISSES_TO_WARN`].
    misses: Arc<AtomicU32>,
}

impl Service {
    pub fn set_endpoint(&mut self, route: String, policy: Policy) {
        match self.search(&route) {
            Ok(index) => self.endpoints[index].1 = policy,
            Err(index) => self.endpoints.insert(index, (route, policy)),
        }
    }

    /// `true` the first time.
    fn account_for(&self) -> bool {
        !self.is_accounted_for.load(Ordering::SeqCst) && !self.is_accounted_for.swap(true, Ordering::SeqCst)
    }

    fn search(&self, route: &str) -> Result<usize, usize> {
        self.endpoints.binary_search_by(|(endpoint, _)| shape(endpoint).cmp(shape(route)))
    }

    /// The policy for a route whose service is the segment at this index. The longest endpoint that is the route from
    /// some segment on, up to the one after the service, comes before the service's own.
    fn policy(&self, route: &str, segment: usize) -> Option<&Policy> {
        let tails = std::iter::successors(Some(route), |tail| Some(tail.split_once('/').map_or("", |(_, rest)| rest)));
        let endpoint =
            tails.take(segment + 2).take_while(|_| !self.endpoints.is_empty()).find_map(|tail| self.search(tail).ok());
        endpoint.map(|index| &self.endpoints[index].1).or(self.policy.as_ref())
    }
}

impl Routes {
    pub fn service(&mut self, name: &str) -> &mut Service {
        self.services.entry(name.trim_matches('/').to_owned()).or_default()
    }

    /// The service's name and the policy. A path whose service cannot be read must not run unprotected.
    pub async fn find(&self, request: &mut Request) -> Result<Option<(&str, &Policy)>, RawPathParamsRejection> {
        let rest = self.rest.as_ref().map(|policy| (policy.name(), policy));
        if self.services.is_empty() {
            return Ok(rest);
        }
        let listed = |name: &str, route: &str, segment: usize| {
            let (name, service) = self.services.get_key_value(name)?;
            service.account_for();
            Some((name.as_str(), service.policy(route, segment)?))
        };
        let matched = route(request);
        let found = if matched.contains("{service}") {
            let segment = matched.split('/').take_while(|segment| !segment.contains("{service}")).count();
            // Decoded as the handler will see it, or `/%6Frders` would slip past the policy of `orders`. The box keeps
            // this large future out of every other request's.
            let params = Box::pin(request.extract_parts::<RawPathParams>()).await?;
            let name = params.iter().find(|(param, _)| *param == "service");
            let (name, route) = (name.map(|(_, name)| name), route(request));
            let found = name.and_then(|name| listed(name, route, segment));
            if found.is_none() {
                self.note_miss(route, name.into_iter());
            }
            found
        } else {
            let found =
                matched.split('/').enumerate().skip(1).find_map(|(segment, name)| listed(name, matched, segment));
            if found.is_none() {
                self.note_miss(matched, matched.split('/'));
            }
            found
        };
        Ok(found.or(rest))
    }

    /// Warns of a service that looks misspelt, given the names by which a request found none.
    fn note_miss<'a>(&self, route: &str, names: impl Iterator<Item = &'a str> + Clone) {
        let count = |misses| (misses < MISSES_TO_WARN).then_some(misses + 1);
        let Ok(earlier) = self.misses.fetch_update(Ordering::SeqCst, Ordering::SeqCst, count) else { return };
        let misses = earlier + 1;
        for (service, entry) in &self.services {
            let is_near = |name: &str| edit_distance(name.as_bytes(), service.as_bytes()) <= (service.len() / 3).min(2);
            if entry.is_accounted_for.load(Ordering::SeqCst) {
                continue;
            } else if names.clone().any(is_near) && entry.account_for() {
                tracing::warn!(
                    service,
                    route,
                    "a route has nearly the name of a service, whose policy it does not get"
                );
            } else if misses == MISSES_TO_WARN && entry.account_for() {
                tracing::warn!(service, misses, "no request has matched a service yet; is its name that of a route?");
            }
        }
    }
}

/// As it is written in the router, or empty if none matches.
fn route(request: &Request) -> &str {
    request.extensions().get().map_or("", MatchedPath::as_str)
}

/// The segments of a route, without the names of its parameters.
fn shape(route: &str) -> impl Iterator<Item = &str> {
    route.split('/').filter_map(|segment| match segment.as_bytes() {
        [] => None,
        b"{service}" => Some(segment),
        [b'{', b'*', .., b'}'] | [b'*', ..] => Some("{*}"),
        [b'{', .., b'}'] | [b':', ..] => Some("{}"),
        _ => Some(segment),
    })
}
