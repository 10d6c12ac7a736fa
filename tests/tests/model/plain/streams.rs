//! A stream from its first item on, and its reader.

use resilience::RejectionKind::TimedOut;

use super::retries::{Answer, Model, Story};

/// For this long after the deadline, a reader that was waiting may still count as waiting.
const GRACE: u64 = 10;

/// What follows an item.
#[derive(Clone, Copy, Debug)]
pub struct Step {
    /// How long the reader is away.
    pub pause: u64,
    /// Whether it asks for the next item before it goes, and not after.
    pub asks_first: bool,
    /// How long the source takes once it is asked.
    pub length: u64,
    /// `None` is the end of the source, and a success is an item.
    pub answer: Option<Answer>,
}

impl Model {
    /// What the reader gets last, or `None` if it gives up, and what the circuit hears.
    pub(super) fn read(&mut self, steps: &[Step], story: &mut Story) -> (Option<Answer>, Option<Answer>) {
        let (deadline, gives_up) = (self.deadline, self.gives_up);
        // The time that the reader has not been waiting for an item.
        let (began, mut away) = (self.now, 0);
        for step in steps {
            story.items.push(self.now);
            let back = self.now + step.pause;
            let asked = if step.asks_first { self.now } else { back };
            away += asked - self.now;
            let (arrives, idles) = ((asked + step.length).max(back), (asked + self.options.idle).max(back));
            let away_until = back.min(gives_up);
            self.met_a_tie |= step.asks_first && (deadline..=deadline + GRACE).contains(&away_until);
            self.met_a_tie |= self.now == deadline;
            if back < gives_up {
                story.held.push(back < deadline);
            }
            if away_until >= deadline {
                self.now = away_until;
                return ((back < gives_up).then_some(Answer::PAST_DEADLINE), None);
            }

            self.now = arrives.min(idles).min(deadline).min(gives_up);
            self.met_a_tie |= self.now == deadline && arrives == deadline;
            let answer = match step.answer {
                _ if self.now == gives_up => return (None, Some(Answer::Success)),
                _ if self.now == deadline && 2 * away > deadline - began => return (Some(Answer::PAST_DEADLINE), None),
                _ if self.now == deadline => Answer::PAST_DEADLINE,
                _ if self.now < arrives => Answer::Rejected(TimedOut),
                Some(Answer::Success) => continue,
                Some(error) => error,
                None => Answer::Success,
            };
            return (Some(answer), Some(answer));
        }
        unreachable!("the last step ends the source")
    }
}
