//! What the cards and the header say.

use std::future::pending;
use std::io::{self, ErrorKind};

use fleet_tests::{Instance, Server};
use resilience::Priority::{High, Low};
use tests::{Outcome, Parked, TRANSIENT, apply, calls, ms};

use super::{dashboard, of};
use crate::Service;

#[tokio::test]
#[ignore = "needs Chromium: run .ci/with-chromium"]
async fn a_card_says_what_fails_and_for_which_key_and_a_reset_clears_it_at_once() {
    let file = "policies.api.circuit = { consecutive_failures = 4, open_for = '1h' }";
    let service = Service::new(&format!("{file}\ntelemetry = {{ error_text = true, keys = true }}"));
    let (browser, api) = (dashboard(&service).await, service.policy("api"));
    let fail = async |kind| {
        let failed = async { Err::<(), _>(io::Error::new(kind, "<b>certificate</b> expired")) };
        api.run_once(failed).key("eu-1").await.unwrap_err();
    };
    api.run_once(async { Outcome::Ok(()) }).key("us-1").await.unwrap();
    for kind in [[ErrorKind::TimedOut].as_slice(), &[ErrorKind::ConnectionReset; 50]].concat() {
        fail(kind).await;
    }
    browser.see(".card .why", "1 of 2 keys open.").await;
    browser.see(".card .causes", "ConnectionReset 75%, TimedOut 25%").await;
    browser.see(".card .detail", "Last key: eu-1\nLast error: <b>certificate</b> expired").await;
    browser
        .see("#events li", "api has the key eu-1, which is open: too many failures in a row\nConnectionReset 75%")
        .await;

    service.registry.circuit("api").unwrap().reset();
    browser.see(".card .why", "0 of 2 keys open.").await;
    let shown = "['.card .state', '#health', '.card .why'].map((part) => document.querySelector(part).textContent)";
    assert_eq!(browser.evaluate(shown).await, serde_json::json!(["closed", "healthy", "0 of 2 keys open."]));
    browser.close().await;
}

#[tokio::test]
#[ignore = "needs Chromium: run .ci/with-chromium"]
async fn timeouts_show_as_failures_and_the_header_is_not_healthy_while_they_last() {
    let service = Service::new("policies.slow.timeout = '5ms'");
    let (browser, slow) = (dashboard(&service).await, service.policy("slow"));
    browser.see("#health", "healthy").await;
    tokio::spawn(async move { while slow.run_once(pending::<Outcome>()).await.is_err() {} });
    browser.see("#health", "calls failing").await;
    browser.see(".card .state", "failing").await;
    browser.see(".card .causes", "timeout 100%").await;
    let rates =
        "['failed', 'rejected'].map((rate) => document.querySelector(`.rates .${rate} dd`).textContent !== '0')";
    assert_eq!(browser.evaluate(rates).await, serde_json::json!([true, false]));
    browser.close().await;
}

#[tokio::test]
#[ignore = "needs Chromium: run .ci/with-chromium"]
async fn calls_that_wait_for_tokens_or_have_stalled_are_not_green() {
    let service = Service::new(
        "policies.limited.rate_limit = { rate = 1, per = '10m', burst = 1, max_wait = '1h' }
         policies.hung.circuit.stall_after = '100ms'",
    );
    let (limited, hung) = (service.policy("limited"), service.policy("hung"));
    let _calls = [Parked::new(&limited).await, Parked::new(&limited).await, Parked::new(&hung).await];
    tokio::time::sleep(ms(300)).await;
    Parked::new(&hung).await.cancel().await;
    let browser = dashboard(&service).await;
    browser.see(&of("limited", ".state"), "queueing").await;
    browser.see(&of("limited", ".waits"), "1 queued for tokens").await;
    browser.see(&of("hung", ".waits"), "1 attempt stalled").await;
    browser.see("#health", "calls stalled").await;
    browser.close().await;
}

