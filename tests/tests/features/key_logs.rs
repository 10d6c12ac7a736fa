//! What the circuits of keys put in the log.

use std::future::ready;

use resilience::{Circuit, Policy, Registry};
use tests::{TRANSIENT, record_logs, secs};

#[tokio::test(start_paused = true)]
async fn an_outage_of_a_key_is_logged_when_it_starts_and_when_it_ends_without_the_key() {
    let policy = Policy::builder("hooks").circuit(Circuit::new().min_calls(1)).build_in(Registry::new()).unwrap();
    let (lines, _guard) = record_logs(tracing::Level::INFO);
    for outcome in [Err(TRANSIENT), Err(TRANSIENT), Err(TRANSIENT), Ok(())] {
        assert_eq!(policy.run_once(ready(outcome.clone())).key("secret-host").await, outcome);
        tokio::time::sleep(secs(33)).await;
    }
    let [opened, closed] = &lines.take()[..] else { panic!("expected two lines") };
    assert!(opened.contains("WARN") && opened.contains("a key is open"), "{opened}");
    assert!(closed.contains("INFO") && closed.contains("a key is closed"), "{closed}");
    assert!(!opened.contains("secret") && !closed.contains("secret"));
}
