//! Forces, resets and overrides do what the operator meant, and say what that is.

use serde_json::json;
use tests::{apply, ms};

use super::driver::{ENTER, ESCAPE, TAB};
use super::{dashboard, of};
use crate::Service;

const FILE: &str = "
    policies.billing = { circuit = {}, bulkhead = 'db' }
    policies.orders = { circuit = {}, bulkhead = 'db', timeout = '1s' }
";

#[tokio::test]
#[ignore = "needs Chromium: run .ci/with-chromium"]
async fn a_double_click_withdraws_one_override_and_the_keyboard_keeps_its_place() {
    let service = Service::new(FILE);
    for option in ["timeout", "deadline", "circuit.window", "circuit.open_for"] {
        service.post("/overrides", json!({ "policy": "orders", "option": option, "value": "9s" })).await.ok();
    }
    let browser = dashboard(&service).await;
    browser.see("#changes .count", "4").await;
    for (pause, left) in [(ms(150), 3), (ms(700), 2)] {
        browser.click_twice("#change-list button", pause).await;
        browser.until(&format!("document.querySelectorAll('#change-list li').length <= {left}")).await;
        assert_eq!(service.overridden().await.len(), left);
    }
    assert_eq!(browser.evaluate("document.activeElement.id").await, "changes");
    browser.press(&[TAB, TAB, ENTER, ENTER]).await;
    browser.until("document.querySelectorAll('#change-list li').length <= 1").await;
    assert_eq!(service.overridden().await, ["circuit.open_for"]);
    assert_eq!(browser.evaluate("document.activeElement.id").await, "changes");
    browser.close().await;
}

#[tokio::test]
#[ignore = "needs Chromium: run .ci/with-chromium"]
async fn settings_say_whom_an_override_reaches_follow_the_file_and_can_withdraw() {
    let service = Service::new(FILE);
    let browser = dashboard(&service).await;
    browser.click(&of("orders", "[data-action=settings]")).await;
    browser.press(&["bulkhead.concurrency"]).await;
    browser.see("#settings .reach", "The bulkhead db reaches 2 policies: billing, orders.").await;
    browser.press(&[TAB, "7", ENTER]).await;
    browser.see("#toast", "reaches 2 policies: billing, orders.").await;
    browser.see("#change-list li", "reaches 2 policies: billing, orders.").await;

    browser.click(&of("orders", "[data-action=settings]")).await;
    browser.see("#settings tbody", "timeout\"1s\"").await;
    apply(&service.registry, &FILE.replace("1s", "2s"));
    browser.see("#settings tbody", "timeout\"2s\"").await;
    browser.click("#settings tbody button").await;
    browser.see("#settings tbody", "bulkhead.concurrency100").await;
    assert_eq!(browser.evaluate("document.activeElement.closest('#settings') !== null").await, true);
    browser.close().await;
}

#[tokio::test]
#[ignore = "needs Chromium: run .ci/with-chromium"]
async fn a_dialog_warns_of_a_critical_circuit_and_of_a_mode_and_events_give_the_reason() {
    let service = Service::new("policies.db.circuit = {}\npolicies.legacy.circuit.mode = 'open'");
    service.registry.set_critical(["db"]);
    let browser = dashboard(&service).await;
    browser.click(&of("legacy", "[data-action=reset]")).await;
    browser.see("#steer .effect", "mode = \"open\" keeps the circuit open").await;
    browser.press(&[ENTER]).await;
    browser.see("#toast", "legacy is forced open, on this instance: its `mode` keeps it open.").await;

    browser.see(&of("db", ".notes"), "critical").await;
    browser.click(&of("db", "[data-action=open]")).await;
    browser.see("#steer .effect", "will fail its readiness probe").await;
    browser.press(&["failover", ENTER]).await;
    browser.see("#health", "not ready").await;
    browser.see("#events li", "db is forced open: failover").await;
    browser.close().await;
}

#[tokio::test]
#[ignore = "needs Chromium: run .ci/with-chromium"]
async fn a_policy_named_with_dots_has_settings_and_can_be_forced() {
    let service = Service::new("policies.'..'.circuit = {}\npolicies.'.'.circuit = {}");
    let browser = dashboard(&service).await;
    for name in ["..", "."] {
        browser.click(&of(name, "[data-action=settings]")).await;
        browser.see("#settings tbody", "circuit.window").await;
        browser.press(&[ESCAPE]).await;
        browser.click(&of(name, "[data-action=open]")).await;
        browser.press(&[ENTER]).await;
        browser.see(&of(name, ".state"), "forced open").await;
    }
    browser.close().await;
}

#[tokio::test]
#[ignore = "needs Chromium: run .ci/with-chromium"]
async fn the_keyboards_focus_follows_a_card_that_a_force_or_a_reset_moves() {
    let service =
        Service::new(&(0..60).map(|index| format!("policies.p{index:02}.circuit = {{}}\n")).collect::<String>());
    let browser = dashboard(&service).await;
    let focus_is_on = |action: &str| {
        format!(
            "document.activeElement.matches({:?}) && (({{ top, bottom }}) => top > 50 && bottom <= innerHeight)(\
             document.activeElement.getBoundingClientRect())",
            of("p59", &format!("[data-action={action}]"))
        )
    };
    browser.evaluate(&format!("document.querySelector({:?}).focus()", of("p59", "[data-action=open]"))).await;
    browser.press(&[ENTER, ENTER]).await;
    browser.see(".card .name", "p59").await;
    browser.until(&focus_is_on("open")).await;
    browser.press(&[TAB, TAB, ENTER, ENTER]).await;
    browser.see(".card .name", "p00").await;
    browser.until(&focus_is_on("reset")).await;
    browser.close().await;
}
