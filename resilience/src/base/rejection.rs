//! The error of a call that a policy refused or cut short.

use std::error::Error;
use std::sync::Arc;
use std::time::Duration;
use std::{fmt, io};

use super::classify::Marked;
use super::name::Name;

/// Why a call was refused or cut short.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum RejectionKind {
    /// The circuit is open, has no probe to spare, or is still ramping up.
    CircuitOpen,
    /// The bulkhead's queue is full, or no slot came free within `max_wait`.
    BulkheadFull,
    /// The rate limit lacks the tokens.
    RateLimited,
    /// The attempt ran past its `timeout`, or had stalled and was cut short.
    TimedOut,
    /// The call ran past its `deadline`.
    DeadlineExceeded,
    /// Nothing defines the policy or the rate limit that the call refers to.
    UnknownPolicy,
    /// The `chaos` options failed the attempt on purpose.
    Injected,
    /// [`Replicas::pick`](crate::Replicas::pick) found the set empty.
    NoReplicas,
}

impl RejectionKind {
    /// Those that a policy gives, and counts.
    pub(crate) const ALL: [Self; 7] = [
        Self::CircuitOpen,
        Self::BulkheadFull,
        Self::RateLimited,
        Self::TimedOut,
        Self::DeadlineExceeded,
        Self::UnknownPolicy,
        Self::Injected,
    ];

    /// The kind as logs and metrics spell it, such as `circuit_open`.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::CircuitOpen => "circuit_open",
            Self::BulkheadFull => "bulkhead_full",
            Self::RateLimited => "rate_limited",
            Self::TimedOut => "timed_out",
            Self::DeadlineExceeded => "deadline_exceeded",
            Self::UnknownPolicy => "unknown_policy",
            Self::Injected => "injected",
            Self::NoReplicas => "no_replicas",
        }
    }

    pub(crate) fn is_timeout(self) -> bool {
        matches!(self, Self::TimedOut | Self::DeadlineExceeded)
    }
}

/// A call that a policy refused or cut short. It enters your own error type through `From`.
///
/// If an earlier attempt of the call failed, the last of its [sources](Error::source) has the text of that error. It is
/// for the caller alone, and goes into no event, log or response.
#[derive(Clone, PartialEq, Eq)]
pub struct Rejection(Details);

/// The source of every [`Rejection`]. `#[error(transparent)]` hides the rejection itself from a walk of the source
/// chain, but not its source.
#[derive(Clone, Debug)]
pub(crate) struct Details {
    pub kind: RejectionKind,
    name: Name,
    retry_after: Option<Duration>,
    pub circumstances: Circumstances,
}

/// Rejections are equal whatever their calls had been through.
impl PartialEq for Details {
    fn eq(&self, other: &Self) -> bool {
        (self.kind, &*self.name, self.retry_after) == (other.kind, &*other.name, other.retry_after)
    }
}

impl Eq for Details {}

/// What the call had been through.
#[derive(Clone, Debug)]
pub(crate) struct Circumstances {
    pub attempts: u32,
    pub may_have_run: bool,
    /// Time ran out, but not because the dependency was slow.
    pub is_excused: bool,
    pub last_error: Option<LastError>,
}

/// The text of an attempt's error. The error itself is gone, since it may have held a connection.
#[derive(Clone)]
pub(crate) struct LastError(Arc<String>);

impl LastError {
    pub fn new(mut text: String) -> Self {
        /// An error may quote a whole response.
        const LONGEST: usize = 4_096;
        text.truncate(text.floor_char_boundary(LONGEST));
        text.shrink_to_fit();
        Self(Arc::new(text))
    }

    pub fn text(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for LastError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "an earlier attempt failed: {}", self.0)
    }
}

impl fmt::Debug for LastError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("LastError").finish_non_exhaustive()
    }
}

impl Error for LastError {}

impl Rejection {
    /// A rejection such as a policy would return, to test the code that handles one. `name` is that of the circuit,
    /// bulkhead, rate limit or policy.
    ///
    /// ```
    /// use resilience::{Rejection, RejectionKind};
    ///
    /// let rejection = Rejection::new(RejectionKind::CircuitOpen, "orders");
    /// assert_eq!(rejection.to_string(), "circuit `orders` is open");
    /// ```
    pub fn new(kind: RejectionKind, name: impl AsRef<str>) -> Self {
        let may_have_run = kind.is_timeout();
        let circumstances =
            Circumstances { attempts: may_have_run.into(), may_have_run, is_excused: false, last_error: None };
        Self::of_call(kind, Name::new(&name.as_ref().into()), None, circumstances)
    }

    /// Sets what [`retry_after`](Self::retry_after) returns. Without it, a [`RateLimited`](RejectionKind::RateLimited)
    /// call is one that can never be admitted.
    #[must_use]
    pub fn retry_in(mut self, wait: Duration) -> Self {
        self.0.retry_after = Some(wait);
        self
    }

    #[inline]
    pub(crate) fn of_call(
        kind: RejectionKind,
        name: Name,
        retry_after: Option<Duration>,
        circumstances: Circumstances,
    ) -> Self {
        Self(Details { kind, name, retry_after, circumstances })
    }

