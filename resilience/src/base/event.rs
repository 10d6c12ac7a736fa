//! What happened, for listeners and for `tracing`.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, PoisonError, RwLock};
use std::time::Duration;

use tracing::field::DebugValue;
use tracing::level_filters::LevelFilter;

use crate::base::failures::RecentFailures;
use crate::base::rejection::Rejection;

/// The state of a circuit.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum CircuitState {
    /// Calls pass and are counted.
    Closed,
    /// Calls are refused. The state lasts, even past the break, until a probe is admitted.
    Open,
    /// Probes are finding out whether the dependency is back.
    HalfOpen,
    /// Calls are refused until the circuit is reset.
    ForcedOpen,
    /// Calls pass, whatever happens, until the circuit is reset.
    ForcedClosed,
}

impl CircuitState {
    /// Every state.
    pub const ALL: [Self; 5] = [Self::Closed, Self::Open, Self::HalfOpen, Self::ForcedOpen, Self::ForcedClosed];

    /// The state as logs and metrics spell it, such as `half_open`.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Closed => "closed",
            Self::Open => "open",
            Self::HalfOpen => "half_open",
            Self::ForcedOpen => "forced_open",
            Self::ForcedClosed => "forced_closed",
        }
    }
}

/// Why a circuit came to its state.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Cause {
    /// It is new.
    Created,
    /// Failures reached `failure_ratio`.
    FailureRatio,
    /// Failures reached `failure_count`.
    FailureCount,
    /// Failures reached `consecutive_failures`.
    ConsecutiveFailures,
    /// Only failures came for `outage_after`.
    Outage,
    /// Attempts waited for `stall_after`, and none had an answer.
    Stalled,
    /// Slow calls reached `slow_ratio`.
    SlowCalls,
    /// The break ended, and a probe was admitted.
    BreakEnded,
    /// A probe failed or was slow, or a failure followed the permanent error that had closed it.
    ProbeFailed,
    /// Every probe succeeded, or an attempt that had stalled was answered.
    ProbesSucceeded,
    /// It was forced, by hand or by `mode`.
    Forced,
    /// It was reset, or is no longer forced.
    Reset,
    /// It is shared, and the fleet's circuit opened.
    Fleet,
}

impl Cause {
    /// The cause as logs spell it, such as `failure_ratio`.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Created => "created",
            Self::FailureRatio => "failure_ratio",
            Self::FailureCount => "failure_count",
            Self::ConsecutiveFailures => "consecutive_failures",
            Self::Outage => "outage",
            Self::Stalled => "stalled",
            Self::SlowCalls => "slow_calls",
            Self::BreakEnded => "break_ended",
            Self::ProbeFailed => "probe_failed",
            Self::ProbesSucceeded => "probes_succeeded",
            Self::Forced => "forced",
            Self::Reset => "reset",
            Self::Fleet => "fleet",
        }
    }
}

