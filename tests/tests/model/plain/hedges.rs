//! A call whose attempts overlap.

use resilience::CircuitState;

use super::circuit::Circuit;
use super::retries::{Answer, Case, Model, Story};

#[derive(Clone, Copy, Debug)]
pub struct Options {
    pub after: u64,
    pub max: usize,
    /// The bulkhead's.
    pub slots: usize,
}

#[derive(Clone, Copy)]
struct Running {
    ends: u64,
    answer: Answer,
    is_hedge: bool,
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
            running.sort_by_key(|attempt| attempt.ends);
            let next = running.first().copied().filter(|next| failure.is_none() && next.ends <= due);
            self.now = next.map_or(if failure.is_some() { self.now } else { due }, |next| next.ends);
            if self.now > self.gives_up {
                self.now = self.gives_up;
                break None;
            }

            let Some(Running { ends, answer, is_hedge }) = next else {
                let is_hedge = !story.attempts.is_empty();
                let may_hedge = story.attempts.len() <= hedge.max
                    && running.len() < hedge.slots
                    && !hinted
                    && circuit.state == CircuitState::Closed
                    && self.has_budget()
                    && self.now < self.deadline;
                if !is_hedge || may_hedge {
                    let (ends, answer) = self.start_attempt(case, story);
                    running.push(Running { ends, answer, is_hedge });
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
            self.met_a_tie |= running.iter().any(|other| other.ends == ends && !cut_alike(other));
            self.end_attempt(circuit, answer, is_hedge);
            hinted |= matches!(answer, Answer::Hinted(_));
            match answer {
                _ if answer.is_retried() => failure = Some(answer),
                Answer::Refused if !running.is_empty() => self.charge(is_hedge),
                _ => break Some(answer),
            }
        };
        running.iter().filter(|loser| loser.is_hedge).for_each(|_| self.charge(true));
        answer
    }
}
