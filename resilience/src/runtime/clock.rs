//! Monotonic time that follows tokio's paused clock, and is cheap to read where it cannot be paused.

use std::cell::Cell;
use std::num::NonZeroU64;
use std::ops::{Add, RangeInclusive};
use std::time::Duration;

use once_cell::sync::Lazy;
use tokio::runtime::{self, Handle, RuntimeFlavor};
use tokio::time::Instant;

/// A moment, in nanoseconds. Arithmetic on it saturates. It is never zero, so that an optional one is a single word.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Time(NonZeroU64);

impl Time {
    /// The ends of a range that has none.
    pub(crate) const MIN: Self = Self(NonZeroU64::MIN);
    pub(crate) const MAX: Self = Self(NonZeroU64::MAX);

    /// Leaves room below for a paused clock that lags behind the real one.
    const BASE: u64 = 1 << 60;

    #[inline]
    pub(crate) fn from_nanos(nanos: u64) -> Self {
        NonZeroU64::new(nanos).map_or(Self::MIN, Self)
    }

    #[inline]
    pub(crate) fn as_nanos(self) -> u64 {
        self.0.get()
    }

    /// The time since `earlier`, or zero.
    #[inline]
    pub(crate) fn since(self, earlier: Self) -> Duration {
        Duration::from_nanos(self.as_nanos().saturating_sub(earlier.as_nanos()))
    }

    #[inline]
    pub(crate) fn after(self, span: Option<Duration>) -> Option<Self> {
        span.map(|span| self + span)
    }

    #[inline]
    pub(crate) fn before(self, span: Duration) -> Self {
        Self::from_nanos(self.as_nanos().saturating_sub(nanos(span)))
    }

    pub(crate) fn instant(self) -> Instant {
        let (time, instant) = *EPOCH;
        if self >= time { instant + self.since(time) } else { instant - time.since(self) }
    }

    fn of(instant: Instant) -> Self {
        let (time, epoch) = *EPOCH;
        match instant.checked_duration_since(epoch) {
            // Not cut like a wait: a paused clock has to reach the end of the longest.
            Some(since) => Self(time.0.saturating_add(since.as_nanos().try_into().unwrap_or(u64::MAX))),
            None => Self::from_nanos(time.as_nanos().saturating_sub(nanos(epoch - instant))),
        }
    }
}

impl Add<Duration> for Time {
    type Output = Self;

    #[inline]
    fn add(self, span: Duration) -> Self {
        Self(self.0.saturating_add(nanos(span)))
    }
}

/// A duration in nanoseconds, cut to about 36 years so that sums of a few cannot overflow.
#[inline]
pub(crate) fn nanos(span: Duration) -> u64 {
    span.as_nanos().min(1 << 60) as u64
}

/// A duration in milliseconds, rounded up. It is cut as by [`nanos`].
#[cfg(any(feature = "redis", feature = "http"))]
pub(crate) fn millis(span: Duration) -> u64 {
    nanos(span).div_ceil(1_000_000)
}

/// An optional duration in one word. It is cut as by [`nanos`].
#[derive(Clone, Copy, Default)]
pub(crate) struct OptionalDuration(Option<NonZeroU64>);

impl OptionalDuration {
    pub const NONE: Self = Self(None);

    #[inline]
    pub fn new(span: Option<Duration>) -> Self {
        Self(span.map(|span| NonZeroU64::MIN.saturating_add(nanos(span))))
    }

    #[inline]
    pub fn between(earlier: Time, later: Time) -> Self {
        Self(Some(NonZeroU64::MIN.saturating_add(later.as_nanos().saturating_sub(earlier.as_nanos()))))
    }

    #[inline]
    pub fn get(self) -> Option<Duration> {
        self.0.map(|one_more| Duration::from_nanos(one_more.get() - 1))
    }
}

/// One moment on both scales. The `Instant` is read last, so that no timer set through it is early.
static EPOCH: Lazy<(Time, Instant)> = Lazy::new(|| (system::epoch(), std::time::Instant::now().into()));

/// The time.
#[inline]
pub(crate) fn now() -> Time {
    if may_be_paused() { pausable_now() } else { system::now() }
}

thread_local! {
    /// The time to which this thread has slept, while its runtime's clock was paused.
    static SLEPT_UNTIL: Cell<Option<(runtime::Id, Time)>> = const { Cell::new(None) };
}

fn pausable_now() -> Time {
    let is_current = |id| Handle::try_current().is_ok_and(|runtime| runtime.id() == id);
    let now = Time::of(Instant::now());
    SLEPT_UNTIL.get().filter(|(id, slept)| now < *slept && is_current(*id)).map_or(now, |(_, slept)| slept)
}