    /// For anyone but the caller.
    pub(crate) fn without_text(mut self) -> Self {
        self.0.circumstances.last_error = None;
        self
    }

    pub(crate) fn details(&self) -> &Details {
        &self.0
    }

    /// The rejection in an error's source chain, however it is wrapped.
    ///
    /// ```
    /// # use resilience::{Rejection, RejectionKind};
    /// fn is_open(error: &std::io::Error) -> bool {
    ///     Rejection::find(error).is_some_and(|rejection| rejection.kind() == RejectionKind::CircuitOpen)
    /// }
    /// ```
    pub fn find(error: &(dyn Error + 'static)) -> Option<Self> {
        sources(error).find_map(|link| link.downcast_ref().cloned().map(Self))
    }

    /// Why the call was refused or cut short.
    pub fn kind(&self) -> RejectionKind {
        self.0.kind
    }

    /// The name of the circuit, bulkhead, rate limit or policy that did it.
    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// The time until a call may be admitted, where that is known. A circuit always gives one: the rest of its break, at
    /// most 1 s while a probe is out, and 30 s under a force that has no end.
    pub fn retry_after(&self) -> Option<Duration> {
        self.0.retry_after
    }

    /// How many attempts of the call ran, with one that this cut short.
    pub fn attempts(&self) -> u32 {
        self.0.circumstances.attempts
    }

    /// Whether the operation may have had its effect. An open circuit can refuse the retry of a payment whose first
    /// attempt was sent, so ask this, and not the kind, before you tell a customer that nothing was charged.
    ///
    /// It is `false` only if no attempt sent anything, and no call around this one had taken an unsafe step.
    pub fn may_have_run(&self) -> bool {
        self.0.circumstances.may_have_run
    }
}

/// An error and its sources, with the payloads of `io::Error`s and of marks, which `source` skips.
pub(crate) fn sources<'a>(error: &'a (dyn Error + 'static)) -> impl Iterator<Item = &'a (dyn Error + 'static)> {
    /// A chain may be a cycle.
    const LONGEST: usize = 64;
    let next = |link: &&'a (dyn Error + 'static)| match link.downcast_ref::<io::Error>() {
        Some(io) => io.get_ref().map(|payload| payload as _),
        None => Marked::inside(*link).or_else(|| (*link).source()),
    };
    std::iter::successors(Some(error), next).take(LONGEST)
}

impl fmt::Display for Rejection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = self.name();
        match self.kind() {
            RejectionKind::CircuitOpen => write!(f, "circuit `{name}` is open"),
            RejectionKind::BulkheadFull => write!(f, "bulkhead `{name}` is full"),
            RejectionKind::RateLimited if self.retry_after().is_none() => {
                write!(f, "rate limit `{name}` can never admit the call: its cost is above `burst`")
            }
            RejectionKind::RateLimited => write!(f, "rate limit `{name}` is exceeded"),
            RejectionKind::TimedOut => write!(f, "an attempt of `{name}` timed out"),
            RejectionKind::DeadlineExceeded => write!(f, "a call of `{name}` ran past its deadline"),
            RejectionKind::UnknownPolicy => write!(f, "nothing defines `{name}`"),
            RejectionKind::Injected => write!(f, "chaos failed an attempt of `{name}`"),
            RejectionKind::NoReplicas => write!(f, "`{name}` has no replicas"),
        }?;
        self.retry_after().map_or(Ok(()), |wait| write!(f, "; retry after {wait:.1?}"))
    }
}

impl fmt::Debug for Rejection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Details { kind, name, retry_after, .. } = &self.0;
        f.debug_struct("Rejection").field("kind", kind).field("name", name).field("retry_after", retry_after).finish()
    }
}

impl Error for Rejection {
    fn source(&self) -> Option<&(dyn Error + 'static)> {
        Some(&self.0)
    }
}

impl fmt::Display for Details {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.kind.as_str())
    }
}

impl Error for Details {
    fn source(&self) -> Option<&(dyn Error + 'static)> {
        Some(self.circumstances.last_error.as_ref()?)
    }
}

impl From<Rejection> for io::Error {
    fn from(rejection: Rejection) -> Self {
        let kind = if rejection.kind().is_timeout() { io::ErrorKind::TimedOut } else { io::ErrorKind::Other };
        Self::new(kind, rejection)
    }
}

/// An error type that a [`Rejection`] can become. It exists for its message.
#[diagnostic::on_unimplemented(
    message = "the error type `{Self}` cannot hold a `Rejection`",
    label = "a call that is refused or times out has to be returned as this type",
    note = "add a variant such as `Rejected(#[from] resilience::Rejection)`, or implement `From<resilience::Rejection>`",
    note = "or return `anyhow::Error`, `Box<dyn Error>` or `io::Error`, which hold one already",
    note = "or convert it yourself with the `on_reject` option: `on_reject = |rejection| ...`"
)]
pub trait FromRejection {
    /// Converts the rejection.
    fn from_rejection(rejection: Rejection) -> Self;
}

#[diagnostic::do_not_recommend]
impl<E: From<Rejection>> FromRejection for E {
    fn from_rejection(rejection: Rejection) -> Self {
        rejection.into()
    }
}
