//! The wait before a retry.

use std::time::Duration;

use crate::options::{Backoff, RetrySettings};
use crate::runtime::clock::nanos;
use crate::runtime::random::Random;

/// The wait after attempt number `attempt`, from 1: at least the hint and at most `max_delay`, or `None` if it cannot
/// be both. `last` is the wait before that attempt.
pub(crate) fn wait(
    settings: &RetrySettings,
    attempt: u32,
    last: Duration,
    hint: Option<Duration>,
    random: &Random,
) -> Option<Duration> {
    let hint = hint.unwrap_or_default();
    if hint > settings.max_delay {
        return None;
    }
    // In floating point, growth ends at infinity, which the cap then removes.
    let [delay, cap, last, least] = [settings.delay, settings.max_delay, last, hint].map(|span| nanos(span) as f64);
    let nominal = match settings.backoff {
        Backoff::Exp if delay == 0.0 => 0.0,
        Backoff::Exp => delay * settings.multiplier.powf(f64::from(attempt.saturating_sub(1))),
        Backoff::Linear => delay * f64::from(attempt),
        Backoff::Constant => delay,
        Backoff::Decorrelated => delay + (3.0 * last.max(delay) - delay) * random.unit(),
    };
    // A hint is jittered too, or all who got it would come back at once.
    let base = nominal.min(cap / (1.0 + settings.jitter)).max(least);
    let wait = base * (1.0 + settings.jitter * random.unit());
    Some(Duration::from_nanos(wait.round() as u64).clamp(hint, settings.max_delay))
}
