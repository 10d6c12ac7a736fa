//! Every option, once. Adding one is a row here and the code that uses it.

use std::sync::{Arc, LazyLock};
use std::time::Duration;

use super::define::{choice, doc_link, from_names, group, off_doc};
use super::input::{Constant, Input, Name, OptionType, OrOff};
use super::set::Options;
use super::spec::Initial::{self, Auto, Derived, Is, Off, On, Required, Unset};
use super::spec::{FOREVER, Group, Key, Kind, Spec};
use super::value::{FromValue, Value};

const COUNT: Kind = Kind::Count { min: 1, max: u32::MAX };
const COUNT_OR_ZERO: Kind = Kind::Count { min: 0, max: u32::MAX };

const fn millis(millis: u64) -> Input<'static> {
    Input::Duration(Duration::from_millis(millis))
}

const fn seconds(seconds: u64) -> Input<'static> {
    millis(seconds * 1000)
}

group! {
    off setters in macro policy_off_setters;
    Policy => PolicySettings {
        /// The limit on each attempt, from when its body starts.
        timeout() or no_timeout -> Option<Duration>, Kind::Duration, Off;
        /// The limit on the whole call: queues, attempts and backoff.
        deadline() or no_deadline -> Option<Duration>, Kind::Duration, Off;
        /// How long a call may wait, in all, where it would be refused: for the circuit, tokens, a slot or a server's
        /// hint. It may be "forever".
        patience() or no_patience -> Option<Duration>, Kind::DurationOrForever, Off;
        /// The bound on the states that `key` creates. Default: 10,000.
        max_keys() -> u32, COUNT, Is(Input::Whole(10_000));
        /// A policy whose options and states this one starts from.
        extends() -> Option<Arc<str>>, Kind::Name, Unset;
    }
}