/// Something that a policy did. No event holds a call's arguments. An `error` and a `key` are there only after
/// [`report_error_text`](crate::Registry::report_error_text) and [`report_keys`](crate::Registry::report_keys).
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Event {
    /// An attempt failed, and another follows.
    #[non_exhaustive]
    Retry {
        /// The policy's name.
        policy: Arc<str>,
        /// The number of the attempt that failed, from 1.
        attempt: u32,
        /// The backoff before the next.
        wait: Duration,
        /// The failure's [kind](crate::Verdict::kind).
        kind: &'static str,
        /// The text of the call's last error.
        error: Option<Arc<str>>,
        /// The call's key.
        key: Option<Arc<str>>,
    },
    /// An extra attempt started.
    #[non_exhaustive]
    Hedge {
        /// The policy's name.
        policy: Arc<str>,
        /// The number of the new attempt, from 2.
        attempt: u32,
    },
    /// A circuit changed its state.
    #[non_exhaustive]
    StateChanged {
        /// The circuit's name.
        circuit: Arc<str>,
        /// The old state.
        from: CircuitState,
        /// The new state.
        to: CircuitState,
        /// Why.
        cause: Cause,
        /// Whether it was the circuit of one key.
        keyed: bool,
        /// That key, if a call with it has failed.
        key: Option<Arc<str>>,
        /// What was failing, if it has opened.
        failures: RecentFailures,
        /// The reason that was given for a force.
        reason: Option<Arc<str>>,
    },
    /// An attempt was refused.
    #[non_exhaustive]
    Rejected {
        /// The policy's name.
        policy: Arc<str>,
        /// What refused it.
        rejection: Rejection,
    },
    /// An attempt ran past its timeout, or a call past its deadline.
    #[non_exhaustive]
    TimedOut {
        /// The policy's name.
        policy: Arc<str>,
        /// Which of the two.
        rejection: Rejection,
    },
    /// A call turned to its fallback.
    #[non_exhaustive]
    Fallback {
        /// The policy's name.
        policy: Arc<str>,
        /// The [kind](crate::Verdict::kind) of the failure, or of the rejection, such as `circuit_open`.
        kind: &'static str,
        /// The text of the call's last error.
        error: Option<Arc<str>>,
        /// The call's key.
        key: Option<Arc<str>>,
    },
    /// A configuration took effect that differs from the last, or that follows a failure.
    #[non_exhaustive]
    Reloaded {
        /// The file's path, or the format of a text.
        source: Arc<str>,
        /// The number of values that were set, changed or removed.
        changes: usize,
    },
    /// A configuration was refused, and the last good one stays in force.
    #[non_exhaustive]
    ReloadFailed {
        /// The file's path, or the format of a text.
        source: Arc<str>,
        /// What is wrong with it.
        error: super::error::Error,
    },
}

impl Event {
    /// Whether it can come with every call, and so in floods.
    pub(crate) fn is_per_call(&self) -> bool {
        !matches!(self, Self::StateChanged { .. } | Self::Reloaded { .. } | Self::ReloadFailed { .. })
    }

    /// Whether it is a step within an outage, of which there can be several a second.
    pub(crate) fn is_probing(&self) -> bool {
        use CircuitState::{HalfOpen, Open};
        matches!(self, Self::StateChanged { from: Open | HalfOpen, to: Open | HalfOpen, .. })
    }

    /// A circuit that reopens after a doubtful recovery goes on with its last outage.
    pub(crate) fn begins_outage(&self) -> bool {
        use CircuitState::{Closed, Open};
        matches!(self, Self::StateChanged { from: Closed, to: Open, cause, .. } if *cause != Cause::ProbeFailed)
    }

    /// What happens once per refused call is `TRACE`, so that an open circuit floods no log.
    fn trace(&self) {
        use tracing::{debug, info, trace, warn};
        match self {
            Self::Retry { policy, attempt, wait, kind, error, key } => {
                debug!(?policy, attempt, ?wait, kind, error = quoted(error), key = quoted(key), "retrying");
            }
            Self::Hedge { policy, attempt } => debug!(?policy, attempt, "hedging"),
            Self::StateChanged { circuit, from, to, cause, keyed, key, failures, reason } => {
                let alarming = self.begins_outage() || *to == CircuitState::ForcedOpen;
                // Keys are many, so of each only the start and the end of an outage stand out.
                let is_edge =
                    (*from, *to) == (CircuitState::Closed, CircuitState::Open) || *cause == Cause::ProbesSucceeded;
                let subject = if *keyed { "the circuit of a key" } else { "circuit" };
                let (from, to, cause) = (from.as_str(), to.as_str(), cause.as_str());
                let (key, error, reason) = (quoted(key), quoted(&failures.last_error), quoted(reason));
                let failures = (!failures.kinds.is_empty()).then(|| failures.to_string());
                match (!self.is_probing() && (!keyed || is_edge), alarming) {
                    (false, _) => debug!(?circuit, key, from, to, cause, failures, error, reason, "{subject} is {to}"),
                    (true, true) => warn!(?circuit, key, from, to, cause, failures, error, reason, "{subject} is {to}"),
                    (true, false) => {
                        info!(?circuit, key, from, to, cause, failures, error, reason, "{subject} is {to}")
                    }
                }
            }
            Self::Rejected { policy, rejection } => {
                trace!(?policy, kind = rejection.kind().as_str(), by = rejection.name(), "rejected");
            }
            Self::TimedOut { policy, rejection } => debug!(?policy, kind = rejection.kind().as_str(), "timed out"),
            Self::Fallback { policy, kind, error, key } => {
                trace!(?policy, kind, error = quoted(error), key = quoted(key), "falling back");
            }
            Self::Reloaded { source, changes } => info!(?source, changes, "configuration applied"),
            Self::ReloadFailed { source, error } => {
                tracing::error!(?source, problems = ?error.problems(), "configuration refused; the last good one stays");
            }
        }
    }
}

