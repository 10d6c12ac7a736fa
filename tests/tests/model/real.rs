//! Puts a case of the plain model to the engine, and tells its story.

use std::cell::{Cell, RefCell};
use std::future::ready;
use std::pin::pin;

use futures_util::{StreamExt, poll, stream};
use resilience::RejectionKind::RateLimited;
use resilience::{Policy, RateLimit, Registry, Verdict};
use tests::{CONFLICT, FATAL, Fault, Outcome, PERMANENT, TRANSIENT, hinted, ms};
use tokio::time::{Instant, sleep, timeout};

use crate::plain::retries::{Answer, Case, Key, Story};
use crate::plain::streams::Step;

pub const FAULTS: [Answer; 9] = {
    use Answer::*;
    [Transient, Transient, Hinted(14), Hinted(60), NotSent, Conflict, Fatal, Permanent, Refused]
};

/// `None` for an answer that is no error of the dependency's.
fn fault_of(answer: Answer) -> Option<Fault> {
    Some(match answer {
        Answer::Transient => TRANSIENT,
        Answer::Hinted(hint) => hinted(ms(hint)),
        Answer::NotSent => Fault::Judged(Verdict::transient().not_sent()),
        Answer::Conflict => CONFLICT,
        Answer::Fatal => FATAL,
        Answer::Permanent => PERMANENT,
        Answer::Success | Answer::Refused | Answer::Rejected(_) => return None,
    })
}

fn answer_of(outcome: Outcome) -> Answer {
    match outcome {
        Ok(()) => Answer::Success,
        Err(Fault::Rejected(rejection)) if rejection.kind() == RateLimited => Answer::Refused,
        Err(Fault::Rejected(rejection)) => Answer::Rejected(rejection.kind()),
        Err(fault) => FAULTS.into_iter().find(|answer| fault_of(*answer).as_ref() == Some(&fault)).unwrap(),
    }
}

pub struct Real {
    registry: Registry,
    policy: Policy,
    /// On the same circuit and on the same bulkhead, which may be full. The model knows nothing of it, since a call
    /// through it must change nothing.
    nested: Policy,
    /// The only one with a rate limit, whose burst is too small for its calls.
    refusing: Policy,
    began: Instant,
}

impl Real {
    pub fn new(policy: Policy, registry: &Registry) -> Self {
        let nested = Policy::builder("nested").circuit(policy.name()).bulkhead(policy.name());
        let refusing = Policy::builder("refusing").rate_limit(RateLimit::new().rate(1));
        let [nested, refusing] = [nested, refusing].map(|builder| builder.build_in(registry).unwrap());
        Self { registry: registry.clone(), policy, nested, refusing, began: Instant::now() }
    }

    fn now(&self) -> u64 {
        self.began.elapsed().as_millis() as u64
    }

    async fn work(&self, length: u64, answer: Answer, nests_under: Option<Key>) -> Outcome {
        let work = async {
            sleep(ms(length)).await;
            match answer {
                Answer::Refused => self.refusing.run_once(ready(Ok(()))).cost(2).await,
                _ => fault_of(answer).map_or(Ok(()), Err),
            }
        };
        match nests_under {
            Some(key) => key.into_iter().fold(self.nested.run_once(work), |call, key| call.key(key)).await,
            None => work.await,
        }
    }

    pub async fn call(&self, case: &Case, nests: bool) -> Story {
        let (story, fell_back) = (RefCell::new(Story::default()), Cell::new(false));
        let attempt = || {
            let (length, answer) = case.script[resilience::attempt().unwrap() as usize - 1];
            story.borrow_mut().attempts.push((self.now(), resilience::remaining().unwrap().as_millis() as u64));
            self.work(length, answer, nests.then_some(case.key))
        };
        let fallback = |error| {
            assert!(!fell_back.replace(true));
            error
        };
        let whole = async {
            let Some(steps) = &case.stream else {
                let call = case.key.into_iter().fold(self.policy.run(attempt), |call, key| call.key(key));
                return call.fallback(|error| ready(Err(fallback(error)))).await;
            };
            let later = |step: &Step| {
                let (work, goes_on) =
                    (self.work(step.length, step.answer.unwrap_or(Answer::Success), None), step.answer);
                async move { Some(work.await).filter(|_| goes_on.is_some()) }
            };
            let open = || ready(Ok(stream::once(attempt()).chain(stream::iter(steps).filter_map(later))));
            let items = case.key.into_iter().fold(self.policy.stream(open), |items, key| items.key(key));
            self.read(items.fallback(|error| ready(Err::<stream::Empty<_>, _>(fallback(error)))), steps, &story).await
        };
        let answer = timeout(ms(case.patience), whole).await.ok().map(answer_of);
        Story { answer, fell_back: fell_back.get(), ended: self.now(), ..story.take() }
    }

    async fn read(
        &self,
        items: impl stream::Stream<Item = Outcome>,
        steps: &[Step],
        story: &RefCell<Story>,
    ) -> Outcome {
        let (mut items, mut steps) = (pin!(items), steps.iter());
        while let Some(item) = items.next().await {
            if item.is_err() {
                assert_eq!(items.next().await, None);
                return item;
            }
            let step = steps.next().unwrap();
            story.borrow_mut().items.push(self.now());
            assert!(!step.asks_first || poll!(items.next()).is_pending());
            sleep(ms(step.pause)).await;
            let in_flight = self.registry.snapshot().bulkhead(self.policy.name()).unwrap().in_flight;
            story.borrow_mut().held.push(in_flight > 0);
        }
        Ok(())
    }
}
