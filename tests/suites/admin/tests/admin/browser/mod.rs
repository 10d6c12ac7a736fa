//! The dashboard in Chromium.
#![cfg(unix)]

mod actions;
mod cards;
mod driver;
mod replicas;
mod trouble;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use axum::Router;
use axum::http::StatusCode;
use axum::middleware::map_request;
use resilience::admin::Admin;
use resilience::{CircuitState, Config, Policy, Registry};
use serde_json::json;
use tests::{Parked, TRANSIENT, calls};
use tokio::net::TcpListener;

use crate::{Service, TOKEN};
use driver::{Browser, ENTER, ESCAPE, TAB};

const FILE: &str = r#"
    defaults.circuit.open_for = "1h"
    policies.billing = { circuit = {}, bulkhead.concurrency = 4 }
    policies."shop::orders/fetch" = { circuit = {}, retry.max = 0 }
"#;
const ORDERS: &str = "shop::orders/fetch";

/// Returns the URL of the server's root, without the slash.
async fn serve(app: Router) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    tokio::spawn(axum::serve(listener, app).into_future());
    url
}

async fn log_in(browser: &Browser, url: &str) {
    browser.visit(url).await;
    browser.see("#login", "Admin token").await;
    browser.press(&[TOKEN, ENTER]).await;
    browser.see("#pulse", "live").await;
}

async fn dashboard(service: &Service) -> Browser {
    let browser = Browser::start().await;
    visit(&browser, service.router.clone()).await;
    browser
}

async fn visit(browser: &Browser, admin: Router) {
    log_in(browser, &format!("{}/admin", serve(Router::new().nest_service("/admin", admin)).await)).await;
}

/// The selector of a part of a policy's card.
fn of(policy: &str, part: &str) -> String {
    format!(".card[aria-label='{policy}'] {part}")
}

#[tokio::test]
#[ignore = "needs Chromium: run .ci/with-chromium"]
async fn a_circuit_that_trips_comes_first_and_can_be_reset() {
    let service = Service::new(FILE);
    let browser = dashboard(&service).await;
    let _running = Parked::new(&service.policy("billing")).await;
    browser.see(".card .name", "billing").await;
    browser.see(".card .slots", "1 of 4 slots").await;

    calls(&service.policy(ORDERS), 10, Err(TRANSIENT)).await;
    browser.see(".card .state", "open").await;
    browser.see(".card .name", ORDERS).await;
    browser.see(".card .why", "too many calls failed.\nNext probe in 1h").await;
    browser.see("#health", "degraded").await;
    browser.see("#events li", "shop::orders/fetch is open").await;
    assert_eq!(browser.evaluate("document.querySelector('.spark .failed').getBBox().height > 20").await, true);

    browser.click(".card [data-action=reset]").await;
    browser.click("#steer [name=confirm]").await;
    browser.see("#toast", "shop::orders/fetch is closed, on this instance").await;
    browser.see("#health", "healthy").await;
    assert_eq!(service.registry.circuit(ORDERS).unwrap().state(), CircuitState::Closed);
    browser.close().await;
}

#[tokio::test]
#[ignore = "needs Chromium: run .ci/with-chromium"]
async fn one_of_a_thousand_policies_can_be_found_and_forced_by_keyboard() {
    let file: String = (0..1000).map(|index| format!("policies.p{index:03}.circuit = {{}}\n")).collect();
    let service = Service::new(&file);
    let browser = dashboard(&service).await;
    browser.see("#summary", "1,000 policies").await;
    let shown = "document.querySelectorAll('.card:not([hidden])').length";
    assert_eq!(browser.evaluate(shown).await, 1000);
    service.registry.circuit("p999").unwrap().force_closed();
    browser.see(".card .why", "Forced for").await;

    browser.press(&["/", "p742"]).await;
    assert_eq!(browser.evaluate(shown).await, 1);
    browser.press(&[TAB, ENTER, "drill", ENTER]).await;
    browser.see("#change-list li", "p742 is forced open").await;
    let forced = service.registry.circuit("p742").unwrap().snapshot();
    assert_eq!((forced.state, forced.force_reason.as_deref()), (CircuitState::ForcedOpen, Some("drill")));
    let focus = "[document.activeElement.closest('.card:first-child')?.ariaLabel, document.activeElement.textContent]";
    assert_eq!(browser.evaluate(focus).await, json!(["p742", "Force open"]));
    browser.close().await;
}

#[tokio::test]
#[ignore = "needs Chromium: run .ci/with-chromium"]
async fn an_option_can_be_overridden_and_the_override_withdrawn() {
    let service = Service::new(FILE);
    let browser = dashboard(&service).await;
    browser.click(".card [data-action=settings]").await;
    browser.see("#settings tbody", "bulkhead.concurrency4").await;
    browser.press(&["bulkhead.concurrency", TAB, "0", ENTER]).await;
    browser.see("#settings .error", "but is 0").await;
    browser.press(&["\u{E003}", "9", ENTER]).await;
    browser.see(".card .slots", "0 of 9 slots").await;

    browser.click("#change-list button").await;
    browser.see("#events li", "billing bulkhead.concurrency = 9 withdrawn").await;
    assert_eq!(service.setting("billing", "bulkhead.concurrency"), "4");
    browser.close().await;
}

