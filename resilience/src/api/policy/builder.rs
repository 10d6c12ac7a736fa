//! Defines a policy at run time.

use std::borrow::Borrow;
use std::panic::Location;
use std::time::Duration;

use super::Policy;
use crate::base::error::Error;
use crate::options::{
    Bulkhead, Circuit, Entry, Hedge, Http, Input, Options, Origin, RateLimit, Retry, Streaming, constant, name_mistake,
    policy_off_setters,
};
use crate::registry::{Registry, registry};

/// The definition of a [`Policy`]. Nothing is checked until it is built, and the order of the methods does not matter.
#[derive(Clone, Debug)]
#[must_use = "a builder does nothing until it is built"]
pub struct PolicyBuilder {
    name: String,
    origin: Origin,
    options: Options,
    mistakes: Vec<String>,
}

impl PolicyBuilder {
    #[track_caller]
    pub(super) fn new(name: String) -> Self {
        let caller = Location::caller();
        let origin = Origin::Code { file: caller.file(), line: caller.line() };
        let mistakes = Vec::from_iter(name_mistake(&name).map(str::to_owned));
        Self { name, origin, options: Options::default(), mistakes }
    }

    fn with(mut self, word: &str, input: Input<'_>) -> Self {
        let added = self.options.add(Entry { word, inner: None, input }, &self.origin, &[]);
        self.mistakes.extend(added.err());
        self
    }

    fn turn_off(self, word: &str) -> Self {
        self.with(word, Input::Flag(false))
    }

    /// Adds a circuit: a name, which refers to that circuit, or a [`Circuit`] with options.
    pub fn circuit(self, circuit: impl Into<Circuit>) -> Self {
        self.with("circuit", constant(&circuit.into()).input())
    }

    /// Adds retries.
    pub fn retry(self, retry: Retry) -> Self {
        self.with("retry", constant(&retry).input())
    }

    /// Adds a bulkhead: a name, which refers to that bulkhead, or a [`Bulkhead`] with options.
    pub fn bulkhead(self, bulkhead: impl Into<Bulkhead>) -> Self {
        self.with("bulkhead", constant(&bulkhead.into()).input())
    }

    /// Adds a rate limit: a name, which refers to that limit, or a [`RateLimit`] with options.
    pub fn rate_limit(self, limit: impl Into<RateLimit>) -> Self {
        self.with("rate_limit", constant(&limit.into()).input())
    }

    /// Adds hedging, which cannot be combined with retries.
    pub fn hedge(self, hedge: Hedge) -> Self {
        self.with("hedge", constant(&hedge).input())
    }

    /// Sets the timeouts of streamed results.
    pub fn stream(self, streaming: Streaming) -> Self {
        self.with("stream", constant(&streaming).input())
    }

    /// Sets the rules of the HTTP adapters.
    pub fn http(self, http: Http) -> Self {
        self.with("http", constant(&http).input())
    }

    /// Injects faults.
    #[cfg(feature = "chaos")]
    pub fn chaos(self, chaos: crate::options::Chaos) -> Self {
        self.with("chaos", constant(&chaos).input())
    }

    /// Limits each attempt, from when its body starts.
    pub fn timeout(self, timeout: Duration) -> Self {
        self.with("timeout", Input::Duration(timeout))
    }

    /// Limits the whole call: queues, attempts and backoff.
    pub fn deadline(self, deadline: Duration) -> Self {
        self.with("deadline", Input::Duration(deadline))
    }

    /// Lets a call wait this long, in all, where it would be refused: for the circuit, for tokens, for a slot, or for a
    /// server's hint beyond `max_delay`. [`Duration::MAX`] is for ever.
    ///
    /// The wait holds nothing, and uses no attempt, no budget and no place in a bulkhead's `queue`. It stands behind calls
    /// that have no patience, and ends at the `deadline`. When a circuit closes, one waiter goes, and each answer lets two
    /// more follow. If no answer comes, one more goes each second.
    pub fn patience(self, patience: Duration) -> Self {
        self.with("patience", Input::Duration(patience))
    }

    policy_off_setters!();

    /// Bounds the states that keys create. Default: 10,000.
    pub fn max_keys(self, max_keys: u32) -> Self {
        self.with("max_keys", Input::Whole(max_keys.into()))
    }

    /// Starts from the options and states of another policy.
    pub fn extends(self, parent: impl AsRef<str>) -> Self {
        self.with("extends", Input::Text(parent.as_ref(), None))
    }

    /// Defines the policy in the global registry. See [`build_in`](Self::build_in).
    ///
    /// # Errors
    ///
    /// As for [`build_in`](Self::build_in).
    pub fn build(self) -> Result<Policy, Error> {
        self.build_in(registry())
    }

    /// Defines the policy. Building a name again replaces what was built under it: existing handles follow, and every
    /// circuit, permit and count carries on.
    ///
    /// # Errors
    ///
    /// If an option is out of range, contradicts another, or conflicts with another definition. Nothing changes then.
    pub fn build_in(self, registry: impl Borrow<Registry>) -> Result<Policy, Error> {
        let Self { name, origin, options, mistakes } = self;
        Error::unless_empty(mistakes.iter().map(|mistake| format!("policy `{name:.250}` at {origin}: {mistake}")))?;
        let plans = registry.borrow().define(&name, options)?;
        Ok(Policy { name: name.into(), plans })
    }
}
