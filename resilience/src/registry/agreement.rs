//! What a policy's code has agreed to send twice. A file, a variable or an override tunes that, and never widens it.
//!
//! What goes beyond it is ignored with a warning, and not refused: one policy may serve reads and writes alike.

use std::sync::Arc;

use super::site::Function;
use crate::engine::Consent;
use crate::options::{Group, Key, Options, Value};

/// The options that say which HTTP requests are safe to send twice.
const SAFE_REQUESTS: [Key; 2] = [Group::Http.key("retry_methods"), Group::Http.key("idempotency_header")];
const REPEATS: [Group; 2] = [Group::Retry, Group::Hedge];

#[derive(Default)]
pub(super) struct Agreement {
    /// The code of the policy, or of an ancestor that the code gives it, has `retry` or `hedge`.
    repeats: bool,
    /// `None` unless a builder defines the policy. Whoever fetches any other by name takes it as it is.
    built: Option<Built>,
}

struct Built {
    vouches: bool,
    http: Options,
}

impl Agreement {
    /// `code` is what the code says of the policy and then of each ancestor, and `built` is the builder's part of it.
    pub fn new(code: &[&Options], built: Option<&Options>) -> Self {
        let built = built.map(|built| {
            let mut http = Options::default();
            code.iter().for_each(|set| http.inherit(&set.select(|group| group == Group::Http, |_| true)));
            http.fill(Group::Http, &Options::default());
            Built { vouches: built.vouches(), http }
        });
        Self { repeats: code.iter().any(|set| REPEATS.iter().any(|group| set.has(*group))), built }
    }

    pub fn of_function(&self, function: &Function) -> Consent {
        self.consent(function.vouches)
    }

    pub fn of_handles(&self) -> Consent {
        self.built.as_ref().map_or(Consent::Repeats, |built| self.consent(built.vouches))
    }

    fn consent(&self, vouches: bool) -> Consent {
        match (vouches, self.repeats) {
            (true, _) => Consent::Vouches,
            (false, true) => Consent::Repeats,
            (false, false) => Consent::None,
        }
    }

    /// The options, with the code's own value for any that would make more requests safe to send twice.
    pub fn limit(&self, options: &Options) -> Options {
        let mut limited = options.select(|_| true, |key| !self.is_widened(key, options));
        self.built.iter().for_each(|built| limited.inherit(&built.http));
        limited
    }

    fn is_widened(&self, key: Key, options: &Options) -> bool {
        let Some(built) = self.built.as_ref().filter(|_| SAFE_REQUESTS.contains(&key)) else { return false };
        match (options.value(key), built.http.value(key)) {
            (Some(Value::Methods(asked)), Some(Value::Methods(agreed))) => {
                asked.iter().any(|one| !agreed.contains(one))
            }
            (asked @ Some(Value::Text(_)), agreed) => asked != agreed,
            _ => false,
        }
    }

    /// What `options` ask for in vain, and how the code can agree to it.
    pub fn warnings(&self, options: &Options, functions: &[Arc<Function>]) -> Vec<String> {
        let mut warnings = Vec::new();
        for (key, setting) in options.iter().filter(|(key, _)| self.is_widened(*key, options)) {
            warnings.push(format!("`{key}` is {setting}, but only the builder can make more requests safe to repeat"));
        }
        let asked = REPEATS.into_iter().find_map(|group| Some((group, options.group(group)?)));
        let Some((group, origin)) = asked.filter(|_| !self.repeats && !options.is_unsafe()) else { return warnings };
        let name = group.name();
        let mut warn = |whom: &str, fix: &str| {
            warnings
                .push(format!("`{name}` from {origin} does not repeat {whom}. If that is safe to run twice, {fix}"));
        };
        if self.built.is_some() {
            warn("the body of `run` or `stream`", &format!("add `{name}` to the builder"));
        }
        for function in functions.iter().filter(|function| function.can_retry() && group == Group::Retry) {
            let whom = format!("`{}` at {}", function.path, function.origin);
            warn(&whom, "give its attribute `retry`, with `extends` in place of a bare `policy`");
        }
        warnings
    }
}
