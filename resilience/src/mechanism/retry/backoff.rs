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
    let last = nanos(last) as f64;
    let nominal = match settings.backoff {
        Backoff::Decorrelated => {
            let delay = nanos(settings.delay) as f64;
            delay + (3.0 * last.max(delay) - delay) * random.unit()
        }
        _ => least_wait(settings, attempt),
    };
    // A hint is jittered too, or all who got it would come back at once.
    let base = nominal.min(cap(settings)).max(nanos(hint) as f64);
    let wait = base * (1.0 + settings.jitter * random.unit());
    Some(Duration::from_nanos(wait.round() as u64).clamp(hint, settings.max_delay))
}

/// The least that the waits after attempt number `attempt` and all later ones add up to.
pub(crate) fn least_total(settings: &RetrySettings, attempt: u32) -> Duration {
    /// Later waits are no shorter than this one.
    const SUMMED: u32 = 64;
    let waits = (attempt..=settings.max).map(|attempt| least_wait(settings, attempt).min(cap(settings)));
    let rest = waits.size_hint().0.saturating_sub(SUMMED as usize) as f64;
    let (sum, last) = waits.take(SUMMED as usize).fold((0.0, 0.0), |(sum, _), wait| (sum + wait, wait));
    Duration::from_nanos((sum + rest * last) as u64)
}

/// In nanoseconds, before the cap and the jitter. In floating point, growth ends at infinity, which the cap removes.
fn least_wait(settings: &RetrySettings, attempt: u32) -> f64 {
    let delay = nanos(settings.delay) as f64;
    match settings.backoff {
        Backoff::Exp if delay > 0.0 => delay * settings.multiplier.powf(f64::from(attempt.saturating_sub(1))),
        Backoff::Linear => delay * f64::from(attempt),
        _ => delay,
    }
}

/// Leaves room for the jitter.
fn cap(settings: &RetrySettings) -> f64 {
    nanos(settings.max_delay) as f64 / (1.0 + settings.jitter)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::mechanism::fixtures::{defaults, ms};
    use crate::options::Group;

    #[test]
    fn the_least_total_has_each_wait_under_a_cap_that_leaves_room_for_jitter() {
        let settings = |backoff, max| RetrySettings {
            backoff,
            max,
            max_delay: ms(1_000),
            ..RetrySettings::read(&defaults(Group::Retry))
        };
        assert_eq!(least_total(&settings(Backoff::Exp, 5), 2), ms(200 + 400 + 800 + 800));
        assert_eq!(least_total(&settings(Backoff::Linear, 100), 1), ms(3_600 + 92 * 800));
    }
}
