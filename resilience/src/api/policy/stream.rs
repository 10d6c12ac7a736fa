//! A stream under a policy.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use futures_core::{FusedStream, Stream};
use pin_project_lite::pin_project;

use super::hooks::{ByClassify, ByFrom, ErrorClassifier, Operation, Rejecter};
use crate::base::classify::Verdict;
use crate::base::rejection::Rejection;
use crate::engine::{Attempts, Call, Held};

pin_project! {
    /// The stream of [`Policy::stream`](crate::Policy::stream). It ends after its first error.
    #[must_use = "a stream does nothing until it is polled"]
    pub struct RunStream<F, C = ByClassify, R = ByFrom>
    where
        F: Operation,
    {
        #[pin]
        stage: Stage<F::Future, F::Value>,
        open: F,
        classify: C,
        reject: R,
    }
}

pin_project! {
    #[project = StageView]
    enum Stage<Fut, S> {
        Opening { #[pin] attempts: Attempts<FirstItem<Fut, S>> },
        Flowing { stream: Option<Pin<Box<S>>>, held: Held },
        Ended,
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
        call.set_hold();
        let stage = Stage::Opening { attempts: Attempts::new(call, None) };
        Self { stage, open, classify: ByClassify, reject: ByFrom }
    }
}

impl<F: Operation<Error = E>, E, C, R> RunStream<F, C, R> {
    /// As [`Run::key`](super::Run::key).
    pub fn key(self, key: impl AsRef<str>) -> Self {
        self.set(|call| call.set_key(key.as_ref()))
    }

    /// As [`Run::cost`](super::Run::cost).
    pub fn cost(self, cost: u32) -> Self {
        self.set(|call| call.set_cost(cost))
    }

    fn set(mut self, set: impl FnOnce(&mut Call)) -> Self {
        if let Stage::Opening { attempts } = &mut self.stage {
            set(attempts.call_mut());
        }
        self
    }

    /// Judges each error in place of its [`Classify`](crate::Classify).
    pub fn classify<G: FnMut(&E) -> Verdict>(self, classify: G) -> RunStream<F, G, R> {
        RunStream { stage: self.stage, open: self.open, classify, reject: self.reject }
    }

    /// As [`Run::on_reject`](super::Run::on_reject).
    pub fn on_reject<G: FnMut(Rejection) -> E>(self, reject: G) -> RunStream<F, C, G> {
        RunStream { stage: self.stage, open: self.open, classify: self.classify, reject }
    }
}

impl<F, T, E, C, R> Stream for RunStream<F, C, R>
where
    F: Operation<Error = E, Value: Stream<Item = Result<T, E>>>,
    C: ErrorClassifier<E>,
    R: Rejecter<E>,
{
    type Item = Result<T, E>;

    fn poll_next(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let mut this = self.project();
        let (item, next) = match this.stage.as_mut().project() {
            StageView::Opening { mut attempts } => {
                let ended = ready!(attempts.as_mut().poll(
                    cx,
                    || FirstItem { opening: this.open.start(), stream: None },
                    |result| result.as_ref().map_or_else(|error| this.classify.classify(error), |_| Verdict::success()),
                    |rejection| this.reject.reject(rejection),
                ));
                match (Held::take(attempts.call()), ended.result) {
                    (Some(held), Ok(Some((item, stream)))) => {
                        (Some(Ok(item)), Stage::Flowing { stream: Some(stream), held })
                    }
                    (_, result) => (result.err().map(Err), Stage::Ended),
                }
            }
            StageView::Flowing { stream, held } => {
                let next =
                    |cx: &mut Context<'_>| stream.as_mut().map_or(Poll::Ready(None), |s| s.as_mut().poll_next(cx));
                let last = match ready!(held.poll(cx, next)) {
                    Ok(Some(Ok(item))) => return Poll::Ready(Some(Ok(item))),
                    last => last,
                };
                *stream = None;
                let error = match last {
                    Ok(last) => {
                        let error = last.and_then(Result::err);
                        held.finish(error.as_ref().map_or(Verdict::success(), |error| this.classify.classify(error)));
                        error
                    }
                    Err(cut) => Some(this.reject.reject(held.cut(cut))),
                };
                (error.map(Err), Stage::Ended)
            }
            StageView::Ended => return Poll::Ready(None),
        };
        this.stage.set(next);
        Poll::Ready(item)
    }
}

impl<F: Operation, C, R> FusedStream for RunStream<F, C, R>
where
    Self: Stream,
{
    fn is_terminated(&self) -> bool {
        matches!(self.stage, Stage::Ended)
    }
}