group! {
    /// A circuit breaker: it stops calls to a dependency that keeps failing, and probes it until it is back.
    ///
    /// ```
    /// let circuit = resilience::Circuit::named("orders").failure_ratio(0.25).min_calls(20);
    /// ```
    ///
    #[doc = include_str!("../../docs/circuit.md")]
    pub struct Circuit;
    Circuit => CircuitSettings {
        /// The name under which the circuit is shared. Default: the policy's.
        name(&str) -> Option<Arc<str>>, Kind::Name, Unset;
        /// Opens when failures make up this share of the counted outcomes in the window. Default: 0.5.
        failure_ratio(f64) -> f64, Kind::Ratio, Is(Input::Number(0.5));
        /// The counted outcomes needed before `failure_ratio`, `failure_count` or `slow_ratio` applies. Default: 10.
        min_calls(u32) -> u32, COUNT, Is(Input::Whole(10));
        /// How long an outcome counts: at least 0.9 of this, and at most all of it. Default: 30s.
        window(Duration) -> Duration, Kind::Duration, Is(seconds(30));
        /// The break: how long the circuit stays open before a probe. Default: it follows the outage, from 250ms to
        /// `max_open_for` or 30s.
        open_for(Duration) -> Option<Duration>, Kind::Duration, Unset;
        /// Lengthens each break by up to this fraction, so that instances don't probe together. Default: 0.1.
        open_jitter(f64) -> f64, Kind::Fraction, Is(Input::Number(0.1));
        /// The calls admitted while half-open. All must succeed to close, and one failure reopens. Default: 1.
        probes(u32) -> u32, COUNT, Is(Input::Whole(1));
        /// Also opens when only failures have come for this long: `min_calls` of them, from three calls or more.
        /// Default: 750ms; `false` turns it off.
        outage_after(off or Duration, const_outage_after) or no_outage_after -> Option<Duration>,
            Kind::Duration, On(millis(750));
        /// Also opens when attempts have waited this long and none has had an answer. Default: `timeout`, else
        /// `deadline`, else the greater of 5s and 10 times the slowest recent answer; `false` turns it off.
        stall_after(off or Duration, const_stall_after) or no_stall_after -> StallAfter, Kind::Duration, Auto;
        /// Also opens at this many failures in the window.
        failure_count(u32) or no_failure_count -> Option<u32>, COUNT, Off;
        /// Whether each attempt is an outcome, or each call around its retries. Default: attempts.
        counts(Counts) -> Counts, Counts::KIND, Counts::DEFAULT;
        /// Also opens at this many failures in a row.
        consecutive_failures(u32) or no_consecutive_failures -> Option<u32>, COUNT, Off;
        /// Judges the last outcomes, this many of them, in place of a time window. `min_calls` is then at most this.
        window_calls(u32) or no_window_calls -> Option<u32>, Kind::Count { min: 1, max: 1_000_000 }, Off;
        /// Also opens on calls that take this long or longer, dropped ones included.
        slow_after(Duration) or no_slow_after -> Option<Duration>, Kind::Duration, Off;
        /// The share of slow calls that opens the circuit. Default: 0.5.
        slow_ratio(f64) -> f64, Kind::Ratio, Is(Input::Number(0.5));
        /// The longest break. With `open_for`, each failed probe doubles the break up to this.
        max_open_for(Duration) or no_max_open_for -> Option<Duration>, Kind::Duration, Off;
        /// After closing, admits a growing share of calls over this time.
        ramp_up(Duration) or no_ramp_up -> Option<Duration>, Kind::Duration, Off;
        /// Whether the circuit acts, only observes, or is forced open or closed. Default: auto.
        mode(Mode) -> Mode, Mode::KIND, Mode::DEFAULT;
        /// Whether each `key` has a circuit of its own. Default: true.
        per_key(bool) -> bool, Kind::Flag, Is(Input::Flag(true));
        /// Whether it is one circuit for the whole fleet, through Redis. Default: false.
        shared(bool) -> bool, Kind::Flag, Is(Input::Flag(false));
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum StallAfter {
    Default,
    Set(Duration),
    Off,
}

impl FromValue for StallAfter {
    fn from_value(value: Option<&Value>) -> Option<Self> {
        Some(value.map_or(Self::Default, |_| Duration::from_value(value).map_or(Self::Off, Self::Set)))
    }
}

group! {
    /// Repeats an attempt that failed in a way that may pass.
    ///
    /// ```
    /// use resilience::{Backoff, Retry};
    /// let retry = Retry::new().max(5).backoff(Backoff::Linear).budget(false);
    /// const PATIENT: Retry = Retry::new().max(10).const_budget(0.5);
    /// ```
    ///
    #[doc = include_str!("../../docs/retry.md")]
    pub struct Retry;
    Retry => RetrySettings {
        /// Retries after the first attempt: 3 means up to 4 runs. It may be "forever". Default: 3.
        max(u32) -> u32, Kind::CountOrForever, Is(Input::Whole(3));
        /// How the wait grows. Default: exp.
        backoff(Backoff) -> Backoff, Backoff::KIND, Backoff::DEFAULT;
        /// The first wait. Default: 100ms.
        delay(Duration) -> Duration, Kind::DurationOrZero, Is(millis(100));
        /// The growth of an exponential wait. Default: 2.0.
        multiplier(f64) -> f64, Kind::Factor, Is(Input::Number(2.0));
        /// The cap that no wait passes. Default: the greater of 10s and 10 times `delay`.
        max_delay(Duration) -> Duration, Kind::Duration, Derived(default_max_delay);
        /// Lengthens each wait by up to this fraction, within the cap. Default: 0.25.
        jitter(f64) -> f64, Kind::Fraction, Is(Input::Number(0.25));
        /// The futile retries allowed per call, on average. Default: 0.2; `false` turns it off.
        budget(off or f64, const_budget) or no_budget -> Option<f64>, Kind::Ratio, On(Input::Number(0.2));
        /// With `false`, retries only failures known not to have reached the dependency, and calls around it are not
        /// repeated once it has. A `true` in the call's own code vouches for the unsafe calls in its body. Default: true.
        idempotent(bool) -> bool, Kind::Flag, Is(Input::Flag(true));
    }
}

impl Retry {
    /// Retries until an attempt succeeds or fails for good, as `max = "forever"` does.
    pub const fn forever(mut self) -> Self {
        self.rows[const { Group::Retry.key("max").row }] = Some(Input::Text(FOREVER, None));
        self
    }

    #[inline(always)]
    pub(super) fn rows(&self) -> &[Option<Input<'static>>; RetrySettings::ROWS.len()] {
        &self.rows
    }
}

impl RetrySettings {
    pub(crate) fn is_endless(&self) -> bool {
        self.max == u32::MAX
    }

    /// How many more retries `max` allows.
    pub(crate) fn left_after(&self, retries: u32) -> u32 {
        if self.is_endless() { self.max } else { self.max.saturating_sub(retries) }
    }
}

/// The cap on a wait where neither `max_delay` nor `delay` says otherwise.
const DEFAULT_MAX_DELAY: Duration = Duration::from_secs(10);

fn default_max_delay(options: &Options) -> Option<Value> {
    let delay: Duration = options.read(const { Group::Retry.key("delay") });
    Some(Value::Duration(delay.saturating_mul(10).max(DEFAULT_MAX_DELAY)))
}

group! {
    /// A limit on the attempts that run at once, with a queue in front of it.
    ///
    /// ```
    /// let bulkhead = resilience::Bulkhead::named("db").concurrency(20).queue(0);
    /// ```
    ///
    #[doc = include_str!("../../docs/bulkhead.md")]
    pub struct Bulkhead;
    Bulkhead => BulkheadSettings {
        /// The name under which the bulkhead is shared. Default: the policy's.
        name(&str) -> Option<Arc<str>>, Kind::Name, Unset;
        /// The attempts that may run at once. Default: 100.
        concurrency(u32) -> u32, COUNT, Is(Input::Whole(100));
        /// The attempts that may wait for a slot, by priority and then by age; 0 fails fast. Default: 50.
        queue(u32) -> u32, COUNT_OR_ZERO, Is(Input::Whole(50));
        /// How long an attempt may wait for a slot. Default: 10s.
        max_wait(Duration) -> Duration, Kind::DurationOrZero, Is(seconds(10));
        /// Finds the limit from latency and overload, with `concurrency` as its ceiling. Default: false.
        adaptive(bool) -> bool, Kind::Flag, Is(Input::Flag(false));
        /// Whether each `key` has a bulkhead of its own. Default: only if the bulkhead is unnamed.
        per_key(bool) -> Option<bool>, Kind::Flag, Unset;
    }
}

group! {
    /// A token bucket, full at the start, from which each attempt takes its `cost`.
    ///
    /// ```
    /// let limit = resilience::RateLimit::named("search").rate(100).burst(20);
    /// ```
    ///
    #[doc = include_str!("../../docs/rate_limit.md")]
    pub struct RateLimit;
    RateLimit => RateLimitSettings {
        /// The name under which the limit is shared. Default: the policy's.
        name(&str) -> Option<Arc<str>>, Kind::Name, Unset;
        /// The tokens added in each `per`. Required.
        rate(u32) -> Option<u32>, COUNT, Required;
        /// The period of `rate`. Default: 1s.
        per(Duration) -> Duration, Kind::Duration, Is(seconds(1));
        /// The tokens that the bucket holds. Default: `rate`.
        burst(u32) -> Option<u32>, COUNT, Derived(default_burst);
        /// How long an attempt may wait for its tokens. Default: 0s.
        max_wait(Duration) -> Duration, Kind::DurationOrZero, Is(seconds(0));
        /// Whether each `key` has a limit of its own. Default: only if the limit is unnamed.
        per_key(bool) -> Option<bool>, Kind::Flag, Unset;
        /// Whether it is one quota for the whole fleet, through Redis. Default: false.
        shared(bool) -> bool, Kind::Flag, Is(Input::Flag(false));
    }
}

fn default_burst(options: &Options) -> Option<Value> {
    options.value(const { Group::RateLimit.key("rate") }).cloned()
}

group! {
    /// Starts extra attempts beside a slow one; the first to finish wins.
    ///
    /// ```
    /// let learned = resilience::Hedge::new();
    /// let fixed = resilience::Hedge::new().after(std::time::Duration::from_millis(50));
    /// ```
    ///
    /// # With no `after`
    ///
    /// - The delay is 1.75 times the p90 of the last 256 answers that were timed, and at least 1 ms. A call that begins
    ///   before the first 16 answers may get a hedge only by failing.
    /// - Each answer that comes within the delay pays for 0.09 hedges, and two can be saved up. So hedges stop by
    ///   themselves while every call is slow. A call that finds none to spend asks again, at growing intervals.
    /// - While fewer than a third of recent hedges win, an answer pays for 0.005: enough to notice a change.
    /// - All keys of a policy share one delay. Give calls with very different latencies a policy each.
    ///
    #[doc = include_str!("../../docs/hedge.md")]
    pub struct Hedge;
    Hedge => HedgeSettings {
        /// The time between one attempt's start and the next's. Default: learned from recent calls.
        after(Duration) -> Option<Duration>, Kind::Duration, Unset;
        /// The extra attempts that a call may start. Default: 1.
        max(u32) -> u32, COUNT, Is(Input::Whole(1));
        /// As for a retry: `false` starts no hedge beside an attempt that may have been sent. Default: true.
        idempotent(bool) -> bool, Kind::Flag, Is(Input::Flag(true));
        /// The hedges that may lose per call, on average. Default: 0.2; `false` turns it off.
        budget(off or f64, const_budget) or no_budget -> Option<f64>, Kind::Ratio, On(Input::Number(0.2));
    }
}

group! {
    /// The `stream` group: timeouts for a streamed result.
    ///
    /// ```
    /// let streaming = resilience::Streaming::new().idle(std::time::Duration::from_secs(5));
    /// ```
    ///
    #[doc = include_str!("../../docs/streaming.md")]
    pub struct Streaming;
    Stream => StreamSettings {
        /// The limit on each attempt to open the stream and get its first item.
        first_item(Duration) or no_first_item -> Option<Duration>, Kind::Duration, Off;
        /// The limit on the wait for each later item.
        idle(Duration) or no_idle -> Option<Duration>, Kind::Duration, Off;
    }
}

group! {
    /// The rules of the HTTP adapters: what is a failure, and what is safe to send twice.
    ///
    /// ```
    /// let http = resilience::Http::new().retry_statuses(&[429, 503]).idempotency_header("Idempotency-Key");
    /// ```
    ///
    #[doc = include_str!("../../docs/http.md")]
    pub struct Http;
    Http => HttpSettings {
        /// The statuses that are retried. Default: 408, 421, 425, 429, and 5xx but 501, 505 and 511.
        retry_statuses(&'static [u16]) -> Arc<[u16]>, Kind::Statuses, Derived(|_| server_errors_and(&[408, 421, 425, 429]));
        /// The statuses that count against the circuit; 408, 429 and other such 5xx are not counted, and the rest are
        /// answers. Default: 5xx but 501, 505 and 511.
        failure_statuses(&'static [u16]) -> Arc<[u16]>, Kind::Statuses, Derived(|_| server_errors_and(&[]));
        /// The methods that are safe to send twice. Default: GET, HEAD, OPTIONS and TRACE.
        retry_methods(&'static [&'static str]) -> Arc<[String]>, Kind::Methods,
            Is(Input::Words(&["GET", "HEAD", "OPTIONS", "TRACE"]));
        /// A header that the server enforces, so that a request which has it is safe to send twice.
        idempotency_header(&'static str) or no_idempotency_header -> Option<Arc<str>>, Kind::Header, Off;
        /// A header with the milliseconds that a request has left, which a client sends and a server keeps to.
        deadline_header(&'static str) or no_deadline_header -> Option<Arc<str>>, Kind::Header, Off;
        /// The most of a streamed body that is kept for replay, in bytes. Default: 65,536.
        replay_limit(u32) -> u32, COUNT, Is(Input::Whole(64 * 1024));
    }
}

impl HttpSettings {
    pub(crate) fn built_in() -> &'static Arc<Self> {
        static BUILT_IN: LazyLock<Arc<HttpSettings>> = LazyLock::new(|| {
            let mut options = Options::default();
            options.fill(Group::Http, &Options::default());
            Arc::new(HttpSettings::read(&options))
        });
        &BUILT_IN
    }

    /// As `read`, but the policies that change nothing share the long lists of statuses.
    pub(crate) fn shared(options: &Options) -> Arc<Self> {
        let own = Self::read(options);
        if own == **Self::built_in() { Self::built_in().clone() } else { Arc::new(own) }
    }
}

/// 501 and 505 say that the server will never serve such a request, not that it is unwell. 511 is a network's login.
fn server_errors_and(others: &[u16]) -> Option<Value> {
    let server_errors = (500..600).filter(|status| ![501, 505, 511].contains(status));
    Some(Value::Statuses(others.iter().copied().chain(server_errors).collect()))
}

group! {
    /// Injects faults into a share of a policy's attempts. Needs the `chaos` feature.
    ///
    /// ```
    /// let chaos = resilience::Chaos::new().error_ratio(0.1).seed(7);
    /// ```
    ///
    #[doc = include_str!("../../docs/chaos.md")]
    pub struct Chaos;
    Chaos => ChaosSettings {
        /// The share of attempts that fail without running.
        error_ratio(f64) or no_error_ratio -> Option<f64>, Kind::Ratio, Off;
        /// The time by which a delayed attempt is held up.
        latency(Duration) or no_latency -> Option<Duration>, Kind::Duration, Off;
        /// The share of attempts that `latency` delays. Default: 1.0.
        latency_ratio(f64) -> f64, Kind::Ratio, Is(Input::Number(1.0));
        /// Makes the choice of attempts repeatable.
        seed(u32) or no_seed -> Option<u32>, COUNT_OR_ZERO, Off;
    }
}

from_names!(Circuit, Bulkhead, RateLimit);

/// Pairs of durations of which the first may not exceed the second.
pub(super) const ORDERED: [(Key, Key); 4] = [
    (Group::Policy.key("timeout"), Group::Policy.key("deadline")),
    (Group::Retry.key("delay"), Group::Retry.key("max_delay")),
    (Group::Circuit.key("open_for"), Group::Circuit.key("max_open_for")),
    (Group::Hedge.key("after"), Group::Policy.key("deadline")),
];

choice! {
    /// How the wait between attempts grows.
    Backoff {
        /// `delay`, then `multiplier` times as long each time.
        Exp = "exp",
        /// `delay`, then twice `delay`, then three times.
        Linear = "linear",
        /// Always `delay`.
        Constant = "constant",
        /// A random wait between `delay` and three times the last one.
        Decorrelated = "decorrelated",
    }
}

choice! {
    /// What a circuit takes as one outcome.
    Counts {
        /// Each attempt is admitted and counted.
        Attempts = "attempts",
        /// A call is admitted once and counted once, around its retries.
        Calls = "calls",
    }
}

choice! {
    /// Whether a circuit acts on what it sees.
    Mode {
        /// Opens and closes by itself.
        Auto = "auto",
        /// Tracks its state, but rejects nothing.
        Observe = "observe",
        /// Forced open.
        Open = "open",
        /// Forced closed.
        Closed = "closed",
    }
}
