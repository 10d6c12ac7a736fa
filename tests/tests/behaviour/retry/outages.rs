//! Trouble that retries cannot mend gets few of them.

use resilience::Retry;
use tests::{Load, Server, Subject, TRANSIENT, both};

async fn requests_per_call(retry: Retry, load: Load, server: Server) -> f64 {
    let subject = Subject::build(|p| p.retry(retry));
    assert!(load.losses(|_| server.call(&subject)).await.iter().all(|fault| *fault == TRANSIENT));
    server.requests_per_call(load)
}

#[tokio::test(start_paused = true)]
async fn an_outage_gets_about_one_request_and_the_budget_per_call() {
    for (per_second, fails_in, budget) in [(4, 4, 0.2), (60, 4, 0.2), (60, 900, 0.2), (25, 4, 0.5), (25, 4, 0.1)] {
        let (load, server) = (Load::steady(1_500, per_second), Server::failing(1.0).taking((4, fails_in)));
        let sent = requests_per_call(Retry::new().budget(budget), load, server).await;
        assert!((0.75 * budget..budget + 0.03).contains(&(sent - 1.0)), "{sent} for {load:?} and a budget of {budget}");
    }
}

#[tokio::test(start_paused = true)]
async fn an_outage_gets_no_more_from_a_batch_however_many_retries_it_has() {
    for (calls, max) in [(150, 3), (2_000, 3), (300, 12)] {
        let sent = requests_per_call(Retry::new().max(max), Load::batch(calls), Server::failing(1.0)).await;
        assert!(sent <= 1.2, "{sent} for {calls} calls with {max} retries");
    }
}

async fn assert_at_most_one_and_a_half(load: Load, latencies: (u64, u64)) {
    for share in [0.55, 0.7, 0.85, 0.95] {
        let sent = requests_per_call(Retry::new(), load, Server::failing(share).taking(latencies)).await;
        assert!(sent <= 1.5, "{sent} at {share}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_server_that_fails_most_requests_gets_at_most_one_and_a_half_per_call() {
    assert_at_most_one_and_a_half(Load::steady(1_500, 40), (4, 4)).await;
}

#[tokio::test(start_paused = true)]
async fn it_gets_no_more_from_a_batch() {
    assert_at_most_one_and_a_half(Load::batch(1_500), (600, 600)).await;
}

#[tokio::test(start_paused = true)]
async fn it_gets_no_more_where_its_answers_come_before_its_failures() {
    assert_at_most_one_and_a_half(Load::batch(3_000), (4, 600)).await;
}

both!(
    #[policy(retry)]
    #[takes(key)]
    async fn an_outage_of_10_000_quiet_keys_keeps_to_the_budget(subject: Subject) {
        let (load, server) = (Load::batch(10_000), Server::failing(1.0));
        load.offer(|key| server.call(&subject.key(&key.to_string()))).await;
        assert!(server.requests_per_call(load) <= 1.2, "{}", server.requests_per_call(load));
    }

    #[policy(circuit, retry)]
    #[takes(key)]
    async fn an_outage_of_keys_that_had_answered_keeps_to_the_budget(subject: Subject) {
        for load in [Load::batch(1_500), Load::steady(1_500, 50)] {
            assert_eq!(load.losses(|key| subject.key(&key.to_string()).call(Ok(()))).await, []);
            let server = Server::failing(1.0);
            load.offer(|key| server.call(&subject.key(&key.to_string()))).await;
            assert!(server.requests_per_call(load) <= 1.25, "{} for {load:?}", server.requests_per_call(load));
        }
    }
);
