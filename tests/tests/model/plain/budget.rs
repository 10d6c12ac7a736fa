//! The budget, for calls that come one after another, so that no retry is out when another is asked for.

/// One retry. The balance is in tenths.
pub const ONE: i64 = 10;
const FULL: i64 = 100 * ONE;
const RESERVE: i64 = 10 * ONE;

#[derive(Clone, Default)]
pub struct Budget {
    spent: i64,
    /// From the first failure since it was last refilled: when each outcome came, and whether it was a failure.
    outcomes: Vec<(u64, bool)>,
    /// When the last retry was granted, unless it was answered.
    last_granted: Option<u64>,
    last_denied: Option<u64>,
    retries_answered_in_a_row: u32,
}

impl Budget {
    pub fn balance(&self, now: u64) -> i64 {
        if self.is_refilled(now) { FULL } else { FULL - self.spent }
    }

    fn is_refilled(&self, now: u64) -> bool {
        self.outcomes.iter().rfind(|(_, failed)| *failed).is_none_or(|(time, _)| now - time >= 60_000)
    }

    pub fn pay_in(&mut self, amount: i64) {
        self.spent = (self.spent - amount).max(0);
    }

    pub fn answer(&mut self, now: u64) {
        self.outcomes.push((now, false));
    }

    pub fn fail(&mut self, is_extra: bool, now: u64) {
        if self.is_refilled(now) {
            (self.spent, self.outcomes) = Default::default();
        }
        self.spent += if is_extra { ONE } else { 0 };
        self.outcomes.push((now, true));
    }

    pub fn grant(&mut self, now: u64) {
        self.last_granted = Some(now);
    }

    pub fn end_retry(&mut self, was_answered: bool) {
        self.retries_answered_in_a_row = if was_answered { self.retries_answered_in_a_row + 1 } else { 0 };
        self.last_granted.take_if(|_| was_answered);
    }

    /// `None` if that depends on the savings, which are not modelled.
    pub fn allows(&mut self, now: u64) -> Option<bool> {
        let is_alone = self.last_denied.is_none_or(|time| now - time >= 10_000);
        let is_likely = self.lead() >= 16 || self.retries_answered_in_a_row >= 4;
        let reserve = if is_alone || is_likely { FULL } else { RESERVE };
        if self.is_refilled(now) || self.spent + ONE <= reserve || self.is_over() || self.trickles_within(0, now) {
            return Some(true);
        }
        self.last_denied = Some(now);
        (!is_likely).then_some(false)
    }

    pub fn trickles_within(&self, wait: u64, now: u64) -> bool {
        let runs = self.runs().rev().skip_while(|run| !run[0].1).take_while(|run| run[0].1 || run.len() < 8);
        let age = runs.last().map_or(0, |first| now - first[0].0);
        self.last_granted.is_none_or(|time| 4 * (now + wait - time) >= age.clamp(400, 20_000))
    }

    fn runs(&self) -> impl DoubleEndedIterator<Item = &[(u64, bool)]> {
        self.outcomes.chunk_by(|a, b| a.1 == b.1)
    }

    fn is_over(&self) -> bool {
        let mut runs = self.runs().rev();
        runs.next().is_some_and(|last| !last[0].1 && (last.len() >= 8 || runs.next().is_some_and(|run| run.len() >= 8)))
    }

    fn lead(&self) -> usize {
        self.runs().fold(64, |lead, run| match (run[0].1, run.len()) {
            (true, 8..) => 0,
            (true, failures) => lead.saturating_sub(3 * failures),
            (false, answers) => (lead + 2 * answers).min(64),
        })
    }
}
