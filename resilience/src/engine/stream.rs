//! Drives the rest of a call whose result arrives in parts. It keeps its permits, and its verdict, until the last.

use std::mem::{replace, take};
use std::pin::Pin;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll, Wake, ready};
use std::time::Duration;

use super::attempt::State;
use super::call::Call;
use super::pooled::PooledCall;
use super::settle::Classified;
use crate::base::classify::Verdict;
use crate::base::rejection::Rejection;
use crate::base::rejection::RejectionKind::{self, DeadlineExceeded, TimedOut};
use crate::runtime::clock::{self, Time};
use crate::runtime::timer::{Alarm, GRACE, Timer};

/// What a source has yielded.
pub(crate) enum Part<T> {
    More(T),
    /// With the verdict on the whole call.
    Last(T, Verdict),
    /// As `Last`, for an error whose text the function gives.
    Error(T, Verdict, fn(&T) -> Option<String>),
}

/// Declare it after the source that it guards, so that the permits are freed last.
pub(crate) struct StreamGuard {
    /// `None` while the watchdog has it.
    call: Option<PooledCall>,
    /// Only with a deadline.
    watchdog: Option<Arc<Watchdog>>,
    idle: Option<Duration>,
    /// `Some` while the reader waits for the source, with the end of `idle`.
    waiting: Option<Option<Time>>,
    /// Only with a deadline.
    pace: Pace,
    timer: Timer,
}

/// Whom a stream's time has gone to.
#[derive(Default)]
struct Pace {
    last_poll: Option<Time>,
    reader: Duration,
    source: Duration,
}

impl Pace {
    fn note_poll(&mut self, reader_was_waiting: bool, now: Time) {
        let elapsed = self.last_poll.replace(now).map_or(Duration::ZERO, |last| now.since(last));
        *(if reader_was_waiting { &mut self.source } else { &mut self.reader }) += elapsed;
    }
}

impl StreamGuard {
    /// The rest of a call, if it has been settled and is streaming.
    pub fn take(settled: &mut Call) -> Option<Self> {
        let idle = settled.plan().stream.idle;
        matches!(settled.attempt.state, State::Streaming(_)).then(|| Self::new(settled, idle))
    }

    /// The rest of any settled call, with this limit on silence. If the call has ended, the guard records nothing more.
    #[cfg(feature = "reqwest")]
    pub fn with_idle(settled: &mut Call, idle: Duration) -> Self {
        if settled.attempt.is_done() {
            // It is over, so reading on is no new step for a call around the reader.
            (settled.params.deadline, settled.attempt.has_entered) = (None, true);
        }
        Self::new(settled, Some(idle))
    }

    fn new(settled: &mut Call, idle: Option<Duration>) -> Self {
        let mut call = PooledCall::new(|| replace(settled, Call::new(settled.params.clone())));
        // A fallback cannot take back what the reader has had.
        call.params.terms.has_fallback = false;
        let watchdog = call.params.deadline.map(Watchdog::new);
        let pace = Pace { last_poll: call.params.deadline.map(|_| clock::now()), ..Pace::default() };
        let mut guard = Self { call: Some(call), watchdog, idle, waiting: None, pace, timer: Timer::default() };
        guard.leave_with_watchdog();
        guard
    }