#[tokio::test]
#[ignore = "needs Chromium: run .ci/with-chromium"]
async fn markup_in_a_name_a_key_or_a_reason_stays_text() {
    const MARKUP: &str = "</script><script>document.title='x'</script><img src=x>?#%";
    let service = Service::of(Registry::new());
    let circuit = resilience::Circuit::new().consecutive_failures(1);
    let policy = Policy::builder(MARKUP).circuit(circuit).build_in(&service.registry).unwrap();
    let _ = policy.run(|| async { Err::<(), _>(TRANSIENT) }).key("<i>key</i>").await;
    let browser = dashboard(&service).await;
    browser.see(".card .name", MARKUP).await;

    browser.click(".card [data-action=settings]").await;
    browser.see("#settings .keys", "Open keys: <i>key</i>").await;
    browser.press(&[ESCAPE]).await;
    browser.click(".card [data-action=open]").await;
    browser.press(&["<i>why</i>", ENTER]).await;
    browser.see("#change-list li", "<i>why</i>").await;
    browser.see("#events li", MARKUP).await;
    assert_eq!(browser.evaluate("document.querySelectorAll('script, img, i').length").await, 1);
    browser.close().await;
}

#[tokio::test]
#[ignore = "needs Chromium: run .ci/with-chromium"]
async fn the_page_works_under_any_path_and_keeps_the_token_out_of_urls() {
    let service = Service::new(FILE);
    let app = Router::new()
        .nest_service("/ops/v1.2/admin", service.router.clone())
        .nest("/nested", service.router.clone())
        .nest("/open", Admin::without_token(&service.registry).router());
    let (root, browser) = (serve(app).await, Browser::start().await);

    browser.visit(&format!("{root}/nested")).await;
    browser.see("#login", "Admin token").await;
    browser.press(&["wrong", ENTER]).await;
    browser.see("#login .error", "the token is wrong").await;
    log_in(&browser, &format!("{root}/nested?from=pager#top")).await;
    log_in(&browser, &format!("{root}/ops/v1.2/admin")).await;
    let urls =
        browser.evaluate("[location.href, ...performance.getEntriesByType('resource').map((e) => e.name)]").await;
    let is_ours = |url: &str| url.starts_with(&format!("{root}/ops/v1.2/admin")) && !url.contains(TOKEN);
    assert!(urls.as_array().unwrap().iter().all(|url| is_ours(url.as_str().unwrap())), "{urls}");

    for path in ["/ops/v1.2/admin/", "/open"] {
        browser.visit(&format!("{root}{path}")).await;
        browser.see(".card .name", "billing").await;
    }
    browser.close().await;
}

#[tokio::test]
#[ignore = "needs Chromium: run .ci/with-chromium"]
async fn the_page_says_when_it_is_out_of_date_and_catches_up() {
    let mut service = Service::new(FILE);
    let down = Arc::new(AtomicBool::new(false));
    let is_down = down.clone();
    service.router = service.router.layer(map_request(move |request: axum::extract::Request| {
        std::future::ready(if is_down.load(Ordering::SeqCst) { Err(StatusCode::BAD_GATEWAY) } else { Ok(request) })
    }));
    let browser = dashboard(&service).await;
    down.store(true, Ordering::SeqCst);
    browser.see("#alerts", "does not answer (the server answered 502). This is how it was at").await;

    service.registry.apply(Config::from_toml("policies.search.timeout = '1s'").unwrap()).unwrap();
    down.store(false, Ordering::SeqCst);
    browser.see(".card .name", "search").await;
    assert_eq!(browser.evaluate("document.querySelectorAll('.card, #alerts li').length").await, 1);
    browser.close().await;
}

#[tokio::test]
#[ignore = "needs Chromium: run .ci/with-chromium"]
async fn a_stuck_bulkhead_is_shown_and_a_probe_does_not_change_a_cards_state() {
    let service = Service::new(FILE);
    let (billing, orders) = (service.policy("billing"), service.policy(ORDERS));
    let file = FILE.replace("concurrency = 4", "concurrency = 1, bulkhead.queue = 0");
    tests::apply(&service.registry, &file.replace("1h", "1s"));
    tokio::time::pause();
    let _hung = Parked::new(&billing).await;
    calls(&orders, 10, Err(TRANSIENT)).await;
    for _ in 0..35 {
        tokio::time::sleep(tests::secs(1)).await;
        calls(&billing, 1, Ok(())).await;
        tests::let_tasks_run().await;
    }
    tokio::time::resume();
    let _probe = Parked::new(&orders).await;

    let browser = dashboard(&service).await;
    browser.see("#alerts", "The bulkhead billing is full of calls that do not end.").await;
    browser.see("#summary", "1 stuck · 1 open").await;
    browser.see(".card:last-child .why", "too many calls failed.\nProbes are finding out").await;
    browser.close().await;
}
