//! Calls inside the bodies of other calls.

mod retries;
mod tasks;
mod unsafe_steps;

use futures_util::future::{join_all, try_join_all};
use futures_util::{FutureExt, poll};
use resilience::CircuitState::{Closed, Open};
use resilience::RejectionKind::{BulkheadFull, CircuitOpen, DeadlineExceeded, TimedOut};
use resilience::{Circuit, Policy, PolicyBuilder, Retry, remaining};
use tests::{Call, Outcome, Recorder, Script, Subject, TRANSIENT};
use tests::{attempt, both, kind, let_tasks_run, ms, panics, secs, timed};
use tokio::time::sleep;

/// A call of `outer` whose body is the call that `inner` makes.
fn nest(outer: &Subject, of: &Subject, inner: impl Fn(&Subject) -> Call + Send + Sync + 'static) -> Call {
    let of = of.clone();
    outer.run(move || inner(&of))
}

fn beside(subject: &Subject, define: impl FnOnce(PolicyBuilder) -> PolicyBuilder) -> Subject {
    Subject::built(define(Policy::builder("other")), &subject.registry)
}

/// A tree of nested calls, each with two children at once, whose leaves take a second.
fn tree(subject: &Subject, depth: u32) -> Call {
    match depth {
        0 => subject.slow(secs(1), Ok(())),
        _ => nest(subject, subject, move |s| {
            try_join_all([tree(s, depth - 1), tree(s, depth - 1)]).map(|r| r.map(drop)).boxed()
        }),
    }
}

both!(
    #[policy(circuit)]
    async fn nested_calls_on_one_circuit_count_once_and_it_recovers(subject: Subject) {
        for failures in 1..=10 {
            assert_eq!(nest(&subject, &subject, |s| s.call(Err(TRANSIENT))).await, Err(TRANSIENT));
            assert_eq!(subject.window(), (failures, failures));
        }
        assert_eq!(subject.state(), Open);
        sleep(secs(33)).await;
        assert_eq!((tree(&subject, 2).await, subject.state()), (Ok(()), Closed));
    }

    #[policy(circuit, bulkhead(concurrency = 1, queue = 0))]
    async fn what_an_attempt_holds_is_found_through_another_policy(subject: Subject) {
        let (other, inner) = (beside(&subject, |b| b.circuit("other").bulkhead("other")), subject.clone());
        let call = nest(&subject, &other, move |other| nest(other, &inner, |s| s.call(Ok(()))));
        assert_eq!(call.await, Ok(()));
        assert_eq!((subject.window(), other.window()), ((1, 0), (1, 0)));
    }

    #[policy(circuit, retry)]
    async fn a_nested_call_starts_no_retry_once_the_shared_circuit_is_open(subject: Subject) {
        let call = tokio::spawn(nest(&subject, &subject, |s| s.script([Err(TRANSIENT), Ok(())])));
        let_tasks_run().await;
        subject.circuit().force_open();
        assert_eq!(kind(call.await.unwrap()), CircuitOpen);
    }

    #[policy(bulkhead(concurrency = 1, queue = 0))]
    async fn recursion_on_a_bulkhead_of_one_runs_on_the_one_slot(subject: Subject) {
        fn chain(subject: &Subject, depth: u32) -> Call {
            if depth == 0 {
                subject.slow(secs(1), Ok(()))
            } else {
                nest(subject, subject, move |s| chain(s, depth - 1))
            }
        }
        let call = tokio::spawn(chain(&subject, 20));
        let_tasks_run().await;
        assert_eq!((subject.load(), kind(subject.run(panics).await)), ((1, 0), BulkheadFull));
        assert_eq!((call.await.unwrap(), subject.load()), (Ok(()), (0, 0)));
    }

    #[policy(bulkhead(concurrency = 1, max_wait = "1m"))]
    async fn a_slot_is_lent_to_one_nested_call_at_a_time_ahead_of_strangers(subject: Subject) {
        let stranger = async {
            sleep(ms(1)).await;
            timed(subject.call(Ok(()))).await
        };
        let ends = tokio::join!(timed(tree(&subject, 3)), stranger);
        assert_eq!(ends, ((Ok(()), secs(8)), (Ok(()), ms(7_999))));
        assert_eq!(subject.load(), (0, 0));
    }

    #[policy(bulkhead(concurrency = 2))]
    async fn nested_calls_also_take_free_slots(subject: Subject) {
        let six = |s: &Subject| try_join_all([(); 6].map(|()| s.slow(secs(1), Ok(())))).map(|r| r.map(drop)).boxed();
        assert_eq!(timed(nest(&subject, &subject, six)).await, (Ok(()), secs(3)));
        assert_eq!(subject.load(), (0, 0));
    }

    #[policy(bulkhead(concurrency = 3, max_wait = "1m"))]
    async fn a_bulkhead_full_of_lenders_does_not_deadlock(subject: Subject) {
        assert_eq!(join_all([(); 9].map(|()| tree(&subject, 2))).await, vec![Ok(()); 9]);
        assert_eq!(subject.load(), (0, 0));
    }

    #[policy(bulkhead(concurrency = 1))]
    async fn a_lent_slot_skips_a_nested_waiter_that_has_left(subject: Subject) {
        let call = nest(&subject, &subject, |s| {
            let (first, gone, last) = (s.slow(secs(2), Ok(())), s.run(panics), s.call(Ok(())));
            async { tokio::join!(biased; first, tokio::time::timeout(secs(1), gone), last).2 }.boxed()
        });
        assert_eq!((timed(call).await, subject.load()), ((Ok(()), secs(2)), (0, 0)));
    }

    #[policy(bulkhead(concurrency = 1))]
    async fn dropping_a_tree_of_calls_midway_frees_its_slot_once(subject: Subject) {
        assert!(tokio::time::timeout(ms(2_500), tree(&subject, 3)).await.is_err());
        assert_eq!(subject.load(), (0, 0));
        let (_first, _second) = (subject.park().await, subject.park().await);
        assert_eq!(subject.load(), (1, 1));
    }

    #[policy(bulkhead(concurrency = 1, queue = 0))]
    async fn a_nested_call_that_outlives_its_lender_keeps_the_slot(subject: Subject) {
        let escaped = Recorder::default();
        let keep = escaped.clone();
        let outer = nest(&subject, &subject, move |s| {
            let (mut inner, keep) = (s.slow(secs(1), Ok(())), keep.clone());
            Box::pin(async move {
                assert!(poll!(&mut inner).is_pending());
                keep.push(inner);
                Ok(())
            })
        });
        assert_eq!(outer.await, Ok(()));
        assert_eq!(kind(subject.run(panics).await), BulkheadFull);
        assert_eq!((escaped.take().remove(0).await, subject.load()), (Ok(()), (0, 0)));
    }

    #[policy(bulkhead(concurrency = 1, queue = 0))]
    async fn a_spawned_task_is_not_nested(subject: Subject) {
        let call = nest(&subject, &subject, |s| tokio::spawn(s.run(panics)).map(Result::unwrap).boxed());
        assert_eq!(kind(call.await), BulkheadFull);
    }

    #[policy(circuit, retry)]
    async fn a_nested_refusal_is_neither_retried_nor_counted(subject: Subject) {
        let other = beside(&subject, |b| b.circuit(Circuit::new()));
        other.circuit().force_open();
        assert_eq!(kind(nest(&subject, &other, |other| other.run(panics)).await), CircuitOpen);
        assert_eq!((subject.counts().attempts, subject.window()), (1, (0, 0)));
    }

    #[policy(circuit, retry(max = 1))]
    async fn a_nested_timeout_or_deadline_is_transient(subject: Subject) {
        let other = beside(&subject, |b| b.timeout(secs(1)));
        assert_eq!(kind(nest(&subject, &other, Subject::hang).await), TimedOut);
        let other = beside(&subject, |b| b.deadline(secs(1)));
        assert_eq!(kind(nest(&subject, &other, Subject::hang).await), DeadlineExceeded);
        assert_eq!(subject.window(), (4, 4));
    }

    #[policy(circuit, timeout = "5s")]
    async fn an_enclosing_deadline_is_not_the_dependencys_fault(subject: Subject) {
        let outer = beside(&subject, |b| b.deadline(secs(1)));
        assert_eq!(kind(nest(&outer, &subject, Subject::hang).await), DeadlineExceeded);
        assert_eq!((subject.window(), subject.counts().cancelled), ((0, 0), 1));
    }

    #[policy(retry(max = 9, jitter = 0.0))]
    async fn no_backoff_begins_that_an_enclosing_deadline_would_cut(subject: Subject) {
        let outer = beside(&subject, |b| b.deadline(ms(500)));
        assert_eq!(timed(nest(&outer, &subject, |s| s.call(Err(TRANSIENT)))).await, (Err(TRANSIENT), ms(300)));
    }

    #[policy(timeout = "2s")]
    async fn a_body_sees_its_own_attempt_and_the_nearest_limit(subject: Subject) {
        let outer = beside(&subject, |b| b.deadline(secs(5)).retry(Retry::new().delay(secs(4)).jitter(0.0)));
        let seen = Recorder::default();
        let record = seen.clone();
        let call = nest(&outer, &subject, move |s| {
            let record = record.clone();
            let look = move || record.push((attempt(), remaining()));
            let in_body = look.clone();
            s.run(move || std::future::ready(Err(TRANSIENT).inspect_err(|_| in_body())))
                .inspect(move |_| look())
                .boxed()
        });
        assert_eq!(call.await, Err(TRANSIENT));
        let expected = [(1, 2), (1, 5), (1, 1), (2, 1)].map(|(attempt, left)| (attempt, Some(secs(left))));
        assert_eq!(seen.take(), expected);
    }
);

