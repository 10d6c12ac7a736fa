//! Hands each call the current plan without a write that threads share, and usually without any atomic write at all.
//!
//! A call must keep its plan alive, but one `Arc` cloned by every thread would cost more than the rest of the call. So
//! each thread has a copy of the plan, and replaces it when it sees that the version has moved on. A call that ends does
//! not drop its reference but leaves it in the thread's cache, for the next call to take.
//!
//! What lingers of retired plans is bounded: one copy for each thread and policy, and each thread's small cache.

use std::cell::Cell;
use std::ops::Deref;
use std::sync::Arc;

use super::plan::{Plan, PolicyState};
use crate::runtime::seldom::Seldom;
use crate::runtime::sync::{AtomicU64, Mutex, Ordering, Stripe, Striped};

/// Aligned so that its reference count has cache lines to itself.
#[repr(align(128))]
struct LocalPlan {
    plan: Plan,
    version: u64,
}

const CACHE_SLOTS: usize = 16;

thread_local! {
    /// By version, modulo their number.
    static CACHE: [Cell<Option<Arc<LocalPlan>>>; CACHE_SLOTS] = const { [const { Cell::new(None) }; CACHE_SLOTS] };
}

/// Exchanges `local` with what is in the version's slot. A thread that is being torn down has no slots.
#[inline(always)]
fn swap_cached(version: u64, local: &mut Option<Arc<LocalPlan>>) {
    let _ = CACHE.try_with(|cache| *local = cache[version as usize % CACHE_SLOTS].replace(local.take()));
}

/// A call's hold on its plan.
#[derive(Clone)]
pub(super) struct PlanRef {
    /// `None` once it has been taken or put back.
    local: Seldom<Arc<LocalPlan>>,
    /// The copy's, or older. Reading the copy's own would make each call wait for the last to put it back.
    version: u64,
}

impl PlanRef {
    #[inline]
    pub fn take(&mut self) -> Self {
        Self { local: std::mem::take(&mut self.local), version: self.version }
    }

    /// Leaves its plan for the next call, and says whether it is empty now. It may hold another that it has displaced.
    #[inline(always)]
    pub fn put_back(&mut self) -> bool {
        swap_cached(self.version, &mut self.local);
        self.local.is_none()
    }
}

impl Deref for PlanRef {
    type Target = Plan;

    #[inline]
    fn deref(&self) -> &Plan {
        &self.local.as_ref().expect("it has its plan until it is dropped").plan
    }
}

impl Drop for PlanRef {
    #[inline(always)]
    fn drop(&mut self) {
        if self.local.is_some() {
            self.put_back();
        }
    }
}

pub(crate) struct PlanCell {
    /// Unique among all plans, and changed under the lock. Relaxed: the plan itself is only read under the lock.
    version: AtomicU64,
    plan: Mutex<Plan>,
    /// By stripe, which unlike a thread-local is there even while the thread ends.
    local_plans: Striped<Mutex<Option<Arc<LocalPlan>>>>,
}

fn next_version() -> u64 {
    static NEXT: std::sync::atomic::AtomicU64 = std::sync::atomic::AtomicU64::new(0);
    NEXT.fetch_add(1, Ordering::SeqCst)
}

impl PlanCell {
    pub fn new(plan: Plan) -> Self {
        Self { version: AtomicU64::new(next_version()), plan: Mutex::new(plan), local_plans: Striped::wide() }
    }

    pub fn plan(&self) -> Plan {
        self.plan.lock().clone()
    }

    pub fn policy_state(&self) -> Arc<PolicyState> {
        self.plan.lock().policy_state.clone()
    }

    pub fn replace(&self, plan: Plan) {
        let mut current = self.plan.lock();
        if let Some(allowance) = current.allowance {
            let PolicyState { budget, answering_budget, counters, .. } = &*current.policy_state;
            [budget, answering_budget].into_iter().for_each(|budget| budget.pay_in(allowance, counters.calls()));
        }
        *current = plan;
        let retired = self.version.swap(next_version(), Ordering::Relaxed);
        drop(current);
        swap_cached(retired, &mut None);
    }

    #[inline]
    pub(super) fn current(&self) -> PlanRef {
        let (version, mut cached) = (self.version.load(Ordering::Relaxed), None);
        swap_cached(version, &mut cached);
        let local = match cached {
            Some(cached) if cached.version == version => cached,
            other => self.local_plan(version, other),
        };
        PlanRef { local: Seldom::new(local), version }
    }

    #[cold]
    #[inline(never)]
    fn local_plan(&self, version: u64, _evicted: Option<Arc<LocalPlan>>) -> Arc<LocalPlan> {
        let own = self.local_plans.get(Stripe::current());
        if let Some(local) = own.lock().as_ref().filter(|local| local.version == version) {
            return local.clone();
        }
        let plan = self.plan.lock();
        let local = Arc::new(LocalPlan { plan: plan.clone(), version: self.version.load(Ordering::Relaxed) });
        drop(plan);
        let _retired = own.lock().replace(local.clone());
        local
    }
}

impl Drop for PlanCell {
    /// Other threads' caches are out of reach, but a program with one thread keeps nothing of a policy that is gone.
    fn drop(&mut self) {
        swap_cached(self.version.load(Ordering::Relaxed), &mut None);
    }
}
