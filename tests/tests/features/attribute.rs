//! The same options, written on a function.

use resilience::RejectionKind::{CircuitOpen, Injected, RateLimited};
use resilience::testing::isolate;
use resilience::{CircuitState, resilient, settle_cost};
use tests::{FATAL, Fault, Outcome, TRANSIENT, kind, ms, rejection, secs};
use tokio::time::sleep;

use crate::support::{HANG, Script, timed};

#[tokio::test(start_paused = true)]
async fn a_function_pays_waits_and_settles_under_its_key() {
    #[resilient(rate_limit(rate = 100, per = "10s", burst = 50, max_wait = "1s"), key = tenant, cost = estimate)]
    async fn complete(tenant: &str, estimate: u32, used: u32) -> Outcome {
        settle_cost(used);
        Ok(())
    }
    let _isolation = isolate();
    assert_eq!(timed(complete("a", 50, 20)).await, (Ok(()), ms(0)));
    assert_eq!(timed(complete("a", 40, 40)).await, (Ok(()), secs(1)));
    assert_eq!(rejection(complete("a", 11, 0).await).retry_after(), Some(ms(1100)));
    assert_eq!(timed(complete("b", 50, 50)).await, (Ok(()), ms(0)));
}

#[tokio::test(start_paused = true)]
async fn functions_share_a_named_limit() {
    #[resilient(rate_limit(name = "features.search", rate = 1))]
    async fn defines() -> Outcome {
        Ok(())
    }
    #[resilient(rate_limit = "features.search")]
    async fn refers() -> Outcome {
        Ok(())
    }
    let _isolation = isolate();
    assert_eq!((refers().await, kind(defines().await)), (Ok(()), RateLimited));
}

#[tokio::test(start_paused = true)]
async fn each_hedge_of_a_function_gets_the_arguments_and_the_call_can_be_spawned() {
    #[resilient(hedge(after = "100ms", max = 2))]
    async fn fetch(script: &Script, mut path: String) -> Result<String, Fault> {
        path.push('/');
        Ok(path + &script.attempt().await?.to_string())
    }
    let _isolation = isolate();
    let script = Script::new([(HANG, Ok(())), (10, Err(TRANSIENT)), (10, Ok(()))]);
    let task = tokio::spawn(async move { (fetch(&script, "orders".into()).await, script.starts(), script.running()) });
    assert_eq!(task.await.unwrap(), (Ok("orders/2".into()), vec![0, 100, 110], 0));
}

#[tokio::test(start_paused = true)]
async fn a_function_takes_the_further_options_of_a_circuit() {
    #[resilient(circuit(
        name = "features.slow",
        window_calls = 2,
        slow_after = "1s",
        slow_ratio = 1.0,
        open_for = "1s",
        open_jitter = 0.0,
        max_open_for = "3s",
        ramp_up = "1m"
    ))]
    async fn fetch(seconds: u64) -> Outcome {
        sleep(secs(seconds)).await;
        Ok(())
    }
    let _isolation = isolate();
    fetch(1).await.unwrap();
    for length in [1, 2, 3] {
        fetch(1).await.unwrap();
        assert_eq!(rejection(fetch(0).await).retry_after(), Some(secs(length)));
        sleep(secs(length)).await;
    }
    assert_eq!((fetch(0).await, fetch(0).await, kind(fetch(0).await)), (Ok(()), Ok(()), CircuitOpen));
}

#[tokio::test(start_paused = true)]
async fn an_observed_function_is_never_refused() {
    #[resilient(circuit(name = "features.observed", consecutive_failures = 1, mode = "observe"))]
    async fn fetch() -> Outcome {
        Err(FATAL)
    }
    let isolation = isolate();
    assert_eq!((fetch().await, fetch().await), (Err(FATAL), Err(FATAL)));
    assert_eq!(isolation.registry().circuit("features.observed").unwrap().state(), CircuitState::Open);
}

#[tokio::test(start_paused = true)]
async fn chaos_delays_and_fails_a_function_without_running_it() {
    #[resilient(chaos(error_ratio = 1.0, latency = "1s"), retry(max = 1, delay = "0s"))]
    async fn fetch(runs: &mut u32) -> Outcome {
        *runs += 1;
        Ok(())
    }
    let (_isolation, mut runs) = (isolate(), 0);
    let (result, took) = timed(fetch(&mut runs)).await;
    assert_eq!((kind(result), took, runs), (Injected, secs(2), 0));
}
