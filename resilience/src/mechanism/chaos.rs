//! Chooses the attempts that the `chaos` options delay or fail.

use std::time::Duration;

use crate::options::ChaosSettings;
use crate::runtime::random::Random;

pub(crate) struct Faults {
    settings: ChaosSettings,
    seeded: Option<Random>,
}

impl Faults {
    pub fn new(settings: ChaosSettings) -> Self {
        Self { seeded: settings.seed.map(|seed| Random::new(Some(seed.into()))), settings }
    }

    fn strikes(&self, ratio: f64, unseeded: &Random) -> bool {
        self.seeded.as_ref().unwrap_or(unseeded).unit() < ratio
    }

    pub fn delay(&self, random: &Random) -> Option<Duration> {
        self.settings.latency.filter(|_| self.strikes(self.settings.latency_ratio, random))
    }

    pub fn fails(&self, random: &Random) -> bool {
        self.settings.error_ratio.is_some_and(|ratio| self.strikes(ratio, random))
    }
}
