//! A call that has retries and no policy: no name, no counters and no budget. It has the engine's backoff, its rules for
//! nested calls, and its [`decide`].

use std::hash::BuildHasher;
use std::mem::ManuallyDrop;
use std::panic::Location;
use std::sync::Once;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use super::context::{self, Frame, Notes, Owner};
use super::decide::{Facts, Gate, Next, Repeat, Trigger, decide};
use super::nested::{self, HOW_TO_VOUCH, Nested, Tag};
use super::on_retry::{OnRetry, Retrying};
use super::picks::Picks;
use crate::base::classify::Verdict;
use crate::mechanism::counters::StopReason;
use crate::mechanism::retry;
use crate::options::{CompactRetry, Retry, RetrySettings};
use crate::runtime::clock::{self, Time};
use crate::runtime::random::Random;
use crate::runtime::timer::{Timer, park};

pub(crate) struct InlineCall {
    retry: CompactRetry,
    place: &'static Location<'static>,
    /// From 1.
    attempt: u32,
    stage: Stage,
    /// `None` unless the code says either way.
    idempotent: Option<bool>,
    /// `None` while they are the default.
    notes: Option<Notes>,
    picks: ManuallyDrop<Picks>,
    /// Made when an attempt first fails.
    backoff: ManuallyDrop<Option<Box<Backoff>>>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    Ready,
    Running,
    RunningNested,
    /// Even a backoff of zero lets other tasks run.
    Yielding,
    BackingOff,
}

struct Backoff {
    settings: RetrySettings,
    wait: Duration,
    until: Time,
    timer: Timer,
}

impl InlineCall {
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn new(retry: &Retry, place: &'static Location<'static>) -> Self {
        let retry = CompactRetry::of(retry);
        Self {
            idempotent: retry.idempotent(),
            retry,
            place,
            attempt: 1,
            stage: Stage::Ready,
            notes: None,
            picks: ManuallyDrop::default(),
            backoff: ManuallyDrop::default(),
        }
    }

