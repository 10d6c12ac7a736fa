//! Hands each call the current plan without a write that threads share.
//!
//! A call must keep its plan alive, but one `Arc` cloned by every thread would cost more than the rest of the call. So
//! each thread has a copy of the plan, its *lane*, and replaces it when it sees that the version has moved on. A retired
//! plan lasts until its calls have ended and each thread has made another, so at most one per thread lingers.

use std::cell::RefCell;
use std::sync::Arc;

use thread_local::ThreadLocal;

use super::plan::{Account, Plan};
use crate::sync::{AtomicU64, Mutex, Ordering, Stripe};

/// Aligned so that its reference count has cache lines to itself.
#[repr(align(128))]
pub(super) struct Lane {
    pub plan: Plan,
    pub stripe: Stripe,
    version: u64,
}

pub(crate) struct Lanes {
    /// Changed under the lock. Relaxed: the plan itself is only ever read under the lock.
    version: AtomicU64,
    plan: Mutex<Plan>,
    lanes: ThreadLocal<RefCell<Arc<Lane>>>,
}

impl Lanes {
    pub fn new(plan: Plan) -> Self {
        Self { version: AtomicU64::new(0), plan: Mutex::new(plan), lanes: ThreadLocal::new() }
    }

    pub fn plan(&self) -> Plan {
        self.plan.lock().clone()
    }

    pub fn account(&self) -> Arc<Account> {
        self.plan.lock().account.clone()
    }

    pub fn replace(&self, plan: Plan) {
        let mut current = self.plan.lock();
        *current = plan;
        self.version.fetch_add(1, Ordering::Relaxed);
    }

    #[inline]
    pub(super) fn lane(&self) -> Arc<Lane> {
        if let Some(lane) = self.lanes.get() {
            let lane = lane.borrow();
            if lane.version == self.version.load(Ordering::Relaxed) {
                return lane.clone();
            }
        }
        self.renew()
    }

    #[cold]
    fn renew(&self) -> Arc<Lane> {
        let stripe = Stripe::of_this_thread();
        let plan = self.plan.lock();
        let lane = Arc::new(Lane { plan: plan.clone(), stripe, version: self.version.load(Ordering::Relaxed) });
        drop(plan);
        self.lanes.get_or(|| RefCell::new(lane.clone())).replace(lane.clone());
        lane
    }
}