/// This thread has slept until `time`. A paused clock does not move for blocking code, whose wait would never end.
pub(crate) fn catch_up(time: Time) {
    if now() < time {
        SLEPT_UNTIL.set(Handle::try_current().ok().map(|runtime| (runtime.id(), time)));
    }
}

/// This much from now. Without a span it does not read the clock.
#[inline]
pub(crate) fn after(span: Option<Duration>) -> Option<Time> {
    span.map(|span| now() + span)
}

/// The earlier of two limits, either of which may be absent.
#[inline]
pub(crate) fn earliest(one: Option<Time>, other: Option<Time>) -> Option<Time> {
    // Less one, none comes last, and there is no branch.
    let [one, other] = [one, other].map(|limit| limit.map_or(0, Time::as_nanos).wrapping_sub(1));
    NonZeroU64::new(one.min(other).wrapping_add(1)).map(Time)
}

/// A moment that is not before [`now`] and at most 20 ms after it, at a quarter of the cost.
#[inline]
pub(crate) fn soon() -> Time {
    if may_be_paused() { pausable_now() } else { system::soon() }
}

/// A range that holds [`now`] and ends at [`soon`], at the cost of that.
#[inline]
pub(crate) fn about() -> RangeInclusive<Time> {
    let soon = soon();
    soon.before(if may_be_paused() { Duration::ZERO } else { system::LEAD })..=soon
}

/// Only a current-thread runtime can be paused, and only if some crate in the build asks for tokio's `test-util`.
#[inline]
pub(crate) fn may_be_paused() -> bool {
    thread_local! {
        /// The last answer on this thread, with the worker index at the time. Asking for the runtime's handle writes a
        /// shared reference count; the index is free, and changes when a thread turns to a runtime of the other kind.
        static LAST: Cell<Option<(Option<usize>, bool)>> = const { Cell::new(None) };
    }
    if !has_test_util() {
        return false;
    }
    let worker = runtime::worker_index();
    match LAST.get() {
        Some((last, answer)) if last == worker => answer,
        _ => {
            // Outside a runtime, asking is free, and the thread may enter a paused one next.
            let Ok(runtime) = Handle::try_current() else { return false };
            let answer = runtime.runtime_flavor() == RuntimeFlavor::CurrentThread;
            LAST.set(Some((worker, answer)));
            answer
        }
    }
}

/// Decided at compile time: `Builder::start_paused` exists only with `test-util`, and then hides our method.
#[inline(always)]
fn has_test_util() -> bool {
    #[allow(dead_code, reason = "unused where tokio has the method")]
    trait Absent {
        fn start_paused(&mut self, _: bool) {}
    }
    impl Absent for runtime::Builder {}

    fn returns_something<R>(_: impl Fn(&'static mut runtime::Builder) -> R) -> bool {
        size_of::<R>() > 0
    }
    returns_something(|builder| builder.start_paused(false))
}

#[cfg(target_os = "linux")]
mod system {
    use rustix::time::{ClockId, clock_gettime};

    use super::{Duration, Time};

    pub(super) use self::now as epoch;

    /// The coarse clock lags by up to a kernel tick, and the longest tick is 10 ms.
    pub(super) const LEAD: Duration = Duration::from_millis(20);

    #[inline]
    fn read(clock: ClockId) -> u64 {
        let time = clock_gettime(clock);
        Time::BASE + time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
    }

    #[inline]
    pub(crate) fn now() -> Time {
        Time::from_nanos(read(ClockId::Monotonic))
    }

    #[inline]
    pub(super) fn soon() -> Time {
        Time::from_nanos(read(ClockId::MonotonicCoarse) + LEAD.as_nanos() as u64)
    }
}

#[cfg(not(target_os = "linux"))]
mod system {
    use super::{Duration, Time};

    pub(super) use self::now as soon;

    pub(super) const LEAD: Duration = Duration::ZERO;

    pub(super) fn epoch() -> Time {
        Time::from_nanos(Time::BASE)
    }

    pub(crate) fn now() -> Time {
        Time::of(std::time::Instant::now().into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_keeps_pace_with_the_systems_clock_across_a_second_and_is_never_after_soon() {
        let (outer, start) = (std::time::Instant::now(), now());
        std::thread::sleep(Duration::from_millis(1_001));
        let (elapsed, outer) = (now().since(start), outer.elapsed());
        assert!((Duration::from_millis(1_001)..=outer).contains(&elapsed) && start.as_nanos() >= Time::BASE);
        assert!(now() <= soon());
    }
}
