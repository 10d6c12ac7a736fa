//! Builds a policy at run time, changes it while calls are in flight, and removes it.

use std::io;
use std::time::Duration;

use resilience::{Bulkhead, Policy, resilient};
use tokio::task::JoinSet;
use tokio::time::sleep;

/// Runs under whatever is defined as `reports` when it is called.
#[resilient(policy = "reports")]
async fn render_report() -> io::Result<()> {
    sleep(Duration::from_millis(200)).await;
    Ok(())
}

fn define_reports(concurrency: u32) -> Result<Policy, resilience::Error> {
    Policy::builder("reports").circuit("renderer").bulkhead(Bulkhead::new().concurrency(concurrency)).build()
}

async fn show_load(when: &str) {
    sleep(Duration::from_millis(20)).await;
    if let Some(bulkhead) = resilience::registry().snapshot().bulkhead("reports") {
        println!("{when}: {} running, {} queued", bulkhead.in_flight, bulkhead.queued);
    }
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let registry = resilience::registry();
    println!("Before it is built: {:?}", render_report().await.map_err(|error| error.to_string()));

    let policy = define_reports(2)?;
    registry.check()?;
    let reports: JoinSet<_> = (0..8).map(|_| render_report()).collect();
    show_load("With a limit of 2").await;

    // Building the name again changes its parameters. The calls in flight, the queue and the handle all carry on.
    define_reports(6)?;
    show_load("With a limit of 6").await;

    if let Err(error) = define_reports(0) {
        println!("A bad change is refused: {error}");
    }
    let served = reports.join_all().await.into_iter().filter(Result::is_ok).count();
    println!("{served} of 8 reports were served");

    let circuit = registry.circuit("renderer").ok_or("the policy has a circuit")?;
    circuit.force_open();
    let report =
        policy.run(|| async { io::Result::Ok("a fresh report") }).fallback(|_| async { Ok("a cached report") });
    println!("With the circuit forced open: {}", report.await?);
    circuit.reset();

    registry.remove("reports");
    println!("After it is removed: {:?}", render_report().await.map_err(|error| error.to_string()));
    Ok(())
}
