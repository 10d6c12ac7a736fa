//! What can be wrong with how policies are defined, and when two problems are the same one.

use std::sync::Arc;

use super::layer::StateId;
use crate::options::{Conflict, Contradiction, Group, Key, Mistake, Origin};

/// Something wrong with one policy or state.
#[derive(Clone)]
pub(super) struct Problem {
    pub subject: Subject,
    pub kind: ProblemKind,
    pub text: String,
    /// False for a name that may yet be defined.
    pub blocks: bool,
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Subject {
    Policy(Arc<str>),
    State(StateId),
}

/// Each has the places that cause it, so that a file's mistake does not pass for a like one in the code.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum ProblemKind {
    Conflict(Key, [Origin; 2]),
    Contradiction(Mistake<'static>, Vec<Origin>),
    /// A group, or one option of it, is more than the function with this site id can do.
    Overreach {
        function: usize,
        group: Group,
        key: Option<Key>,
        origin: Origin,
    },
    UndoneIdempotency(Origin),
    EndlessAncestry(Origin),
    /// The function with this site id refers to the policy.
    UndefinedPolicy(usize),
    UndefinedParent(Arc<str>, Origin),
    UndefinedLimit(Arc<str>, Origin),
}

/// What is wrong and the words for it, from code that need not know whose problem it is.
pub(super) struct Defect {
    pub kind: ProblemKind,
    pub text: String,
}

impl Problem {
    /// Equal for the same problem in two models, however it is worded.
    #[cfg_attr(not(feature = "config"), expect(dead_code, reason = "only a reload compares models"))]
    pub fn identity(&self) -> (&Subject, &ProblemKind) {
        (&self.subject, &self.kind)
    }
}

impl Defect {
    pub fn of_policy(self, name: &Arc<str>, blocks: bool) -> Problem {
        let text = format!("policy `{name}`: {}", self.text);
        Problem { subject: Subject::Policy(name.clone()), kind: self.kind, text, blocks }
    }

    pub fn of_state(self, state: &StateId) -> Problem {
        let text = format!("{state}: {}", self.text);
        Problem { subject: Subject::State(state.clone()), kind: self.kind, text, blocks: true }
    }
}

impl From<&Conflict> for Defect {
    fn from(conflict: &Conflict) -> Self {
        let origins = [conflict.held.origin.clone(), conflict.other.origin.clone()];
        Self { kind: ProblemKind::Conflict(conflict.key, origins), text: conflict.to_string() }
    }
}

impl From<Contradiction> for Defect {
    fn from(Contradiction { mistake, origins, text }: Contradiction) -> Self {
        Self { kind: ProblemKind::Contradiction(mistake, origins), text }
    }
}
