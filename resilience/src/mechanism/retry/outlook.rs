//! What a policy's recent outcomes say of the chance that a retry is answered.

use crate::runtime::clock::Time;

/// A run of this many answers, or of this many failures, is not luck.
const RUN: u64 = 8;
/// What an answer adds to the lead, and what a failure takes. It grows while under two fifths of the attempts fail.
const ANSWER: u64 = 2;
const FAILURE: u64 = 3;
/// By luck alone, a server that fails most of its requests gets this far ahead about once in a million outcomes.
const FULL_LEAD: u64 = 32 * ANSWER;
const FIRST_WAVE: u64 = 4;

/// How things stood at the last failure. Answers are given as the policy's count of them.
#[derive(Clone, Copy)]
pub(super) struct Outlook {
    /// The first failure since a run of answers.
    pub trouble_began: Time,
    pub last_failure: Time,
    answers: u64,
    failures_in_a_row: u64,
    /// How far the answers are ahead of the failures.
    lead: u64,
}

impl Outlook {
    pub fn after_failure(before: Option<Self>, answers: u64, now: Time) -> Self {
        let run = before.map_or(RUN, |before| before.run_of_answers(answers));
        let failures_in_a_row = 1 + before.filter(|_| run == 0).map_or(0, |before| before.failures_in_a_row);
        let lead = before.map_or(FULL_LEAD, |before| before.lead(answers)).saturating_sub(FAILURE);
        Self {
            trouble_began: before.filter(|_| run < RUN).map_or(now, |before| before.trouble_began),
            last_failure: now,
            // The count was read before the lock was taken, so another thread may have brought a later one.
            answers: before.map_or(0, |before| before.answers).max(answers),
            failures_in_a_row,
            lead: if failures_in_a_row < RUN { lead } else { 0 },
        }
    }

    /// How many retries may be out because the answers since the last failure show that the trouble is over.
    pub fn wave_if_over(&self, answers: u64) -> u64 {
        let run = self.run_of_answers(answers);
        let is_over = run >= if self.failures_in_a_row >= RUN { 1 } else { RUN };
        if is_over { FIRST_WAVE + run / 2 } else { 0 }
    }

    /// How many may be out because most attempts are answered, or the last few retries were: slow failures come after
    /// the answers of their time, and hide them. It doubles more slowly than such a lead becomes unlikely by luck.
    pub fn wave_if_likely(&self, answers: u64, retries_answered_in_a_row: u64) -> u64 {
        let lead = self.lead(answers) / ANSWER;
        let is_likely = lead >= RUN || retries_answered_in_a_row >= RUN / 2;
        if is_likely { FIRST_WAVE << (lead.max(retries_answered_in_a_row).min(FULL_LEAD / ANSWER) / 2) } else { 0 }
    }

    pub fn is_beyond_doubt(&self, answers: u64) -> bool {
        self.lead(answers) == FULL_LEAD
    }

    fn lead(&self, answers: u64) -> u64 {
        (self.lead + self.run_of_answers(answers).min(FULL_LEAD) * ANSWER).min(FULL_LEAD)
    }

    fn run_of_answers(&self, answers: u64) -> u64 {
        answers.saturating_sub(self.answers)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::mechanism::fixtures::at;

    fn after_failures(count: usize) -> Outlook {
        (0..count).fold(None, |before, _| Some(Outlook::after_failure(before, 0, at(0)))).unwrap()
    }

    #[test]
    fn two_answers_make_up_for_one_failure() {
        assert_eq!(
            [0, 1, 2, 1_000].map(|answers| after_failures(1).is_beyond_doubt(answers)),
            [false, false, true, true]
        );
    }

    #[test]
    fn an_outage_is_over_at_its_first_answer_and_other_trouble_after_eight() {
        assert_eq!([0, 1, 4].map(|answers| after_failures(8).wave_if_over(answers)), [0, 4, 6]);
        assert_eq!([7, 8, 20].map(|answers| after_failures(7).wave_if_over(answers)), [0, 8, 14]);
    }

    #[test]
    fn the_wave_doubles_with_every_two_answers_of_lead() {
        let wave = |answers, retries| after_failures(8).wave_if_likely(answers, retries);
        assert_eq!([wave(7, 0), wave(8, 0), wave(10, 0), wave(1_000, 0)], [0, 64, 128, 4 << 16]);
        assert_eq!([wave(0, 3), wave(0, 4), wave(0, 1_000)], [0, 16, 4 << 16]);
        assert_eq!(after_failures(7).wave_if_likely(0, 0), 4 << 10);
    }

    #[test]
    fn trouble_begins_anew_after_eight_answers() {
        let began = |answers| Outlook::after_failure(Some(after_failures(1)), answers, at(5)).trouble_began;
        assert_eq!([began(7), began(8)], [at(0), at(5)]);
    }
}
