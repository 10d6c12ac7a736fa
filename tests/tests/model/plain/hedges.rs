//! A call whose attempts overlap.

use resilience::CircuitState;

use super::circuit::Circuit;
use super::retries::{Answer, Attempt, Case, Model, Story};

#[derive(Clone, Copy, Debug)]
pub struct Options {
    pub after: u64,
    pub max: usize,
    /// The bulkhead's.
    pub slots: usize,
}

#[derive(Clone, Copy)]
struct Running {
    attempt: Attempt,
    answer: Answer,
}

impl Model {
    /// The answer that ends the race, or `None` if the caller gives up first.
    pub(super) fn race(
        &mut self,
        hedge: Options,
        circuit: &mut Circuit,
        case: &Case,
        story: &mut Story,
    ) -> Option<Answer> {
        let (mut running, mut due, mut hinted) = (Vec::<Running>::new(), self.now, false);
        // The failure that has just made a hedge due.
        let mut failure = None;
        let answer = loop {
            running.sort_by_key(|running| running.attempt.ends);
            let next = running.first().copied().filter(|next| failure.is_none() && next.attempt.ends <= due);
            self.now = next.map_or(if failure.is_some() { self.now } else { due }, |next| next.attempt.ends);
            if self.now > self.gives_up {
                self.now = self.gives_up;
                break None;
            }

            let Some(Running { attempt, answer }) = next else {
                let is_hedge = !story.attempts.is_empty();
                let may_hedge = story.attempts.len() <= hedge.max
                    && running.len() < hedge.slots
                    && !hinted
                    && circuit.state == CircuitState::Closed
                    && self.can_afford_hedge()
                    && self.now < self.deadline;
                if !is_hedge || may_hedge {
                    let (attempt, answer) = self.start_attempt(case, story);
                    running.push(Running { attempt, answer });
                    due = self.now + hedge.after;
                } else if running.is_empty() {
                    break failure;
                } else if failure.is_none() {
                    due = self.now + hedge.after;
                }
                failure = None;
                continue;
            };

            running.remove(0);
            // The deadline cuts all alike. Of any other two that end together, either may come first.
            let cut_alike = |other: &Running| answer == Answer::PAST_DEADLINE && other.answer == answer;
            self.met_a_tie |= running.iter().any(|other| other.attempt.ends == attempt.ends && !cut_alike(other));
            self.end_attempt(circuit, attempt, answer);
            hinted |= matches!(answer, Answer::Hinted(_));
            match answer {
                _ if answer.is_retried() => failure = Some(answer),
                Answer::Refused if !running.is_empty() => self.charge(attempt.is_extra),
                _ => break Some(answer),
            }
        };
        running.iter().filter(|loser| loser.attempt.is_extra).for_each(|_| self.charge(true));
        answer
    }
}
