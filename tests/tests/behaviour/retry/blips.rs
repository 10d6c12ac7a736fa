//! Trouble that retries can mend costs no calls.

use resilience::{Circuit, Retry};
use tests::{Load, Server, Subject, both, ms};

const BLIPS: [u64; 3] = [50, 320, 650];

async fn assert_absorbed(load: Load, latencies: (u64, u64), subject: impl AsyncFn() -> Subject) {
    for blip in BLIPS {
        let subject = subject().await;
        let server = Server::down(0..blip).taking(latencies);
        let lost = load.losses(|_| server.call(&subject)).await.len();
        assert_eq!(lost, 0, "{load:?} in a blip of {blip} ms, with latencies of {latencies:?}");
    }
}

fn retrying(jitter: f64) -> Subject {
    Subject::build(|p| p.retry(Retry::new().jitter(jitter)))
}

fn guarded(jitter: f64) -> Subject {
    Subject::build(|p| p.circuit(Circuit::new()).retry(Retry::new().jitter(jitter)))
}

/// The calls that a server which fails this share of its requests would fail four times, with room for chance.
fn most_by_chance(load: Load, share: f64) -> usize {
    let expected = load.calls as f64 * share.powi(4);
    (expected + 3.0 * expected.sqrt() + 1.0) as usize
}

#[tokio::test(start_paused = true)]
async fn a_blip_costs_steady_traffic_no_calls() {
    for load in [Load::steady(6, 2), Load::steady(50, 45), Load::steady(600, 700)] {
        for jitter in [0.0, 0.25] {
            assert_absorbed(load, (4, 4), async || retrying(jitter)).await;
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_blip_costs_a_batch_no_calls() {
    for load in [Load::batch(20), Load::batch(400)] {
        for jitter in [0.0, 0.25] {
            assert_absorbed(load, (4, 4), async || retrying(jitter)).await;
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_blip_costs_no_calls_where_answers_come_after_the_backoff_has_ended() {
    for latencies in [(350, 1), (3_000, 1), (300, 300)] {
        for load in [Load::batch(20), Load::steady(300, 400)] {
            assert_absorbed(load, latencies, async || retrying(0.25)).await;
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_blip_leaves_a_circuit_that_has_seen_answers_closed() {
    let warm = async || {
        let subject = guarded(0.25);
        subject.calls(1_000, Ok(())).await;
        subject
    };
    for load in [Load::batch(200), Load::steady(300, 250)] {
        assert_absorbed(load, (4, 4), warm).await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_batch_that_opens_a_new_circuit_sits_out_the_break_and_the_probe() {
    for (load, jitter) in [(Load::batch(20), 0.0), (Load::batch(250), 0.0), (Load::batch(250), 0.25)] {
        for latencies in [(4, 4), (1_500, 4)] {
            assert_absorbed(load, latencies, async || guarded(jitter)).await;
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_blip_costs_no_calls_at_10_000_a_second() {
    let (subject, server) = (retrying(0.25), Server::down(0..400));
    assert_eq!(Load::steady(5_000, 10_000).losses(|_| server.call(&subject)).await, []);
}

#[tokio::test(start_paused = true)]
async fn a_blip_costs_a_batch_of_10_000_no_calls() {
    let (subject, server) = (retrying(0.25), Server::down(0..200));
    assert_eq!(Load::batch(10_000).losses(|_| server.call(&subject)).await, []);
}

async fn assert_only_chance_loses(load: Load) {
    for (share, latencies) in [(0.1, (4, 4)), (0.3, (4, 4)), (0.2, (800, 1)), (0.2, (4, 800)), (0.3, (2_000, 2_000))] {
        let (subject, server) = (retrying(0.25), Server::failing(share).taking(latencies));
        let lost = load.losses(|_| server.call(&subject)).await.len();
        assert!(lost <= most_by_chance(load, share), "{lost} lost at {share}, with latencies of {latencies:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn some_errors_cost_light_traffic_only_what_chance_does() {
    assert_only_chance_loses(Load::steady(1_000, 3)).await;
}

#[tokio::test(start_paused = true)]
async fn some_errors_cost_heavy_traffic_only_what_chance_does() {
    assert_only_chance_loses(Load::steady(2_000, 4_000)).await;
}

#[tokio::test(start_paused = true)]
async fn some_errors_cost_a_batch_only_what_chance_does() {
    assert_only_chance_loses(Load::batch(2_000)).await;
}

both!(
    #[policy(retry(max = 15))]
    async fn a_batch_with_many_retries_outlasts_a_longer_outage(subject: Subject) {
        let (load, server) = (Load::batch(700), Server::down(0..9_000));
        assert_eq!(load.losses(|_| server.call(&subject)).await, []);
        assert!(server.requests_per_call(load) < 2.1, "{}", server.requests_per_call(load));
    }

    #[policy(circuit, retry)]
    #[takes(key)]
    async fn a_blip_costs_many_keys_no_calls(subject: Subject) {
        let server = Server::down(0..600);
        assert_eq!(Load::batch(900).losses(|key| server.call(&subject.key(&key.to_string()))).await, []);
    }

    #[policy(retry)]
    #[takes(key)]
    async fn dead_keys_do_not_take_the_retries_of_one_that_answers(subject: Subject) {
        let (dead, live) = (Server::failing(1.0), Server::failing(0.2));
        subject.key("live").slow(ms(4), Ok(())).await.unwrap();
        let (of_dead, of_live) = (Load::steady(3_000, 150), Load::steady(300, 15));
        let (_, lost) = tokio::join!(
            of_dead.offer(|number| dead.call(&subject.key(&(number % 40).to_string()))),
            of_live.losses(|_| live.call(&subject.key("live"))),
        );
        assert!(lost.len() <= most_by_chance(of_live, 0.2), "{} lost", lost.len());
        assert!(dead.requests_per_call(of_dead) < 1.3, "{}", dead.requests_per_call(of_dead));
    }
);
