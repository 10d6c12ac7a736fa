//! Runs a client in a world. Calls arrive at random, whether or not earlier ones have ended.

use std::cell::RefCell;
use std::rc::Rc;

use fastrand::Rng;
use resilience::{Priority, RejectionKind};
use tokio::task::{JoinSet, LocalSet};
use tokio::time::{Instant, sleep_until, timeout};

use crate::client::{Client, Process};
use crate::record::{Record, Second};
use crate::seconds;
use crate::server::{Error, Server, within};
use crate::world::{Shape, World};

impl World {
    /// Runs on tokio's paused clock, so the record depends on the seed and not on the machine.
    pub fn run(&self, client: &Client) -> Record {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build();
        let runtime = runtime.expect("a runtime without I/O needs nothing of the system");
        LocalSet::new().block_on(&runtime, self.drive(client))
    }

    async fn drive(&self, client: &Client) -> Record {
        let blank = Record { seconds: vec![Second::default(); self.length().ceil() as usize], ..Record::default() };
        let record = Rc::new(RefCell::new(blank));
        let server = Server::new(self.clone(), record.clone());
        let run = Rc::new(Run { processes: client.start(&server), server, record });

        let (began, mut rng) = (Instant::now(), Rng::with_seed(self.seed));
        let (mut now, mut calls) = (0.0, JoinSet::new());
        let mut turns = (0..run.processes.len()).cycle();
        while now < self.length() {
            sleep_until(began + seconds(now)).await;
            run.note_arrival(now);
            let process = turns.next().expect("a client has a process");
            let priority = if self.high > 0.0 && rng.f64() < self.high { Priority::High } else { Priority::Normal };
            calls.spawn_local(run.clone().call(process, now as usize, rng.f64() < self.misses, priority));
            now += Shape::Exponential.draw(&mut rng) / self.at(now).rate;
            while let Some(ended) = calls.try_join_next() {
                ended.expect("no call panics");
            }
        }
        // A call that hangs for good is simply not served.
        timeout(seconds(self.grace), calls.join_all()).await.ok();
        Record { openings: run.processes.iter().map(Process::openings).sum(), ..run.record.take() }
    }
}

/// What the calls of a run share.
struct Run {
    server: Server,
    processes: Vec<Process>,
    record: Rc<RefCell<Record>>,
}

impl Run {
    fn note_arrival(&self, now: f64) {
        let mut record = self.record.borrow_mut();
        record.servable += self.server.world.servable(now);
        let second = &mut record.seconds[now as usize];
        if second.offered == 0 {
            second.limit = self.processes.iter().map(Process::limit).sum();
        }
        second.offered += 1;
    }

    async fn call(self: Rc<Self>, process: usize, second: usize, missing: bool, priority: Priority) {
        let arrived = Instant::now();
        let outcome =
            within(self.server.world.patience, self.processes[process].call(&self.server, missing, priority)).await;
        let second = &mut self.record.borrow_mut().seconds[second];
        if priority == Priority::High {
            second.high += 1;
            second.high_served += usize::from(matches!(outcome, Ok(()) | Err(Error::Missing)));
        }
        match outcome {
            Ok(()) | Err(Error::Missing) => second.latencies.push(arrived.elapsed().as_secs_f32() * 1e3),
            Err(Error::Rejected(rejection)) if rejection.kind() == RejectionKind::BulkheadFull => second.shed += 1,
            Err(_) => {}
        }
    }
}