    /// Ready once the next attempt may start.
    #[inline(always)]
    pub fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        if matches!(self.stage, Stage::Yielding | Stage::BackingOff) { self.poll_backoff(cx) } else { Poll::Ready(()) }
    }

    fn poll_backoff(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        let is_first_poll = std::mem::replace(&mut self.stage, Stage::BackingOff) == Stage::Yielding;
        if let Some(Backoff { until, timer, .. }) =
            self.backoff.as_deref_mut().filter(|backoff| clock::now() < backoff.until)
        {
            ready!(timer.poll_until(*until, cx));
        } else if is_first_poll {
            cx.waker().wake_by_ref();
            return Poll::Pending;
        }
        self.stage = Stage::Ready;
        Poll::Ready(())
    }

    /// Parks the thread until the next attempt may start.
    pub fn sleep(&mut self) {
        while let Some(backoff) = self.backoff.as_ref().filter(|backoff| clock::now() < backoff.until) {
            park::park_until(Some(backoff.until));
        }
        self.stage = Stage::Ready;
    }

    /// Runs a piece of the attempt's body.
    #[inline(always)]
    pub fn enter<R>(&mut self, body: impl FnOnce() -> R) -> R {
        if self.stage == Stage::Ready {
            self.stage = if context::is_in_use() { Stage::RunningNested } else { Stage::Running };
            if self.is_unsafe() {
                nested::count_step(1);
            }
        }
        context::run_with(self, body)
    }

    /// Takes an attempt's result, once its body is dropped, and says whether there is to be another.
    #[inline(always)]
    pub fn settle<T, E>(
        &mut self,
        result: &Result<T, E>,
        classify: impl FnOnce(&Result<T, E>) -> Verdict,
        on_retry: &mut impl OnRetry<E>,
    ) -> bool {
        // Apart, so that for a value the usual classifier is seen to read nothing, and its context is never set.
        let verdict = match result {
            Ok(_) => context::with_attempt(self.attempt, || classify(result)),
            Err(_) => classify_error(self.attempt, || classify(result)),
        };
        if verdict.is_success() && self.stage == Stage::Running {
            self.picks.succeed(&mut None);
            return false;
        }
        let Some(retrying) = self.end_attempt(verdict) else { return false };
        if let Err(error) = result {
            context::with_attempt(retrying.attempt, || on_retry.call(error, retrying));
        }
        true
    }

    #[inline(never)]
    fn end_attempt(&mut self, verdict: Verdict) -> Option<Retrying> {
        let verdict = self.picks.settle(self.attempt, verdict, false);
        self.notes.iter_mut().for_each(|notes| notes.hear_from_threads(verdict.is_retryable()));
        self.tag().report(verdict, self.is_unsafe());
        match decide(Trigger::Ended(verdict), false, || Some(self.facts(verdict.hint))) {
            Next::StartAfter(wait) => Some(self.plan_next_attempt(wait)),
            Next::Finish(Some(reason)) => {
                self.note_stop(reason);
                None
            }
            _ => None,
        }
    }

    fn facts(&mut self, hint: Option<Duration>) -> Facts {
        let (now, is_denied) = (clock::now(), self.tag().is_denied_retries());
        let own_word = if self.is_unsafe() { Repeat::IfNotSent } else { Repeat::Always };
        let repeat = if self.nested().forbids_repeat(self.vouches()) { Repeat::Never } else { own_word };
        let Backoff { settings, wait: last, .. } = &**self.backoff.get_or_insert_with(|| {
            let complain = |mistake| tracing::error!(at = %self.place, "{mistake}; an inline retry uses its default");
            let settings = self.retry.settings(complain);
            Box::new(Backoff { settings, wait: Duration::ZERO, until: now, timer: Timer::default() })
        });
        Facts {
            attempts_left: if is_denied { 0 } else { settings.left_after(self.attempt - 1) },
            repeat,
            circuit: Gate::Admits,
            budget_left: true,
            can_hold_back: false,
            wait: retry::wait(settings, self.attempt, *last, hint, &Random::default()),
            now,
            deadline: context::cutoff(),
        }
    }

    fn plan_next_attempt(&mut self, wait: Duration) -> Retrying {
        self.backoff.iter_mut().for_each(|backoff| (backoff.wait, backoff.until) = (wait, clock::now() + wait));
        self.notes.iter().for_each(Notes::forget_threads);
        self.notes = Some(Notes { nested: self.nested().for_next_attempt(), ..Notes::default() });
        let retrying = Retrying { attempt: self.attempt, wait };
        (self.attempt, self.stage) = (self.attempt.saturating_add(1), Stage::Yielding);
        retrying
    }

    fn note_stop(&self, reason: StopReason) {
        static WARNED: Once = Once::new();
        if reason != StopReason::NotRepeatable && self.attempt > 1 {
            self.tag().mark_spent();
        } else if reason == StopReason::NotRepeatable && self.nested().wants_vouching(self.vouches()) {
            WARNED.call_once(|| tracing::warn!(at = %self.place, "{HOW_TO_VOUCH}"));
        }
    }

    #[inline(always)]
    fn is_unsafe(&self) -> bool {
        self.idempotent == Some(false)
    }

    #[inline(always)]
    fn vouches(&self) -> bool {
        self.idempotent == Some(true)
    }

    fn nested(&self) -> Nested {
        self.notes.unwrap_or_default().nested
    }

    #[cold]
    fn let_go(&mut self) {
        self.notes.iter().for_each(Notes::forget_threads);
        drop((std::mem::take(&mut *self.picks), self.backoff.take()));
    }

    fn tag(&self) -> Tag {
        Tag::new(foldhash::fast::FixedState::default().hash_one((
            self.place.line(),
            self.place.column(),
            self.place.file().len(),
        )))
    }
}

impl Owner for InlineCall {
    #[inline(always)]
    fn frame(&self) -> Frame {
        Frame { attempt: Some(self.attempt), vouches: self.vouches(), ends_here: true, ..Frame::default() }
    }

    #[inline(always)]
    fn notes(&self) -> Option<Notes> {
        self.notes
    }

    fn keep(&mut self, notes: Notes) {
        self.notes = Some(notes);
    }

    #[inline(always)]
    fn picks(&mut self) -> &mut Picks {
        &mut self.picks
    }
}

impl Drop for InlineCall {
    /// No field has a drop of its own, so that this is small enough to be inlined.
    #[inline(always)]
    fn drop(&mut self) {
        if self.notes.is_some() || !self.picks.is_empty() || self.backoff.is_some() {
            self.let_go();
        }
    }
}

#[cold]
fn classify_error(attempt: u32, classify: impl FnOnce() -> Verdict) -> Verdict {
    context::with_attempt(attempt, classify)
}
