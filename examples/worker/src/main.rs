//! Sixteen consumers deliver a queue of mail through an outage of the mail server.

mod world;

use std::io;
use std::sync::Arc;
use std::time::Duration;

use resilience::resilient;
use tokio::task::JoinSet;
use tokio::time::sleep;
use world::{Job, MailServer, Queue};

const JOBS: u32 = 4_000;
const CONSUMERS: usize = 16;

/// A failure is retried until the mail is delivered, and an open circuit is waited for.
#[resilient(circuit = "mail", retry(max = "forever"), patience = "forever")]
async fn deliver(server: &MailServer, job: Job) -> io::Result<()> {
    server.send(job).await
}

async fn consume(queue: Arc<Queue>, server: Arc<MailServer>) {
    let circuit = resilience::registry().circuit("mail").expect("`deliver` defines it");
    loop {
        // During an outage the jobs are safest in the queue.
        circuit.ready().await;
        let Some(job) = queue.take() else { return };
        if let Err(error) = deliver(&server, job).await {
            println!("{job:?} can never be delivered: {error}");
        }
    }
}

async fn report(queue: Arc<Queue>, server: Arc<MailServer>) {
    println!("second  server  circuit    in queue  waiting  delivered  failed requests");
    for second in 0.. {
        let snapshot = resilience::registry().snapshot();
        let state = snapshot.circuit("mail").map_or("", |circuit| circuit.state.as_str());
        let waiting: u64 = snapshot.policies.iter().map(|policy| policy.patient_waiters).sum();
        let (health, delivered, failed) =
            (if server.is_up() { "up" } else { "down" }, server.delivered(), server.failed());
        println!(
            "{second:6}  {health:6}  {state:9}  {:8}  {waiting:7}  {:9}  {failed:15}",
            queue.len(),
            delivered.len()
        );
        sleep(Duration::from_secs(1)).await;
    }
}

async fn work_through(outage: std::ops::Range<Duration>) -> Arc<MailServer> {
    let (queue, server) = (Arc::new(Queue::of(JOBS)), Arc::new(MailServer::down_during(outage)));
    let reporter = tokio::spawn(report(queue.clone(), server.clone()));
    JoinSet::from_iter((0..CONSUMERS).map(|_| consume(queue.clone(), server.clone()))).join_all().await;
    reporter.abort();
    server
}

#[tokio::main(flavor = "current_thread")]
async fn main() {
    let server = work_through(Duration::from_secs(2)..Duration::from_secs(7)).await;
    println!("{} of {JOBS} delivered, after {} failed requests", server.delivered().len(), server.failed());
}

#[tokio::test(start_paused = true)]
async fn each_job_is_delivered_once_through_an_outage_of_ten_minutes() {
    let server = work_through(Duration::from_secs(2)..Duration::from_secs(602)).await;
    let mut delivered = server.delivered();
    delivered.sort();
    assert_eq!(delivered, Vec::from_iter((0..JOBS).map(Job)));
    assert!(server.failed() < 100, "{}", server.failed());
}