/// A dependency behind a policy of its own.
#[derive(Clone)]
struct Service {
    subject: Subject,
    script: Script,
}

impl Service {
    fn new<const N: usize>(outer: &Subject, name: &str, retry: Retry, steps: [(u64, Outcome); N]) -> Self {
        let policy = Policy::builder(name).retry(retry.budget(false)).circuit(Circuit::new().min_calls(1_000));
        Self { subject: Subject::built(policy, &outer.registry), script: Script::new(steps) }
    }

    /// One that is not safe to repeat.
    fn charge<const N: usize>(outer: &Subject, steps: [(u64, Outcome); N]) -> Self {
        Self::new(outer, "charge", Retry::new().max(1).idempotent(false), steps)
    }

    fn call(&self) -> Call {
        self.subject.play(&self.script).map(|result| result.map(drop)).boxed()
    }

    /// Makes a call of `outer`, and gives the requests that it came to.
    async fn requests<F>(&self, outer: &Subject, body: impl Fn(Self) -> F + Send + Sync + 'static) -> usize
    where
        F: Future<Output = Outcome> + Send + 'static,
    {
        let service = self.clone();
        let _ = outer.run(move || body(service.clone())).await;
        self.script.starts().len()
    }
}

async fn then_fail(call: impl Future) -> Outcome {
    call.await;
    Err(TRANSIENT)
}

/// A call of `service` inside a call of each layer, the outermost first.
fn through(layers: Vec<Subject>, service: Service) -> Call {
    let Some((outer, rest)) = layers.split_first() else { return service.call() };
    let rest = rest.to_vec();
    outer.run(move || through(rest.clone(), service.clone()))
}
