//! A stream under a policy.

use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use futures_core::{FusedStream, Stream};
use pin_project_lite::pin_project;

use super::hooks::{ByClassify, ByFrom, ErrorClassifier, Fallback, NoFallback, Operation, Rejecter, WithFallback};
use crate::base::classify::{FailureKind, Verdict};
use crate::base::key::AsKey;
use crate::base::priority::Priority;
use crate::base::rejection::Rejection;
use crate::engine::{Attempts, Call, KeepError, NoHook, OnRetry, Part, Reporter, Retrying, StreamGuard};

pin_project! {
    /// The stream of [`Policy::stream`](crate::Policy::stream). It ends after its first error.
    #[must_use = "a stream does nothing until it is polled"]
    pub struct RunStream<F, C = ByClassify, R = ByFrom, H = NoFallback, N = NoHook>
    where
        F: Operation,
    {
        #[pin]
        stage: Stage<F::Future, F::Value, F::Error>,
        open: F,
        classify: C,
        reject: R,
        on_retry: N,
        #[pin]
        fallback: H,
    }
}

pin_project! {
    #[project = StageView]
    enum Stage<Fut, S, E> {
        Opening { #[pin] attempts: Attempts<FirstItem<Fut, S>, KeepError<E>> },
        Flowing { stream: Option<Pin<Box<S>>>, guard: StreamGuard },
        FallingBack,
        Ended,
    }
}

pin_project! {
    /// Marks a stream with a fallback.
    pub struct WithFallbackStream<G, Fut, S, E> {
        #[pin]
        opening: WithFallback<G, Fut, S, E>,
        #[pin]
        stream: Option<S>,
    }
}

pub trait StreamFallback<T, E> {
    /// Starts the fallback, or gives the error back.
    fn start(self: Pin<&mut Self>, error: E) -> Result<(), E>;

    fn poll_next(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Result<T, E>>>;
}

impl<T, E> StreamFallback<T, E> for NoFallback {
    fn start(self: Pin<&mut Self>, error: E) -> Result<(), E> {
        Err(error)
    }

    fn poll_next(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<Option<Result<T, E>>> {
        Poll::Ready(None)
    }
}

impl<G, Fut, S: Stream<Item = Result<T, E>>, T, E> StreamFallback<T, E> for WithFallbackStream<G, Fut, S, E> {
    fn start(self: Pin<&mut Self>, error: E) -> Result<(), E> {
        self.project().opening.start(error)
    }

    fn poll_next(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Result<T, E>>> {
        let mut this = self.project();
        if this.stream.is_none() {
            this.stream.set(Some(ready!(this.opening.poll(cx).unwrap_or(Poll::Pending))?));
        }
        this.stream.as_pin_mut().map_or(Poll::Ready(None), |stream| stream.poll_next(cx))
    }
}

pin_project! {
    /// One attempt: it opens the stream and waits for its first item. The stream is boxed since it is then moved out.
    struct FirstItem<Fut, S> {
        #[pin]
        opening: Fut,
        stream: Option<Pin<Box<S>>>,
    }
}

impl<Fut, S, T, E> Future for FirstItem<Fut, S>
where
    Fut: Future<Output = Result<S, E>>,
    S: Stream<Item = Result<T, E>>,
{
    /// `None` if the stream is empty.
    type Output = Result<Option<(T, Pin<Box<S>>)>, E>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let this = self.project();
        let stream = match this.stream {
            Some(stream) => stream,
            None => this.stream.insert(Box::pin(ready!(this.opening.poll(cx))?)),
        };
        let first = ready!(stream.as_mut().poll_next(cx)).transpose()?;
        Poll::Ready(Ok(first.zip(this.stream.take())))
    }
}

impl<F: Operation> RunStream<F> {
    pub(super) fn new(mut call: Call, open: F) -> Self {
        call.set_streaming();
        let stage = Stage::Opening { attempts: Attempts::new(call, None) };
        Self { stage, open, classify: ByClassify, reject: ByFrom, on_retry: NoHook, fallback: NoFallback }
    }
}

impl<F: Operation<Error = E>, E, C, R, H, N> RunStream<F, C, R, H, N> {
    /// As [`Run::key`](super::Run::key).
    pub fn key<Kind>(self, key: impl AsKey<Kind>) -> Self {
        self.set(|call| key.with_text(|key| call.set_key(key)))
    }

    /// As [`Run::cost`](super::Run::cost).
    pub fn cost(self, cost: u32) -> Self {
        self.set(|call| call.set_cost(cost))
    }

    /// As [`Run::priority`](super::Run::priority).
    pub fn priority(self, priority: Priority) -> Self {
        self.set(|call| call.set_priority(priority))
    }

    /// As [`Run::deadline`](super::Run::deadline), for the whole stream.
    pub fn deadline(self, left: Duration) -> Self {
        self.set(|call| call.set_deadline(left))
    }

    fn set(mut self, set: impl FnOnce(&mut Call)) -> Self {
        if let Stage::Opening { attempts } = &mut self.stage {
            set(attempts.call_mut());
        }
        self
    }

    /// Judges each error in place of its [`Classify`](crate::Classify).
    pub fn classify<G: FnMut(&E) -> Verdict>(self, classify: G) -> RunStream<F, G, R, H, N> {
        let Self { stage, open, reject, fallback, on_retry, .. } = self;
        RunStream { stage, open, classify, reject, on_retry, fallback }
    }

    /// As [`Run::on_reject`](super::Run::on_reject).
    pub fn on_reject<G: FnMut(Rejection) -> E>(self, reject: G) -> RunStream<F, C, G, H, N> {
        let Self { stage, open, classify, fallback, on_retry, .. } = self;
        RunStream { stage, open, classify, reject, on_retry, fallback }
    }

    /// As [`Run::on_retry`](super::Run::on_retry).
    #[inline]
    pub fn on_retry<G: FnMut(&E, Retrying)>(self, on_retry: G) -> RunStream<F, C, R, H, G> {
        let Self { stage, open, classify, reject, fallback, .. } = self;
        RunStream { stage, open, classify, reject, on_retry, fallback }
    }

    /// Opens another stream in place of one that has no first item, because of a rejection or an error that is not
    /// permanent. It may return the error that it is given. It never runs once the reader has had an item.
    ///
    /// ```
    /// # use futures_util::{TryStreamExt, stream};
    /// # use std::io;
    /// # async fn open() -> io::Result<stream::Empty<io::Result<&'static str>>> { Err(io::ErrorKind::TimedOut.into()) }
    /// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// # let policy = resilience::Policy::builder("answers").circuit("model").build()?;
    /// let words = policy.stream(open).fallback(|_| async { Ok(stream::iter([Ok("Try again later.")])) });
    /// assert_eq!(words.try_collect::<String>().await?, "Try again later.");
    /// # Ok(()) }
    /// ```
    pub fn fallback<G, Fut, S>(self, fallback: G) -> RunStream<F, C, R, WithFallbackStream<G, Fut, S, E>, N>
    where
        G: FnOnce(E) -> Fut,
        Fut: Future<Output = Result<S, E>>,
        F::Value: Stream,
        S: Stream<Item = <F::Value as Stream>::Item>,
    {
        let Self { stage, open, classify, reject, on_retry, .. } = self.set(Call::set_fallback);
        let fallback = WithFallbackStream { opening: WithFallback::new(fallback), stream: None };
        RunStream { stage, open, classify, reject, on_retry, fallback }
    }
}

impl<F, T, E, C, R, H, N> Stream for RunStream<F, C, R, H, N>
where
    F: Operation<Error = E, Value: Stream<Item = Result<T, E>>>,
    C: ErrorClassifier<E>,
    R: Rejecter<E>,
    N: OnRetry<E>,
    H: StreamFallback<T, E>,
{
    type Item = Result<T, E>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let mut this = self.as_mut().project();
        let item = match this.stage.as_mut().project() {
            StageView::Opening { mut attempts } => {
                let ended = ready!(attempts.as_mut().poll(
                    cx,
                    || FirstItem { opening: this.open.start(), stream: None },
                    |result| result.as_ref().map_or_else(|error| this.classify.classify(error), |_| Verdict::success()),
                    |rejection| this.reject.reject(rejection),
                    Reporter { describe: C::describe, on_retry: this.on_retry },
                ));
                let guard = StreamGuard::take(attempts.call());
                match ended.unless_fallback().map_err(|error| this.fallback.start(error)) {
                    Ok(Ok(first)) => first.zip(guard).map(|((item, stream), guard)| {
                        this.stage.set(Stage::Flowing { stream: Some(stream), guard });
                        Ok(item)
                    }),
                    Ok(Err(error)) | Err(Err(error)) => Some(Err(error)),
                    Err(Ok(())) => {
                        this.stage.set(Stage::FallingBack);
                        return self.poll_next(cx);
                    }
                }
            }
            StageView::Flowing { stream, guard } => {
                let next = |stream: Pin<&mut Pin<Box<F::Value>>>, cx: &mut Context<'_>| {
                    stream.poll_next(cx).map(|item| match &item {
                        Some(Ok(_)) => Part::More(item),
                        Some(Err(error)) => {
                            let verdict = this.classify.classify(error).or_kind(FailureKind::of_type::<E>);
                            Part::Error(item, verdict, |item| C::describe(item.as_ref()?.as_ref().err()?))
                        }
                        None => Part::Last(item, Verdict::success()),
                    })
                };
                let part = ready!(guard.poll_next(cx, Pin::new(stream), next, || false));
                part.and_then(|part| part.unwrap_or_else(|rejection| Some(Err(this.reject.reject(rejection)))))
            }
            StageView::FallingBack => ready!(this.fallback.poll_next(cx)),
            StageView::Ended => None,
        };
        if !matches!(item, Some(Ok(_))) {
            this.stage.set(Stage::Ended);
        }
        Poll::Ready(item)
    }
}

impl<F: Operation, C, R, H, N> FusedStream for RunStream<F, C, R, H, N>
where
    Self: Stream,
{
    fn is_terminated(&self) -> bool {
        matches!(self.stage, Stage::Ended)
    }
}