/// A user's text as a field of a log, where it can start no line of its own.
pub(crate) fn quoted(text: &Option<Arc<str>>) -> Option<DebugValue<&str>> {
    text.as_deref().map(tracing::field::debug)
}

/// Runs a subscriber or a listener. The panic hook has reported a panic already, and the call is not at fault.
pub(crate) fn harmlessly(observe: impl FnOnce()) {
    let _ = catch_unwind(AssertUnwindSafe(observe));
}

/// Identifies a listener, so that it can be removed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ListenerId(u64);

/// The events that a listener is given.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Interest {
    Everything,
    /// Not those of single calls, which then need not even be made.
    Changes,
}

type Listener = (ListenerId, Interest, Arc<dyn Fn(&Event) + Send + Sync>);

/// A registry's listeners.
#[derive(Default)]
pub(crate) struct Events {
    /// Replaced whole, so that listeners run outside the lock.
    listeners: RwLock<Arc<[Listener]>>,
    /// Whether any wants the events of calls. Relaxed: an event that races with `listen` may miss it either way.
    heard: AtomicBool,
}

impl Events {
    pub fn listen(&self, listener: impl Fn(&Event) + Send + Sync + 'static) -> ListenerId {
        self.listen_to(Interest::Everything, listener)
    }

    pub fn listen_to(&self, interest: Interest, listener: impl Fn(&Event) + Send + Sync + 'static) -> ListenerId {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        let id = ListenerId(NEXT.fetch_add(1, Ordering::SeqCst));
        self.edit(|listeners| listeners.push((id, interest, Arc::new(listener))));
        id
    }

    pub fn forget(&self, id: ListenerId) {
        self.edit(|listeners| listeners.retain(|listener| listener.0 != id));
    }

    fn edit(&self, edit: impl FnOnce(&mut Vec<Listener>)) {
        let mut current = self.listeners.write().unwrap_or_else(PoisonError::into_inner);
        let mut listeners = current.to_vec();
        edit(&mut listeners);
        self.heard.store(listeners.iter().any(|listener| listener.1 == Interest::Everything), Ordering::Relaxed);
        let old = std::mem::replace(&mut *current, listeners.into());
        // Dropping a listener runs its code.
        drop(current);
        drop(old);
    }

    /// Emits one of the events of a single call, without even making it if nobody would see it.
    #[inline]
    pub fn emit_with(&self, event: impl FnOnce() -> Event) {
        if self.is_heard() {
            self.emit(&event());
        }
    }

    /// Whether anybody would see the events of a single call.
    #[inline]
    pub fn is_heard(&self) -> bool {
        self.heard.load(Ordering::Relaxed) || LevelFilter::current() >= LevelFilter::DEBUG
    }

    /// Never call this under a lock.
    pub fn emit(&self, event: &Event) {
        harmlessly(|| event.trace());
        let for_all = !event.is_per_call();
        if for_all || self.heard.load(Ordering::Relaxed) {
            let listeners = self.listeners.read().unwrap_or_else(PoisonError::into_inner).clone();
            for (_, _, listener) in listeners.iter().filter(|listener| for_all || listener.1 == Interest::Everything) {
                harmlessly(|| listener(event));
            }
        }
    }
}