    /// Polls `source` for its next part, within the deadline and the `idle` timeout, and drops it after its last. `None`
    /// once it has been dropped. `caller_is_slow` says whether running out of time would be the caller's own doing.
    pub fn poll_next<S, T>(
        &mut self,
        cx: &mut Context<'_>,
        mut source: Pin<&mut Option<S>>,
        next: impl FnOnce(Pin<&mut S>, &mut Context<'_>) -> Poll<Part<T>>,
        caller_is_slow: impl FnOnce() -> bool,
    ) -> Poll<Option<Result<T, Rejection>>> {
        let Some(flowing) = source.as_mut().as_pin_mut() else { return Poll::Ready(None) };
        if let Err(rejection) = self.fetch_from_watchdog() {
            source.set(None);
            return Poll::Ready(Some(Err(rejection)));
        }
        let (last, is_slow) = match self.poll_part(cx, |cx| next(flowing, cx)) {
            Poll::Ready(Ok(Part::Last(part, verdict))) => (Ok((part, verdict, None)), false),
            Poll::Ready(Ok(Part::Error(part, verdict, describe))) => (Ok((part, verdict, Some(describe))), false),
            Poll::Ready(Err(limit)) => {
                let reader_took_most = limit == DeadlineExceeded && self.pace.reader > self.pace.source;
                (Err(limit), self.waiting.is_none() || reader_took_most || caller_is_slow())
            }
            Poll::Ready(Ok(Part::More(part))) => {
                self.leave_with_watchdog();
                return Poll::Ready(Some(Ok(part)));
            }
            Poll::Pending => {
                self.leave_with_watchdog();
                return Poll::Pending;
            }
        };
        source.set(None);
        self.watchdog.take().inspect(|watchdog| watchdog.stand_down());
        Poll::Ready(self.call.take().map(|mut call| match last {
            Ok((part, verdict, describe)) => {
                describe.into_iter().for_each(|describe| call.keep_text(&|| describe(&part)));
                call.end_stream(Classified { is_error: describe.is_some(), ..Classified::of(verdict) });
                Ok(part)
            }
            Err(limit) => Err(call.cut(limit, is_slow)),
        }))
    }

    fn poll_part<T>(
        &mut self,
        cx: &mut Context<'_>,
        next: impl FnOnce(&mut Context<'_>) -> Poll<T>,
    ) -> Poll<Result<T, RejectionKind>> {
        let Some(call) = &mut self.call else { return Poll::Pending };
        if let Some(deadline) = call.params.deadline {
            let now = clock::now();
            self.pace.note_poll(self.waiting.is_some(), now);
            // A source that is always ready would never meet the timer.
            if now >= deadline {
                return Poll::Ready(Err(DeadlineExceeded));
            }
        }
        if let Poll::Ready(part) = call.enter(self.waiting.flatten(), || next(cx)) {
            self.waiting = None;
            return Poll::Ready(Ok(part));
        }
        let idle_ends = *self.waiting.get_or_insert_with(|| clock::after(self.idle));
        let Some(cutoff) = call.params.cutoff(idle_ends, TimedOut) else { return Poll::Pending };
        ready!(self.timer.poll_until(cutoff.at, cx));
        Poll::Ready(Err(cutoff.limit))
    }

    fn leave_with_watchdog(&mut self) {
        if let Some(watchdog) = &self.watchdog {
            let mut watched = watchdog.lock();
            (watched.call, watched.reader_waits) = (self.call.take(), self.waiting.is_some());
        }
    }

    /// `Err` if the watchdog has ended the call.
    fn fetch_from_watchdog(&mut self) -> Result<(), Rejection> {
        let Some(mut watched) = self.watchdog.as_deref().map(Watchdog::lock) else { return Ok(()) };
        self.call = self.call.take().or(watched.call.take());
        watched.rejection.take().map_or(Ok(()), Err)
    }
}

impl Drop for StreamGuard {
    fn drop(&mut self) {
        self.watchdog.iter().for_each(|watchdog| watchdog.stand_down());
    }
}

impl Call {
    fn end_stream(&mut self, classified: Classified) {
        if !self.attempt.is_done() {
            self.end_last_attempt(classified);
        }
    }

    /// Ends a streaming call that has run out of time.
    fn cut(&mut self, limit: RejectionKind, caller_is_slow: bool) -> Rejection {
        self.history.caller_is_slow = caller_is_slow;
        self.attempt.is_excused |= self.is_callers(limit);
        self.end_stream(self.classify_rejection(limit));
        self.rejection(limit)
    }
}

/// Has the call between the reader's polls, and ends it at its deadline if the reader does not come.
struct Watchdog(Mutex<Watched>);

#[derive(Default)]
struct Watched {
    /// `None` while the reader is polling.
    call: Option<PooledCall>,
    reader_waits: bool,
    /// What the reader gets, once the watchdog has ended the call.
    rejection: Option<Rejection>,
    /// `None` once there is nothing to watch.
    due: Option<Time>,
    alarm: Option<Alarm>,
}

impl Watchdog {
    fn new(deadline: Time) -> Arc<Self> {
        let watchdog = Arc::new(Self(Mutex::new(Watched { due: Some(deadline), ..Watched::default() })));
        watchdog.set_alarm(deadline);
        watchdog
    }

    fn lock(&self) -> MutexGuard<'_, Watched> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn set_alarm(self: &Arc<Self>, time: Time) {
        let mut alarm = Some(Alarm::set(time, &self.clone().into()));
        // An alarm that is due rings at once, and may have been replaced already.
        let mut watched = self.lock();
        if watched.due == Some(time) {
            std::mem::swap(&mut watched.alarm, &mut alarm);
        }
    }

    /// Drops the call, if it has that, outside the lock.
    fn stand_down(&self) {
        let _watched = take(&mut *self.lock());
    }
}

impl Wake for Watchdog {
    fn wake(self: Arc<Self>) {
        let (mut watched, now) = (self.lock(), clock::now());
        if watched.due.take_if(|due| now >= *due).is_none() {
            return;
        }
        // A reader that is polling or waiting ends the call itself, and drops the source first.
        let reader_waits = take(&mut watched.reader_waits);
        let Some(mut call) = watched.call.take_if(|_| !reader_waits) else {
            watched.due = Some(now + GRACE);
            drop(watched);
            return self.set_alarm(now + GRACE);
        };
        let is_callers = call.is_callers(DeadlineExceeded);
        call.attempt.is_excused |= is_callers;
        watched.rejection = Some(call.rejection(DeadlineExceeded));
        drop(watched);
        call.cut(DeadlineExceeded, true);
    }
}
