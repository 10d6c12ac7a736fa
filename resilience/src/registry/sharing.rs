//! Which states a fleet shares, and what is wrong with sharing them.

use super::layer::StateId;
use super::live::Live;
use crate::options::{Group, Options, Value};

/// A registry's part in a fleet.
pub(super) struct Membership {
    /// The expected size of the fleet.
    pub instances: u32,
    pub task: TaskHealth,
}

/// Of the background task that exchanges state with Redis.
#[derive(Clone, Copy, PartialEq, Eq)]
#[cfg_attr(not(feature = "redis"), expect(dead_code, reason = "only a fleet has one"))]
pub(crate) enum TaskHealth {
    Running,
    /// It goes on, but Redis has not answered since.
    Panicked,
    Stopped,
}

impl TaskHealth {
    pub fn problem(self) -> Option<&'static str> {
        match self {
            Self::Running => None,
            Self::Panicked => Some(
                "the fleet's task has panicked and keeps trying, so shared state is on its own. For TLS, turn on the \
                 `redis-tls` feature",
            ),
            Self::Stopped => Some("the fleet's task has ended with its runtime, so shared state is on its own"),
        }
    }
}

pub(super) fn is_shared(kind: Group, options: &Options) -> bool {
    let key = match kind {
        Group::Circuit => const { Group::Circuit.key("shared") },
        Group::RateLimit => const { Group::RateLimit.key("shared") },
        _ => return false,
    };
    options.value(key) == Some(&Value::Flag(true))
}

impl Live {
    /// Has a state do what its being `shared`, or no longer, asks of it in a fleet.
    pub fn match_to_fleet(&self, state: &StateId) {
        let Some(fleet) = &self.fleet else { return };
        let is_shared = self.shared.contains(state);
        let is_exchanged = is_shared && fleet.task != TaskHealth::Stopped;
        match (state.kind, self.circuits.get(&state.name), self.rate_limits.get(&state.name)) {
            (Group::Circuit, Some(circuit), _) => circuit.list_keys(is_exchanged),
            (Group::RateLimit, _, Some(limit)) => {
                if is_shared && limit.unkeyed.share_among(fleet.instances) {
                    limit.for_each(|_, of_key| of_key.share_key_among(fleet.instances));
                }
                limit.list_keys(is_exchanged);
            }
            _ => {}
        }
    }

    /// What only shows at run time.
    pub fn sharing_problems(&self) -> Vec<String> {
        let fix = "Call `Registry::join_fleet`, which the `redis` feature adds";
        let no_store = |state| format!("{state}: it is `shared`, but there is no store, so it is local. {fix}");
        match &self.fleet {
            Some(fleet) => fleet.task.problem().map(str::to_owned).into_iter().collect(),
            None => self.shared.iter().map(no_store).collect(),
        }
    }
}