#[tokio::test]
#[ignore = "needs Chromium: run .ci/with-chromium"]
async fn a_policy_that_the_file_has_dropped_is_shown_and_can_be_reset() {
    let service = Service::new("policies.orders.circuit.open_for = '1h'");
    let (browser, orders) = (dashboard(&service).await, service.policy("orders"));
    calls(&orders, 10, Err(TRANSIENT)).await;
    apply(&service.registry, "policies.ordres.circuit = {}");
    browser.see("#alerts", "No longer in the file, but still in use under the last settings: orders.").await;
    browser.see(&of("orders", ".state"), "open").await;
    browser.click(&of("orders", "[data-action=reset]")).await;
    browser.click("#steer [name=confirm]").await;
    browser.see(&of("orders", ".state"), "not in file").await;
    assert_eq!(tests::call(&orders, Ok(())).await, Ok(()));
    browser.click(&of("orders", "[data-action=settings]")).await;
    browser.see("#settings tbody", "circuit.open_for\"1h\"").await;
    browser.see("#settings .removed", "put it back").await;
    browser.close().await;
}

#[tokio::test]
#[ignore = "needs Chromium: run .ci/with-chromium"]
async fn patient_waiters_show_whether_they_wait_for_a_slot_or_for_the_circuit() {
    let service = Service::new("policies.mail = { circuit = {}, bulkhead.concurrency = 1, patience = 'forever' }");
    let (browser, mail) = (dashboard(&service).await, service.policy("mail"));
    let mut jobs = vec![Parked::new(&mail).await, Parked::new(&mail).await];
    browser.see(".card .waits", "1 call waiting with patience").await;
    browser.see(".card .state", "queueing").await;

    service.registry.circuit("mail").unwrap().force_open();
    jobs.push(Parked::new(&mail).await);
    browser.see(".card .waits", "2 calls waiting with patience").await;
    for job in jobs {
        job.cancel().await;
    }
    browser.until("!document.querySelector('.card .waits').checkVisibility()").await;
    browser.close().await;
}

async fn briefly() -> Outcome {
    tokio::task::yield_now().await;
    Ok(())
}

#[tokio::test]
#[ignore = "needs Chromium: run .ci/with-chromium"]
async fn a_card_says_which_priorities_are_shed() {
    let service = Service::new("policies.db.bulkhead = { concurrency = 1, queue = 1 }\npolicies.plain.bulkhead = {}");
    let (browser, db, plain) = (dashboard(&service).await, service.policy("db"), service.policy("plain"));
    tokio::spawn(async move {
        loop {
            // The first runs, and the last takes the place of the second.
            let call = |priority| db.run_once(briefly()).priority(priority);
            let _ = tokio::join!(call(High), call(Low), call(High), calls(&plain, 1, Ok(())));
            tokio::time::sleep(ms(20)).await;
        }
    });
    let shed = r"/^high priority: [\d.]+\/s, none shed\nlow priority: [\d.]+\/s, 100% shed$/";
    browser.until(&format!("{shed}.test(document.querySelector({:?}).innerText)", of("db", ".priorities"))).await;
    let is_shown = format!("document.querySelector({:?}).checkVisibility()", of("plain", ".priorities"));
    assert_eq!(browser.evaluate(&is_shown).await, false);
    browser.close().await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Chromium and Redis: run .ci/with-chromium"]
async fn a_card_counts_the_keys_that_the_fleet_shares_and_those_that_are_alone() {
    let redis = Server::start();
    let file = "policies.api = { circuit.shared = true, rate_limit = { rate = 1000, shared = true } }";
    let instance = Instance::join(&redis.url(), 1, file);
    let browser = dashboard(&Service::of(instance.registry.clone())).await;
    tokio::spawn(async move {
        loop {
            let _ = tokio::join!(instance.call("eu-1", Ok(())), instance.call("us-1", Ok(())));
            tokio::time::sleep(ms(50)).await;
        }
    });
    let of_both = |text: &str| format!("circuit {text}\nrate limit {text}");
    browser.see(".card .fleet", &of_both("shared with the fleet: 2 keys in step")).await;
    drop(redis);
    browser.see(".card .fleet", &of_both("out of touch with the fleet: 2 keys alone")).await;
    browser.see("#alerts", "Redis cannot be reached.").await;
    browser.close().await;
}
