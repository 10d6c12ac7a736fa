//! Who stands before whom in a queue.

use std::num::NonZeroU64;
use std::ops::Range;
use std::time::Duration;

use crate::base::priority::Priority;

/// What a call brings to a queue.
#[derive(Clone, Copy, Default)]
pub(crate) struct Standing {
    pub priority: Priority,
    /// How much longer it may wait where it would be refused.
    pub patience: Option<Duration>,
}

impl Standing {
    pub fn rank(self) -> Rank {
        Rank(ORDINARY + 2 * (Priority::High as u8 - self.priority as u8) + u8::from(self.patience.is_some()))
    }
}

/// A waiter counts as older than all those of a greater rank. Each class has two for each priority, from the
/// highest down, and the second of those is for patient waiters.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Rank(u8);

const PATIENT: u8 = 1;
/// The ranks in a class.
const CLASS: u8 = 2 * Priority::ALL.len() as u8;
const AHEAD: u8 = 0;
const ORDINARY: u8 = CLASS;
const BEHIND: u8 = 2 * CLASS;
/// The bits of a [`WaiterId`] that are below its rank.
const AGE_BITS: u32 = 59;

impl Rank {
    pub(super) const COUNT: usize = (BEHIND + CLASS) as usize;

    pub(super) fn all() -> impl Iterator<Item = Self> {
        (0..Self::COUNT as u8).map(Self)
    }

    pub(super) fn index(self) -> usize {
        self.0.into()
    }

    pub(super) fn place(self, joined: u64) -> WaiterId {
        WaiterId(NonZeroU64::MIN.saturating_add(u64::from(self.0) << AGE_BITS | joined))
    }

    /// All of its places.
    pub(super) fn places(self) -> Range<WaiterId> {
        self.place(0)..Self(self.0 + 1).place(0)
    }

    pub fn priority(self) -> Priority {
        Priority::ALL[Priority::High as usize - usize::from(self.0 % CLASS / 2)]
    }

    /// Before all ordinary waiters.
    pub fn ahead(self) -> Self {
        Self(AHEAD + self.0 % CLASS)
    }

    /// After them all.
    pub fn behind(self) -> Self {
        Self(BEHIND + self.0 % CLASS)
    }

    pub fn is_ahead(self) -> bool {
        self == self.ahead()
    }

    pub fn is_patient(self) -> bool {
        self.0 & PATIENT != 0
    }
}

/// A place in a queue. Older places are smaller.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct WaiterId(NonZeroU64);

impl WaiterId {
    pub fn rank(self) -> Rank {
        Rank((self.0.get() >> AGE_BITS) as u8)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rank_that_is_moved_passes_all_ordinary_ones_and_keeps_its_priority_and_its_patience() {
        let standings =
            Priority::ALL.map(|priority| [None, Some(Duration::MAX)].map(|patience| Standing { priority, patience }));
        for standing in standings.as_flattened() {
            let ranks = [standing.rank().ahead(), standing.rank(), standing.rank().behind()];
            assert_eq!(ranks.map(Rank::is_ahead), [true, false, false]);
            assert!(standings.as_flattened().iter().all(|other| ranks[0] < other.rank() && other.rank() < ranks[2]));
            for rank in ranks {
                assert_eq!((rank.priority(), rank.is_patient()), (standing.priority, standing.patience.is_some()));
            }
        }
    }
}
