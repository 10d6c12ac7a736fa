//! The page when the service hangs or restarts, when its file is refused, and on a phone.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Instant;

use axum::Router;
use axum::extract::Request;
use resilience::Config;
use serde_json::json;
use tests::secs;
use tokio::sync::watch;
use tower_service::Service as _;

use super::driver::{Browser, ENTER, ESCAPE};
use super::{of, visit};
use crate::Service;

const FILE: &str = "policies.billing.circuit = {}\npolicies.orders.circuit = {}";

/// One address for whichever router is up. With none, requests wait.
struct Address {
    up: watch::Sender<Option<Router>>,
    posts: Arc<AtomicUsize>,
}

async fn dashboard_of(service: &Service) -> (Browser, Address) {
    let ((up, watched), posts) = (watch::channel(Some(service.router.clone())), Arc::new(AtomicUsize::new(0)));
    let counted = posts.clone();
    let forward = async move |request: Request| {
        counted.fetch_add((request.method() == "POST").into(), Ordering::SeqCst);
        let router = watched.clone().wait_for(Option::is_some).await.unwrap().clone();
        router.unwrap().call(request).await
    };
    let browser = Browser::start().await;
    visit(&browser, Router::new().fallback(forward)).await;
    (browser, Address { up, posts })
}

#[tokio::test]
#[ignore = "needs Chromium: run .ci/with-chromium"]
async fn a_hung_service_shows_at_once_and_its_late_reply_closes_no_other_dialog() {
    let service = Service::new(FILE);
    let (browser, address) = dashboard_of(&service).await;
    address.up.send_replace(None);
    let hung = Instant::now();
    browser.see("#alerts", "does not answer (no reply yet)").await;
    assert!(hung.elapsed() < secs(8), "{:?}", hung.elapsed());

    browser.click(&of("billing", "[data-action=open]")).await;
    browser.press(&[ENTER, ENTER, ENTER]).await;
    browser.see("#steer form[aria-busy=true]", "Force open: billing").await;
    browser.press(&[ESCAPE]).await;
    browser.click(&of("orders", "[data-action=closed]")).await;
    address.up.send_replace(Some(service.router.clone()));
    browser.see("#toast", "billing is forced open").await;
    browser.see("#pulse", "live").await;
    browser.see("#steer form[aria-busy=false]", "Force closed: orders").await;
    assert_eq!(address.posts.load(Ordering::SeqCst), 1);
    browser.close().await;
}

#[tokio::test]
#[ignore = "needs Chromium: run .ci/with-chromium"]
async fn a_restart_is_told_with_what_it_dropped_and_an_id_that_comes_again_is_another_override() {
    let (old, new) = (Service::new(FILE), Service::new(FILE));
    old.post("/overrides", json!({ "policy": "billing", "option": "timeout", "value": "1s" })).await.ok();
    old.post("/circuits/orders/force", json!({ "state": "open" })).await.ok();
    new.post("/overrides", json!({ "policy": "orders", "option": "deadline", "value": "2s" })).await.ok();
    let (browser, address) = dashboard_of(&old).await;
    browser.see("#changes .count", "2").await;

    address.up.send_replace(None);
    browser.click("#change-list li:last-child button").await;
    address.up.send_replace(Some(new.router.clone()));
    browser.see("#toast", "the service has restarted").await;
    assert_eq!(new.overridden().await, ["deadline"]);
    browser.see("#alerts", "It has lost 2 forces and overrides.orders is forced open\nbilling timeout").await;
    browser.see("#change-list li", "orders deadline").await;
    browser.click("#alerts button").await;
    assert_eq!(browser.evaluate("document.querySelectorAll('#alerts li').length").await, 0);
    browser.close().await;
}

#[tokio::test]
#[ignore = "needs Chromium: run .ci/with-chromium"]
async fn a_refused_file_stays_in_view_and_small_and_a_phone_has_the_lists_first_and_large_buttons() {
    let entries =
        |options: &str| (0..1000).map(|index| format!("policies.p{index:03}.{options}\n")).collect::<String>();
    let service = Service::new(&entries("circuit = {}"));
    service.registry.apply(Config::from_toml(&entries("extends = 'nothing'")).unwrap()).unwrap_err();
    service.post("/overrides", json!({ "policy": "p500", "option": "timeout", "value": "1s" })).await.ok();
    let (browser, _address) = dashboard_of(&service).await;
    let edge = async |selector: &str, edge: &str| {
        let expression = format!("document.querySelector({selector:?}).getBoundingClientRect().{edge}");
        browser.evaluate(&expression).await.as_f64().unwrap()
    };
    for is_phone in [false, true] {
        if is_phone {
            browser.become_a_phone().await;
            browser.evaluate("scrollTo(0, 0)").await;
            browser.reload().await;
        }
        browser.see("#alerts", "was refused").await;
        assert!(edge("#change-list button", "bottom").await < 500.0 && edge("#history", "top").await < 500.0);
        browser.click("#alerts summary").await;
        browser.evaluate("scrollTo(0, 20000)").await;
        assert!(edge("#alerts", "top").await >= 0.0 && edge("#alerts", "bottom").await < 350.0, "{is_phone}");
    }
    assert!(edge("#change-list button", "height").await >= 44.0 && edge(".card button", "height").await >= 44.0);
    assert_eq!(browser.evaluate("document.documentElement.scrollWidth").await, 390);
    browser.close().await;
}
