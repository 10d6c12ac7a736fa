//! What the unit tests of the mechanisms share.

use std::time::Duration;

use crate::options::{Group, Options};
use crate::runtime::clock::Time;

pub(crate) const fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

/// This many milliseconds into a test.
pub(crate) fn at(millis: u64) -> Time {
    Time::from_nanos(1 << 50) + ms(millis)
}

pub(crate) fn defaults(group: Group) -> Options {
    let mut options = Options::default();
    options.fill(group, &Options::default());
    options
}

/// Runs a test of one thread. Here locks are loom's, which work only inside a model.
pub(crate) fn alone(test: fn()) {
    let mut model = loom::model::Builder::new();
    model.max_branches = 100_000;
    model.check(test);
}

#[track_caller]
pub(crate) fn assert_near(found: f64, expected: f64) {
    assert!((found - expected).abs() <= 1e-6 * expected.abs(), "{found} is not {expected}");
}
