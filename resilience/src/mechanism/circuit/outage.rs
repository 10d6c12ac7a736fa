//! The time from a circuit's opening to its closing, and how long each break in it lasts.

use std::time::Duration;

use crate::base::event::Cause;
use crate::options::CircuitSettings;
use crate::runtime::clock::{Time, nanos};

const SHORTEST_BREAK: Duration = Duration::from_millis(250);
/// The first break is at most as long as the failures had lasted, within these bounds. After a sudden burst of them, it is
/// short enough for their calls to sit it out within the default backoff.
const FIRST_BREAK: (Duration, Duration) = (Duration::from_millis(500), Duration::from_secs(1));
const LONGEST_BREAK: Duration = Duration::from_secs(30);

#[derive(Clone)]
pub(super) struct Outage {
    pub began: Time,
    /// Why the circuit first opened.
    pub cause: Cause,
    pub failed_probes: u32,
    first_break: Duration,
    pub refused: u64,
    /// The calls that had been refused when the latest break began.
    refused_earlier: u64,
    /// The outage's age then.
    age: Duration,
    /// That break's draw for its jitter.
    pub luck: f64,
}

impl Outage {
    pub fn new(cause: Cause, failing_for: Duration, now: Time) -> Self {
        Self {
            began: now,
            cause,
            failed_probes: 0,
            first_break: failing_for.clamp(FIRST_BREAK.0, FIRST_BREAK.1),
            refused: 0,
            refused_earlier: 0,
            age: Duration::ZERO,
            luck: 0.0,
        }
    }

    pub fn begin_break(&mut self, luck: f64, now: Time) {
        (self.age, self.luck, self.refused_earlier) = (now.since(self.began), luck, self.refused);
    }

    /// When the latest break or probe began.
    pub fn latest_step(&self) -> Time {
        self.began + self.age
    }

    pub fn add_refusals(&mut self, refusals: u64) {
        self.refused = self.refused.saturating_add(refusals);
    }

    /// How many more refusals it takes to shorten the break by enough to matter.
    pub fn refusals_that_matter(&self, settings: &CircuitSettings) -> u64 {
        let can_shorten = settings.open_for.is_none() && self.followed_break(settings) > SHORTEST_BREAK;
        if can_shorten { 1 + self.refused / 8 } else { u64::MAX }
    }

    /// Whether any call has been refused since the latest break began.
    pub fn has_waiting_calls(&self) -> bool {
        self.refused > self.refused_earlier
    }

    /// The first break if `open_for` is set, and otherwise the present one, without jitter.
    pub fn base_break(&self, settings: &CircuitSettings) -> Duration {
        settings.open_for.unwrap_or_else(|| self.followed_break(settings))
    }

    /// Probes waste more, the more often they go, and calls wait longer after a recovery, the less often they do. This
    /// makes the two costs about equal for an outage that lasts as long again.
    fn followed_break(&self, settings: &CircuitSettings) -> Duration {
        let longest = settings.max_open_for.unwrap_or(LONGEST_BREAK);
        if self.cause == Cause::Forced {
            // A test has tripped it, and wants it to stay open.
            return longest.min(LONGEST_BREAK);
        }
        let seconds = (self.age.as_secs_f64() + 1.0) * (3.0 / (self.refused as f64 + 2.0)).sqrt();
        let length = Duration::try_from_secs_f64(seconds).unwrap_or(longest).max(SHORTEST_BREAK).min(longest);
        if self.age.is_zero() { length.min(self.first_break) } else { length }
    }

    pub fn break_length(&self, settings: &CircuitSettings) -> Duration {
        let (base, jitter) = (nanos(self.base_break(settings)) as f64, settings.open_jitter);
        let (nominal, least, cap) = match (settings.open_for, settings.max_open_for) {
            (Some(_), None) => (base, base, f64::INFINITY),
            (Some(_), Some(cap)) => (base * f64::from(self.failed_probes).exp2(), base, nanos(cap) as f64),
            (None, _) if self.cause == Cause::Forced => (base, base, base),
            (None, cap) => (base, 0.0, nanos(cap.unwrap_or(LONGEST_BREAK)) as f64),
        };
        // As with a backoff, the jitter stays under the cap.
        Duration::from_nanos((nominal.min(cap / (1.0 + jitter)) * (1.0 + jitter * self.luck)).max(least) as u64)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::mechanism::fixtures::{at, defaults, ms};
    use crate::options::Group;

    fn settings() -> CircuitSettings {
        CircuitSettings::read(&defaults(Group::Circuit))
    }

    fn after(millis: u64, refused: u64, luck: f64) -> Outage {
        let mut outage = Outage::new(Cause::FailureRatio, Duration::MAX, at(0));
        outage.begin_break(luck, at(millis));
        outage.add_refusals(refused);
        outage
    }

    #[test]
    fn a_break_is_worked_out_again_after_an_eighth_more_refusals_until_it_is_the_shortest() {
        let matter = |millis, refused| after(millis, refused, 0.0).refusals_that_matter(&settings());
        assert_eq!([matter(9_000, 0), matter(9_000, 84), matter(9_000, 10_000)], [1, 11, u64::MAX]);
    }

    #[test]
    fn jitter_lengthens_a_break_that_follows_the_outage() {
        assert_eq!([0.0, 0.5].map(|luck| after(9_000, 10, luck).break_length(&settings())), [ms(5_000), ms(5_250)]);
    }
}
