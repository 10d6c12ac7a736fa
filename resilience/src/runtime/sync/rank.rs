//! Who stands before whom in a queue.

use std::num::NonZeroU64;
use std::time::Duration;

/// What a call brings to a queue.
#[derive(Clone, Copy, Default)]
pub(crate) struct Standing {
    /// How much longer it may wait where it would be refused.
    pub patience: Option<Duration>,
}

impl Standing {
    pub fn rank(self) -> Rank {
        Rank(ORDINARY | u8::from(self.patience.is_some()))
    }
}

/// A waiter counts as older than all those of a greater rank. Each class has two: the second is for patient waiters.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Rank(u8);

const PATIENT: u8 = 1;
const AHEAD: u8 = 0;
const ORDINARY: u8 = 2;
const BEHIND: u8 = 4;
/// The bits of a [`WaiterId`] that are below its rank.
const AGE_BITS: u32 = 60;

impl Rank {
    pub(super) const COUNT: usize = BEHIND as usize + 2;

    pub(super) fn all() -> impl Iterator<Item = Self> {
        (0..Self::COUNT as u8).map(Self)
    }

    pub(super) fn index(self) -> usize {
        self.0.into()
    }

    pub(super) fn place(self, joined: u64) -> WaiterId {
        WaiterId(NonZeroU64::MIN.saturating_add(u64::from(self.0) << AGE_BITS | joined))
    }

    /// Before all ordinary waiters.
    pub fn ahead(self) -> Self {
        Self(AHEAD | self.0 & PATIENT)
    }

    /// After them all.
    pub fn behind(self) -> Self {
        Self(BEHIND | self.0 & PATIENT)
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
