//! The timer behind a heap of alarms: tokio's, or outside a runtime that of `futures-timer`, which has a thread of its own.

use std::pin::Pin;
use std::task::{Context, Poll};

use futures_timer::Delay;
use tokio::task::coop::unconstrained;
use tokio::time::sleep_until;

use crate::runtime::clock::{self, Time};

/// Empty while nothing waits, so that an idle thread keeps no runtime alive.
pub(super) enum Sleep {
    Tokio(Pin<Box<Option<tokio::time::Sleep>>>),
    Thread(Option<Delay>),
}

impl Sleep {
    pub fn new(is_in_runtime: bool) -> Self {
        if is_in_runtime { Self::Tokio(Box::pin(None)) } else { Self::Thread(None) }
    }

    /// Ties it to the current runtime, unless it is running already. tokio panics if that has no timers.
    pub fn start(&mut self, time: Time) {
        if let Self::Tokio(sleep) = self
            && sleep.is_none()
        {
            sleep.set(Some(sleep_until(time.instant())));
        }
    }

    /// Ready if the time has come, or the runtime has shut down.
    pub fn reset(&mut self, time: Time, cx: &mut Context<'_>) -> Poll<()> {
        match self {
            Self::Tokio(sleep) => {
                let Some(mut sleep) = sleep.as_mut().as_pin_mut() else { return Poll::Ready(()) };
                sleep.as_mut().reset(time.instant());
                // Unconstrained, or a body that uses up its task's cooperative budget could never time out.
                if sleep.is_elapsed() { Poll::Ready(()) } else { Pin::new(&mut unconstrained(sleep)).poll(cx) }
            }
            Self::Thread(delay) => Pin::new(delay.insert(Delay::new(time.since(clock::now())))).poll(cx),
        }
    }

    pub fn stop(&mut self) {
        match self {
            Self::Tokio(sleep) => sleep.set(None),
            Self::Thread(delay) => *delay = None,
        }
    }
}
