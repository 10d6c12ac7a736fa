//! What a policy's code has agreed to send twice. A file, a variable or an override tunes that, and never widens it.
//!
//! What goes beyond it is ignored with a warning, and not refused: one policy may serve reads and writes alike.

use std::sync::Arc;

use super::site::Function;
use crate::engine::Consent;
use crate::options::{Group, Options};

const REPEATS: [Group; 2] = [Group::Retry, Group::Hedge];

#[derive(Default)]
pub(super) struct Agreement {
    /// The code of the policy, or of an ancestor that the code gives it, has `retry` or `hedge`.
    repeats: bool,
    /// Whether the builder vouches, if one defines the policy. Whoever fetches any other by name takes it as it is.
    built: Option<bool>,
}

impl Agreement {
    /// `code` is what the code says of the policy and then of each ancestor, and `built` is the builder's part of it.
    pub fn new(code: &[&Options], built: Option<&Options>) -> Self {
        let repeats = code.iter().any(|set| REPEATS.iter().any(|group| set.has(*group)));
        Self { repeats, built: built.map(Options::vouches) }
    }

    pub fn of_function(&self, function: &Function) -> Consent {
        self.consent(function.vouches)
    }

    pub fn of_handles(&self) -> Consent {
        self.built.map_or(Consent::Repeats, |vouches| self.consent(vouches))
    }

    fn consent(&self, vouches: bool) -> Consent {
        match (vouches, self.repeats) {
            (true, _) => Consent::Vouches,
            (false, true) => Consent::Repeats,
            (false, false) => Consent::None,
        }
    }

    /// What `options` ask for in vain, and how the code can agree to it.
    pub fn warnings(&self, options: &Options, functions: &[Arc<Function>]) -> Vec<String> {
        let mut warnings = Vec::new();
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
