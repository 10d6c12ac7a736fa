//! What everything in one registry shares.

use crate::event::Events;
use crate::random::Random;

#[derive(Default)]
pub(crate) struct Hub {
    pub events: Events,
    pub random: Random,
}
