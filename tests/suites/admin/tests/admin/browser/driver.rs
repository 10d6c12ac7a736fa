//! As much of the WebDriver protocol as the tests need.

use std::os::unix::fs::MetadataExt;
use std::time::{Duration, Instant};

use reqwest::{Client, Method};
use serde_json::{Value, json};
use tests::{ms, secs};

pub const ENTER: &str = "\u{E007}";
pub const ESCAPE: &str = "\u{E00C}";
pub const TAB: &str = "\u{E004}";

pub struct Browser {
    client: Client,
    session: String,
}

impl Browser {
    pub async fn start() -> Self {
        let driver = std::env::var("RESILIENCE_TEST_WEBDRIVER").expect("`.ci/with-chromium` sets the driver's URL");
        let mut flags = vec![
            "--headless",
            "--disable-gpu",
            "--disable-quic",
            "--disable-dev-shm-usage",
            "--no-first-run",
            "--disable-background-networking",
            "--disable-component-update",
            "--disable-sync",
            "--window-size=1440,900",
        ];
        // Chromium's sandbox cannot start as root.
        if std::fs::metadata("/proc/self").is_ok_and(|process| process.uid() == 0) {
            flags.push("--no-sandbox");
        }
        let options = json!({ "goog:chromeOptions": { "args": flags }, "goog:loggingPrefs": { "browser": "ALL" } });
        let mut browser =
            Self { client: Client::builder().no_proxy().build().unwrap(), session: format!("{driver}/session") };
        let started = browser.post("", json!({ "capabilities": { "alwaysMatch": options } })).await;
        browser.session = format!("{}/{}", browser.session, started["sessionId"].as_str().unwrap());
        browser
    }

    async fn command(&self, method: Method, path: &str, body: Value) -> Value {
        let response = self.client.request(method, format!("{}{path}", self.session)).json(&body).send().await.unwrap();
        let (status, mut reply) = (response.status(), response.json::<Value>().await.unwrap());
        assert!(status.is_success(), "{path} {body}: {}", reply["value"]["message"]);
        reply["value"].take()
    }

    async fn post(&self, path: &str, body: Value) -> Value {
        self.command(Method::POST, path, body).await
    }

    pub async fn visit(&self, url: &str) {
        self.post("/url", json!({ "url": url })).await;
    }

    pub async fn reload(&self) {
        self.post("/refresh", json!({})).await;
    }

    pub async fn evaluate(&self, expression: &str) -> Value {
        self.post("/execute/sync", json!({ "script": format!("return {expression}"), "args": [] })).await
    }

    /// Waits until the first element that matches is shown and has this in its text.
    pub async fn see(&self, selector: &str, text: &str) {
        let shown = format!("[document.querySelector({selector:?})].find((e) => e?.checkVisibility())?.textContent");
        let patience = Instant::now() + secs(60);
        loop {
            let seen = self.evaluate(&shown).await;
            if seen.as_str().is_some_and(|seen| seen.contains(text)) {
                return;
            }
            assert!(Instant::now() < patience, "`{selector}` shows {seen}, not {text:?}: {:?}", self.errors().await);
            tokio::time::sleep(ms(50)).await;
        }
    }

    pub async fn click(&self, selector: &str) {
        let found = self.post("/element", json!({ "using": "css selector", "value": selector })).await;
        let id = found.as_object().unwrap().values().next().unwrap().as_str().unwrap();
        self.post(&format!("/element/{id}/click"), json!({})).await;
    }

    /// Clicks the middle of an element, and the same spot again after `pause`, whatever is there by then.
    pub async fn click_twice(&self, selector: &str, pause: Duration) {
        let target = self.post("/element", json!({ "using": "css selector", "value": selector })).await;
        let [down, up] = ["pointerDown", "pointerUp"].map(|kind| json!({ "type": kind, "button": 0 }));
        let (to, wait) = (json!({ "type": "pointerMove", "origin": target, "x": 0, "y": 0 }), pause.as_millis() as u64);
        let steps = json!([to, down, up, { "type": "pause", "duration": wait }, down, up]);
        self.post("/actions", json!({ "actions": [{ "type": "pointer", "id": "mouse", "actions": steps }] })).await;
    }

    pub async fn become_a_phone(&self) {
        let screen = json!({ "width": 390, "height": 844, "deviceScaleFactor": 1, "mobile": true });
        self.post("/goog/cdp/execute", json!({ "cmd": "Emulation.setDeviceMetricsOverride", "params": screen })).await;
    }

    /// Waits until the expression is true.
    pub async fn until(&self, condition: &str) {
        let patience = Instant::now() + secs(60);
        while self.evaluate(condition).await != true {
            assert!(Instant::now() < patience, "`{condition}` is not true: {:?}", self.errors().await);
            tokio::time::sleep(ms(50)).await;
        }
    }

    /// Presses each key, wherever the focus is.
    pub async fn press(&self, keys: &[&str]) {
        let stroke = |key: char| ["keyDown", "keyUp"].map(|kind| json!({ "type": kind, "value": key }));
        let strokes: Vec<Value> = keys.concat().chars().flat_map(stroke).collect();
        self.post("/actions", json!({ "actions": [{ "type": "key", "id": "keys", "actions": strokes }] })).await;
    }

    /// What the console has complained of, other than the status of a reply.
    async fn errors(&self) -> Vec<Value> {
        let log = self.post("/se/log", json!({ "type": "browser" })).await;
        let is_error = |line: &&Value| line["level"] == "SEVERE" && line["source"] != "network";
        log.as_array().unwrap().iter().filter(is_error).cloned().collect()
    }

    /// Fails if a script has thrown or the Content-Security-Policy has had to block anything.
    pub async fn close(self) {
        let errors = self.errors().await;
        self.command(Method::DELETE, "", json!({})).await;
        assert!(errors.is_empty(), "{errors:?}");
    }
}
