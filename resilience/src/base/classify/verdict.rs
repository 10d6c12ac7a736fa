//! The verdict on one attempt.

use std::time::Duration;

use super::FailureKind;

/// What an attempt's outcome means.
///
/// | Verdict | Retried | For the circuit | Fallback runs |
/// |---|---|---|---|
/// | [`success`](Self::success) | no | success | no |
/// | [`transient`](Self::transient) | yes | failure | yes |
/// | [`permanent`](Self::permanent) | no | success, unless [`not_sent`](Self::not_sent) | no |
/// | [`fatal`](Self::fatal) | no | failure | yes |
/// | [`conflict`](Self::conflict) | yes | not counted | yes |
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Verdict {
    class: Class,
    pub(crate) hint: Option<Duration>,
    pub(crate) not_sent: bool,
    kind: Option<FailureKind>,
}

/// The [kind](Verdict::kind) decides nothing, and is left out.
impl PartialEq for Verdict {
    fn eq(&self, other: &Self) -> bool {
        (self.class, self.hint, self.not_sent) == (other.class, other.hint, other.not_sent)
    }
}

impl Eq for Verdict {}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Class {
    Success,
    Transient,
    Permanent,
    Fatal,
    Conflict,
    /// A fatal error that is not counted.
    Excused,
    Refused,
    #[cfg_attr(not(feature = "http"), expect(dead_code, reason = "only the HTTP adapters use it"))]
    Uncounted,
}

/// What an outcome says about the dependency.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Health {
    Success,
    /// A permanent error. It counts as a success, though it may have been raised before anything was sent.
    PermanentError,
    Failure,
    Unknown,
}

impl Health {
    #[inline]
    pub fn is_answer(self) -> bool {
        matches!(self, Self::Success | Self::PermanentError)
    }
}

impl Verdict {
    /// A success that comes with no hint.
    #[inline]
    pub(crate) fn is_plain_success(self) -> bool {
        self.is_success() && self.hint.is_none()
    }

    const fn new(class: Class) -> Self {
        Self { class, hint: None, not_sent: false, kind: None }
    }

    /// The dependency did its job.
    #[inline]
    pub const fn success() -> Self {
        Self::new(Class::Success)
    }

    /// A failure that may pass: a reset connection, a 503, a timeout.
    pub const fn transient() -> Self {
        Self::new(Class::Transient)
    }

    /// The request's own fault, which would fail again: a 404, invalid input.
    pub const fn permanent() -> Self {
        Self::new(Class::Permanent)
    }

    /// The dependency's fault, but one that a retry would not mend: gRPC's `Internal`.
    pub const fn fatal() -> Self {
        Self::new(Class::Fatal)
    }

    /// Worth another try, though the dependency is well: a serialization failure in a database.
    pub const fn conflict() -> Self {
        Self::new(Class::Conflict)
    }

    /// A policy's own refusal: not retried and not counted, but it reaches the fallback.
    pub(crate) const fn refused() -> Self {
        Self::new(Class::Refused)
    }

    /// As [`permanent`](Self::permanent), but no answer from the dependency, though something may have been sent to it:
    /// the request's own body failed or came late, or the status is a sign of trouble that the policy does not count.
    #[cfg(feature = "http")]
    pub(crate) const fn uncounted() -> Self {
        Self::new(Class::Uncounted)
    }

    /// The same, but not counted against the circuit.
    pub(crate) fn excused(self) -> Self {
        match self.class {
            Class::Transient => Self { class: Class::Conflict, ..self },
            Class::Fatal => Self { class: Class::Excused, ..self },
            _ => self,
        }
    }

    /// Adds the server's hint: the next attempt waits at least this long, and the policy's rate limit pauses.
    pub const fn retry_after(mut self, hint: Duration) -> Self {
        self.hint = Some(hint);
        self
    }

    /// Says that the request never reached the dependency. A retryable error is then retried even with
    /// `idempotent = false`, and a permanent one is known to be no answer from the dependency.
    pub const fn not_sent(mut self) -> Self {
        self.not_sent = true;
        self
    }

