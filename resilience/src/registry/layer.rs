//! Options by name, from one source outside the code.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use crate::base::failures::Detail;
use crate::options::{Group, Options, Origin};

/// A circuit, a bulkhead or a rate limit, by name.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct StateId {
    pub kind: Group,
    pub name: Arc<str>,
}

impl StateId {
    pub fn folded(&self) -> Self {
        Self { kind: self.kind, name: fold(&self.name).into() }
    }
}

impl fmt::Display for StateId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} `{}`", self.kind.name().replace('_', " "), self.name)
    }
}

/// A file, the environment, or an operator's overrides.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Layer {
    pub defaults: Options,
    pub policies: BTreeMap<Arc<str>, Options>,
    pub states: BTreeMap<StateId, Options>,
    pub switches: BTreeMap<Detail, (bool, Origin)>,
}

/// A file with its environment.
#[cfg(feature = "config")]
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Loaded {
    pub file: Layer,
    /// Its names are [folded](fold), and matched when needed, so that it reaches policies that are built later.
    pub environment: Layer,
}

/// A name as an environment variable can spell it: `orders.fetch` is `ORDERS_FETCH`.
pub(crate) fn fold(name: &str) -> String {
    let words = name.split(|letter: char| !letter.is_alphanumeric()).filter(|word| !word.is_empty());
    words.collect::<Vec<_>>().join("_").to_uppercase()
}

/// The section of a file that has the named entries of this kind.
pub(crate) fn section(kind: Group) -> &'static str {
    match kind {
        Group::Circuit => "circuits",
        Group::Bulkhead => "bulkheads",
        Group::RateLimit => "rate_limits",
        _ => "policies",
    }
}

/// Keys as TOML would join them: `policies."orders.fetch".timeout`.
pub(crate) fn key_path(keys: &[&str]) -> String {
    let spell = |key: &&str| {
        let key = &key[..key.floor_char_boundary(250)];
        let bare = !key.is_empty() && key.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-".contains(&byte));
        if bare { key.to_owned() } else { format!("{key:?}") }
    };
    keys.iter().map(spell).collect::<Vec<_>>().join(".")
}
