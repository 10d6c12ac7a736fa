//! Options by name, from one source outside the code.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use crate::options::{Group, Options};

/// A circuit, a bulkhead or a rate limit, by name.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct StateId {
    pub kind: Group,
    pub name: Arc<str>,
}

impl fmt::Display for StateId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} `{}`", self.kind.name().replace('_', " "), self.name)
    }
}

/// A file with its environment, or an operator's overrides.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Layer {
    pub defaults: Options,
    pub policies: BTreeMap<Arc<str>, Options>,
    pub states: BTreeMap<StateId, Options>,
}