    /// Names the failure's [kind](Self::kind), of which the first 64 bytes are kept.
    pub fn with_kind(self, kind: &'static str) -> Self {
        self.of_kind(FailureKind::named(kind))
    }

    /// What logs, events and metrics call the failure: fixed text with no user data. Without one they give the error's
    /// type.
    ///
    /// | Error | Kind |
    /// |---|---|
    /// | a derived enum | the variant, with the kind of the error that decides for it: `Busy`, `Io(BrokenPipe)` |
    /// | `io::Error` | its `ErrorKind`: `ConnectionRefused` |
    /// | HTTP, gRPC | `HTTP 503`, `connect(ConnectionRefused)`, `gRPC Unavailable` |
    /// | sqlx, Redis | `SQLSTATE 57P01`, `MySQL 1040`, `SQLite 5`, `PoolTimedOut`, `Redis LOADING` |
    ///
    /// ```
    /// use resilience::Classify;
    /// use std::io::{Error, ErrorKind};
    ///
    /// assert_eq!(Error::from(ErrorKind::BrokenPipe).classify().kind(), Some("BrokenPipe"));
    /// ```
    pub fn kind(self) -> Option<&'static str> {
        self.kind.map(FailureKind::as_str)
    }

    /// The verdict of a variant, or of a step, that has this one's error inside.
    #[doc(hidden)]
    pub fn within(self, name: &'static str) -> Self {
        match self.kind() {
            Some(inner) => self.of_kind(FailureKind::spelt(format_args!("{name}({inner})"))),
            None => self.with_kind(name),
        }
    }

    pub(crate) fn of_kind(self, kind: impl Into<Option<FailureKind>>) -> Self {
        Self { kind: kind.into(), ..self }
    }

    /// Gives a kind to a failure that has none.
    pub(crate) fn or_kind<K: Into<Option<FailureKind>>>(self, kind: impl FnOnce() -> K) -> Self {
        if self.kind.is_none() && self.is_trouble() { self.of_kind(kind()) } else { self }
    }

    pub(crate) fn failure_kind(self) -> Option<FailureKind> {
        self.kind
    }

    /// Whether telemetry counts it by its kind: it is retried, or counts against the circuit.
    #[inline]
    pub(crate) fn is_trouble(self) -> bool {
        matches!(self.class, Class::Transient | Class::Fatal | Class::Conflict | Class::Excused)
    }

    /// Whether it is a [`success`](Self::success).
    #[inline]
    pub const fn is_success(self) -> bool {
        matches!(self.class, Class::Success)
    }

    /// Whether another attempt may mend it: it is [`transient`](Self::transient) or a [`conflict`](Self::conflict).
    ///
    /// ```
    /// # use resilience::Verdict;
    /// let verdict = Verdict::transient().retry_after(std::time::Duration::from_secs(1));
    /// assert!(verdict.is_retryable() && verdict != Verdict::transient());
    /// ```
    pub const fn is_retryable(self) -> bool {
        matches!(self.class, Class::Transient | Class::Conflict)
    }

    /// Whether it counts against the circuit: it is [`transient`](Self::transient) or [`fatal`](Self::fatal). A
    /// [`permanent`](Self::permanent) error is an answer, and a [`conflict`](Self::conflict) is not counted.
    pub const fn is_failure(self) -> bool {
        matches!(self.health(), Health::Failure)
    }

    /// The server's hint, which [`retry_after`](Self::retry_after) added.
    pub const fn hint(self) -> Option<Duration> {
        self.hint
    }

    #[inline]
    pub(crate) fn is_refusal(self) -> bool {
        self.class == Class::Refused
    }

    #[inline]
    pub(crate) fn falls_back(self) -> bool {
        !matches!(self.class, Class::Success | Class::Permanent | Class::Uncounted)
    }

    #[inline]
    pub(crate) const fn health(self) -> Health {
        match self.class {
            Class::Success => Health::Success,
            Class::Permanent if !self.not_sent && self.hint.is_none() => Health::PermanentError,
            Class::Transient | Class::Fatal => Health::Failure,
            Class::Permanent | Class::Conflict | Class::Excused | Class::Refused | Class::Uncounted => Health::Unknown,
        }
    }
}
