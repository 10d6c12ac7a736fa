//! What is cloned, and when.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

use resilience::resilient;
use tests::{Fault, HANG, Script, TRANSIENT};

use crate::fail_twice;

#[derive(Default)]
struct Counted(Arc<AtomicU32>);

impl Clone for Counted {
    fn clone(&self) -> Self {
        self.0.fetch_add(1, SeqCst);
        Self(self.0.clone())
    }
}

async fn clones(call: impl AsyncFnOnce(Counted) -> Result<(), Fault>) -> u32 {
    let count = Arc::<AtomicU32>::default();
    call(Counted(count.clone())).await.unwrap();
    count.load(SeqCst)
}

#[tokio::test(start_paused = true)]
async fn nothing_is_cloned_without_retry() {
    #[resilient(circuit, timeout = "1s", fallback = |_| async { Ok(()) })]
    async fn consume(argument: Counted) -> Result<(), Fault> {
        drop(argument);
        Ok(())
    }
    assert_eq!(clones(consume).await, 0);
}

#[tokio::test(start_paused = true)]
async fn an_owned_argument_is_cloned_once_for_each_attempt() {
    #[resilient(retry)]
    async fn retried(argument: Counted) -> Result<(), Fault> {
        drop(argument);
        fail_twice().await
    }
    #[resilient(hedge(after = "1s", max = 2))]
    async fn hedged(argument: Counted) -> Result<(), Fault> {
        drop(argument);
        fail_twice().await
    }
    assert_eq!((clones(retried).await, clones(hedged).await), (3, 3));
}

#[tokio::test(start_paused = true)]
async fn borrowed_and_unused_arguments_are_not_cloned() {
    #[resilient(retry)]
    async fn borrow(argument: &Counted, _unused: Counted) -> Result<(), Fault> {
        argument.0.load(SeqCst);
        fail_twice().await
    }
    assert_eq!(clones(async |argument| borrow(&argument, Counted(argument.0.clone())).await).await, 0);
}

#[tokio::test(start_paused = true)]
async fn an_iterator_that_one_attempt_drains_is_whole_for_the_next() {
    #[resilient(retry)]
    async fn sum(mut items: impl Iterator<Item = u32> + Clone, (mut more,): (Vec<u32>,)) -> Result<u32, Fault> {
        let sum = items.by_ref().sum::<u32>() + more.pop().unwrap_or(0);
        fail_twice().await.map(|()| sum)
    }
    assert_eq!(sum(1..=3, (vec![4],)).await, Ok(10));
}

#[tokio::test(start_paused = true)]
async fn a_mut_reference_that_one_attempt_advances_is_whole_for_the_next() {
    #[resilient(retry)]
    async fn fill(mut rest: &mut [u8]) -> Result<usize, Fault> {
        rest[0] += 1;
        rest = &mut rest[1..];
        fail_twice().await.map(|()| rest.len())
    }
    let mut buffer = [0; 4];
    assert_eq!((fill(&mut buffer).await, buffer), (Ok(3), [3, 0, 0, 0]));
}

#[tokio::test(start_paused = true)]
async fn each_hedge_of_a_function_gets_the_arguments_and_the_call_can_be_spawned() {
    #[resilient(hedge(after = "100ms", max = 2))]
    async fn fetch(script: &Script, mut path: String) -> Result<String, Fault> {
        path.push('/');
        Ok(path + &script.attempt().await?.to_string())
    }
    let _isolation = resilience::testing::isolate();
    let script = Script::new([(HANG, Ok(())), (10, Err(TRANSIENT)), (10, Ok(()))]);
    let task = tokio::spawn(async move { (fetch(&script, "orders".into()).await, script.starts(), script.running()) });
    assert_eq!(task.await.unwrap(), (Ok("orders/2".into()), vec![0, 100, 110], 0));
}
