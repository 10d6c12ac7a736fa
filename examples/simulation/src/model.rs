//! A peer's rules around the same retries and bulkhead as ours: three retries from 100 ms, and 100 slots.
//! "Not found" is a success to every peer.

use std::cell::{Cell, RefCell};

use tokio::sync::{Semaphore, SemaphorePermit};
use tokio::time::{sleep, timeout};

use crate::rules::{Rules, State};
use crate::seconds;
use crate::server::{Error, Server, within};

pub struct Model {
    state: RefCell<State>,
    timeout: Option<f64>,
    slots: Semaphore,
    queued: Cell<u32>,
}

struct OnDrop<F: FnMut()>(F);

impl<F: FnMut()> Drop for OnDrop<F> {
    fn drop(&mut self) {
        self.0();
    }
}

impl Model {
    pub fn new(rules: Rules, server: &Server) -> Self {
        let timeout = server.world.timeout.or(rules.timeout);
        Self { state: RefCell::new(State::new(rules)), timeout, slots: Semaphore::new(100), queued: Cell::new(0) }
    }

    async fn slot(&self) -> Option<SemaphorePermit<'_>> {
        if self.queued.get() == 50 {
            return None;
        }
        self.queued.set(self.queued.get() + 1);
        let _leave = OnDrop(|| self.queued.set(self.queued.get() - 1));
        timeout(seconds(10.0), self.slots.acquire()).await.ok()?.ok()
    }

    async fn attempt(&self, server: &Server, missing: bool, retry: bool) -> Result<(), Error> {
        let epoch = self.state.borrow_mut().admit(server.now(), server.chance()).ok_or(Error::Refused)?;
        let forget = OnDrop(|| self.state.borrow_mut().forget(epoch));
        let _slot = self.slot().await.ok_or(Error::Refused)?;
        let outcome = within(self.timeout, server.request(missing)).await;
        std::mem::forget(forget);
        self.state.borrow_mut().record(server.now(), epoch, matches!(outcome, Err(Error::Failed)), retry);
        outcome
    }

    pub async fn call(&self, server: &Server, missing: bool) -> Result<(), Error> {
        for retries in 0..=3 {
            if !self.state.borrow_mut().may_send(server.now(), retries > 0) {
                break;
            }
            if retries > 0 {
                sleep(seconds(0.05 * f64::from(1 << retries) * (1.0 + 0.25 * server.chance()))).await;
            }
            match self.attempt(server, missing, retries > 0).await {
                Err(Error::Failed) => {}
                outcome => return outcome,
            }
        }
        Err(Error::Failed)
    }
}
