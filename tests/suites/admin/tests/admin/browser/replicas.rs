//! The card of a set of replicas.

use resilience::Replicas;
use serde_json::json;
use tests::{Outcome, TRANSIENT, ms};

use super::{dashboard, of};
use crate::Service;

/// A set whose values say whether each replica answers, and steady calls to it for as long as the test runs.
fn called<const N: usize>(service: &Service, name: &str, replicas: [(String, bool); N]) -> Replicas<bool> {
    let (hosts, policy) = (Replicas::new_in(&service.registry, name, replicas), service.policy("stock"));
    let kept = hosts.clone();
    tokio::spawn(async move {
        loop {
            let _: Outcome = policy.run(|| async { if *hosts.pick()? { Ok(()) } else { Err(TRANSIENT) } }).await;
            tokio::time::sleep(ms(5)).await;
        }
    });
    kept
}

const FILE: &str = "policies.stock.retry = { delay = '1ms', budget = false }";

#[tokio::test]
#[ignore = "needs Chromium: run .ci/with-chromium"]
async fn an_ejected_replica_comes_first_with_its_cause_until_it_is_replaced() {
    let service = Service::new(FILE);
    let browser = dashboard(&service).await;
    let three = |last: &str, is_up| [("a", true), ("b", true), (last, is_up)].map(|(name, is_up)| (name.into(), is_up));
    // A set may have a policy's name.
    let hosts = called(&service, "stock", three("z<i>", false));
    browser.see("#summary", "1 policy · 1 replica set · 1 with replicas ejected").await;
    browser.see(".card .why", "2 of 3 replicas in use.\nz<i> was ejected").await;
    browser.see(".card .why", "ago: too many calls failed.").await;
    browser.see(".card td", "z<i> (ejected)").await;
    let [picked, failed] =
        [2, 3].map(|column| format!("document.querySelector('.card tr:last-child td:nth-child({column})')"));
    browser.until(&format!("{picked}.textContent > 0 && {failed}.textContent === '0'")).await;

    hosts.set(three("c", true));
    browser.see(&of("replicas of stock", ".state"), "serving").await;
    let names = "[...document.querySelectorAll('.card td:first-child')].map((cell) => cell.textContent)";
    assert_eq!(browser.evaluate(names).await, json!(["a", "b", "c"]));
    browser.close().await;
}

#[tokio::test]
#[ignore = "needs Chromium: run .ci/with-chromium"]
async fn a_set_that_is_empty_or_fails_as_a_whole_is_not_green_and_a_large_one_fits_a_phone() {
    let service = Service::new(FILE);
    let browser = dashboard(&service).await;
    browser.become_a_phone().await;
    called(&service, "down", ["a", "b"].map(|name| (name.into(), false)));
    let hosts = (0..1000).map(|index| (format!("inventory-{index:03}.eu-west-1.internal.example:8080"), ()));
    let large = Replicas::new_in(&service.registry, "large", hosts);
    browser.see(&of("replicas of down", ".state"), "replicas failing").await;
    browser.see(&of("replicas of down", ".why"), "100% of attempts fail.").await;

    browser.press(&["/", "inventory-003"]).await;
    browser.see(".card:not([hidden]) .why", "1,000 of 1,000 replicas in use.").await;
    browser.see(".card:not([hidden]) .notes", "and 992 more").await;
    let list = "document.querySelector('.card:not([hidden]) .scroll')";
    let fits = format!("[{list}.scrollWidth <= {list}.clientWidth, {list}.offsetHeight < 200]");
    assert_eq!(browser.evaluate(&fits).await, json!([true, true]));

    large.set([("none", ()); 0]);
    browser.see("#summary", "1 with no replicas").await;
    drop(large);
    browser.see("#summary", "1 replica set").await;
    browser.close().await;
}
