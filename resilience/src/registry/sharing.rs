//! Which states a fleet shares, and what is wrong with sharing them.

use std::sync::Arc;

use super::layer::StateId;
use super::live::Live;
use super::model::Model;
use super::problem::{Defect, ProblemKind};
use crate::mechanism::keyed::{Keyed, State};
use crate::options::{Group, Options, Origin, Value};

pub(super) fn is_shared(kind: Group, options: &Options) -> bool {
    let key = match kind {
        Group::Circuit => const { Group::Circuit.key("shared") },
        Group::RateLimit => const { Group::RateLimit.key("shared") },
        _ => return false,
    };
    options.value(key) == Some(&Value::Flag(true))
}

fn split_by(whose_key: &str) -> String {
    format!("it is `shared`, so {whose_key} cannot split it. Set `per_key = false`, or don't share it")
}

impl Model {
    /// The problem, if the state is shared and what is written has keys split it.
    pub(super) fn shared_and_split(&self, state: &StateId, options: &Options) -> Option<Defect> {
        if !is_shared(state.kind, options) {
            return None;
        }
        let defect = |origin: &Origin, whose_key: String| Defect {
            kind: ProblemKind::SharedAndSplit(origin.clone()),
            text: split_by(&whose_key),
        };
        if let Some(per_key) = options.get(state.kind.key("per_key")).filter(|set| set.origin != Origin::BuiltIn) {
            let split = per_key.value == Value::Flag(true);
            return split.then(|| defect(&per_key.origin, format!("`per_key = true` from {}", per_key.origin)));
        }
        let splits = |policy: &&str| {
            let used = self.policy(policy).and_then(|resolved| resolved.used(state.kind));
            used.is_some_and(|used| used.state == *state && (state.kind == Group::Circuit || !used.named))
        };
        let function = self.keyed_functions().find(|(policy, _)| splits(policy))?.1;
        Some(defect(&function.origin, format!("the `key` of `{}` at {}", function.path, function.origin)))
    }
}

impl Live {
    /// What only shows at run time: a missing store, and keys that calls have given.
    pub fn sharing_problems(&self) -> Vec<String> {
        fn met_key<S: State>(keyed: Option<&Arc<Keyed<S>>>) -> bool {
            keyed.is_some_and(|keyed| keyed.has_refused_a_key())
        }
        let mut problems = Vec::new();
        for state in &self.shared {
            if self.instances.is_none() {
                let fix = "Call `Registry::join_fleet`, which the `redis` feature adds";
                problems.push(format!("{state}: it is `shared`, but there is no store, so it is local. {fix}"));
            }
            let met_key = match state.kind {
                Group::Circuit => met_key(self.circuits.get(&state.name)),
                _ => met_key(self.rate_limits.get(&state.name)),
            };
            problems.extend(met_key.then(|| format!("{state}: {}", split_by("the `key` that a call gave"))));
        }
        problems
    }
}
