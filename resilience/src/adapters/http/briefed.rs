//! Keeps a call informed of what happens outside its own polls, such as an upload that another task is reading.

use std::pin::Pin;
use std::task::{Context, Poll};

/// A call's driver, on which `brief` runs before each poll, and before the call can be cancelled.
pub(crate) struct Briefed<D, B: Fn(&mut D)> {
    driver: D,
    brief: B,
}

impl<D, B: Fn(&mut D)> Briefed<D, B> {
    #[inline(always)]
    pub fn new(driver: D, brief: B) -> Self {
        Self { driver, brief }
    }

    #[inline(always)]
    pub fn driver(&mut self) -> &mut D {
        (self.brief)(&mut self.driver);
        &mut self.driver
    }
}

impl<D: Future + Unpin, B: Fn(&mut D) + Unpin> Future for Briefed<D, B> {
    type Output = D::Output;

    #[inline(always)]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<D::Output> {
        Pin::new(self.get_mut().driver()).poll(cx)
    }
}

impl<D, B: Fn(&mut D)> Drop for Briefed<D, B> {
    #[inline(always)]
    fn drop(&mut self) {
        self.driver();
    }
}
