//! Hands each call the current plan without a write that threads share, and usually without any atomic write at all.
//!
//! A call must keep its plan alive, but one `Arc` cloned by every thread would cost more than the rest of the call. So
//! each thread has a copy of the plan, its *lane*, and replaces it when it sees that the version has moved on. A call
//! that ends does not drop its reference but leaves it on the thread as a *spare*, for the next call to take.
//!
//! What lingers of retired plans is bounded: one lane for each thread and policy, and each thread's few spares.

use std::cell::Cell;
use std::ops::Deref;
use std::sync::Arc;

use super::plan::{Plan, PolicyState};
use crate::runtime::sync::{AtomicU64, Mutex, Ordering, Stripe, Striped};

/// Aligned so that its reference count has cache lines to itself.
#[repr(align(128))]
struct LocalPlan {
    plan: Plan,
    version: u64,
}

const SPARE_SLOTS: usize = 16;

thread_local! {
    /// By version, modulo their number.
    static SPARES: [Cell<Option<Arc<LocalPlan>>>; SPARE_SLOTS] = const { [const { Cell::new(None) }; SPARE_SLOTS] };
}

/// Exchanges `lane` with what is in the version's slot. A thread that is being torn down has no slots.
#[inline(always)]
fn swap_spare(version: u64, lane: &mut Option<Arc<LocalPlan>>) {
    let _ = SPARES.try_with(|spares| *lane = spares[version as usize % SPARE_SLOTS].replace(lane.take()));
}

/// A call's hold on its plan.
#[derive(Clone)]
pub(super) struct PlanRef {
    /// `None` only while it is dropped.
    lane: Option<Arc<LocalPlan>>,
    /// The lane's, or older. Reading the lane's own would make each call wait for the last to put its spare back.
    version: u64,
}

impl Deref for PlanRef {
    type Target = Plan;

    #[inline(always)]
    fn deref(&self) -> &Plan {
        &self.lane.as_ref().expect("a lease has its lane until it is dropped").plan
    }
}

impl Drop for PlanRef {
    #[inline(always)]
    fn drop(&mut self) {
        swap_spare(self.version, &mut self.lane);
    }
}

pub(crate) struct PlanCell {
    /// Unique among all plans, and changed under the lock. Relaxed: the plan itself is only read under the lock.
    version: AtomicU64,
    plan: Mutex<Plan>,
    /// By stripe, which unlike a thread-local is there even while the thread ends.
    plans: Striped<Mutex<Option<Arc<LocalPlan>>>>,
}

fn next_version() -> u64 {
    static NEXT: std::sync::atomic::AtomicU64 = std::sync::atomic::AtomicU64::new(0);
    NEXT.fetch_add(1, Ordering::SeqCst)
}

impl PlanCell {
    pub fn new(plan: Plan) -> Self {
        Self { version: AtomicU64::new(next_version()), plan: Mutex::new(plan), plans: Striped::wide() }
    }

    pub fn plan(&self) -> Plan {
        self.plan.lock().clone()
    }

    pub fn account(&self) -> Arc<PolicyState> {
        self.plan.lock().account.clone()
    }

    pub fn replace(&self, plan: Plan) {
        let mut current = self.plan.lock();
        if let Some(allowance) = current.allowance {
            current.account.budget.pay_in(allowance, current.account.counters.calls());
        }
        *current = plan;
        let retired = self.version.swap(next_version(), Ordering::Relaxed);
        drop(current);
        swap_spare(retired, &mut None);
    }

    #[inline(always)]
    pub(super) fn lease(&self) -> PlanRef {
        let (version, mut spare) = (self.version.load(Ordering::Relaxed), None);
        swap_spare(version, &mut spare);
        let lane = match spare {
            Some(spare) if spare.version == version => spare,
            other => self.own_lane(version, other),
        };
        PlanRef { lane: Some(lane), version }
    }

    #[inline(never)]
    fn own_lane(&self, version: u64, _evicted: Option<Arc<LocalPlan>>) -> Arc<LocalPlan> {
        let own = self.plans.get(Stripe::current());
        if let Some(lane) = own.lock().as_ref().filter(|lane| lane.version == version) {
            return lane.clone();
        }
        let plan = self.plan.lock();
        let lane = Arc::new(LocalPlan { plan: plan.clone(), version: self.version.load(Ordering::Relaxed) });
        drop(plan);
        let _retired = own.lock().replace(lane.clone());
        lane
    }
}

impl Drop for PlanCell {
    /// Other threads' spares are out of reach, but a program with one thread keeps nothing of a policy that is gone.
    fn drop(&mut self) {
        swap_spare(self.version.load(Ordering::Relaxed), &mut None);
    }
}
