//! Every policy and state with its counts, read when asked for.

use std::sync::atomic::Ordering;
use std::time::Duration;

use super::{Registry, RegistryState, ReplicaSetSnapshot};
use crate::base::event::{Cause, CircuitState};
use crate::base::failures::RecentFailures;
use crate::base::priority::Priority;
use crate::base::rejection::RejectionKind;
use crate::engine::PlanCell;
use crate::mechanism::bulkhead::ConcurrencyLimiter;
use crate::mechanism::circuit::{CircuitBreaker, Status};
use crate::mechanism::counters::{Counter, StopReason, Totals};
use crate::mechanism::failures::FailureSummary;
use crate::mechanism::keyed::Keyed;
use crate::mechanism::latency::Latency;
use crate::mechanism::rate_limit::RateLimiter;
use crate::options::Mode;
use crate::runtime::clock;
use crate::runtime::sync::Deferred;

/// A registry at about one moment. Each list is in order of name.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Snapshot {
    /// The policies that something defines or that a function refers to, and those that are `removed`.
    pub policies: Vec<PolicySnapshot>,
    /// The circuits.
    pub circuits: Vec<CircuitSnapshot>,
    /// The bulkheads.
    pub bulkheads: Vec<BulkheadSnapshot>,
    /// The rate limits that have a rate.
    pub rate_limits: Vec<RateLimitSnapshot>,
    /// The sets of [`Replicas`](crate::Replicas) that are alive.
    pub replica_sets: Vec<ReplicaSetSnapshot>,
    /// Whether the last exchange with Redis succeeded. `None` if the registry has joined no fleet.
    pub redis_reachable: Option<bool>,
    /// How applying configurations has gone.
    pub reloads: ReloadSnapshot,
}

/// The configurations that were applied or refused.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct ReloadSnapshot {
    /// Those that changed something, or that followed a failure.
    pub applied: u64,
    /// Those that were refused.
    pub failed: u64,
    /// Why the latest was refused, if it was. The settings in force are then older than the file.
    pub last_error: Option<String>,
}

/// What a policy has done since it was first defined. A call is counted when it ends, as exactly one of `succeeded`,
/// `failed`, `rejected` and `cancelled`.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct PolicySnapshot {
    /// The policy's name.
    pub name: String,
    /// The file has dropped it, but the program has a handle to it, whose calls go on under the last settings.
    pub removed: bool,
    /// The name of its circuit.
    pub circuit: Option<String>,
    /// The name of its bulkhead.
    pub bulkhead: Option<String>,
    /// The name of its rate limit.
    pub rate_limit: Option<String>,
    /// The calls that have ended.
    pub calls: u64,
    /// The calls whose last attempt was judged a success.
    pub succeeded: u64,
    /// The calls that ended with any other result of the body, or with its panic.
    pub failed: u64,
    /// The calls that ended in a rejection, timeouts included.
    pub rejected: u64,
    /// The calls that were dropped before their end.
    pub cancelled: u64,
    /// The attempts that ran, counted when they end.
    pub attempts: u64,
    /// The attempts that a timeout or the deadline cut short.
    pub timeouts: u64,
    /// The attempts that are running now and have passed `circuit.stall_after`. They have no timer, and are noticed when
    /// any other call under a circuit of the registry has to wait.
    pub stalled: u64,
    /// The retries that were decided on.
    pub retries: u64,
    /// The hedges that started.
    pub hedges: u64,
    /// How long an attempt runs before a hedge is due: `hedge.after`, or else the delay that has been learned so far.
    pub hedge_after: Option<Duration>,
    /// Its delay is learned, and its hedges have won so seldom that it starts only a trickle of them.
    pub hedges_paused: bool,
    /// The calls that turned to their fallback.
    pub fallbacks: u64,
    /// The attempts that failed, by [kind](crate::Verdict::kind), in order. Permanent errors are left out, and any kind
    /// after the first 20 counts as `other`.
    pub failures: Vec<(&'static str, u64)>,
    /// What has failed in the last 30 s.
    pub recent_failures: RecentFailures,
    /// The calls that are waiting with `patience`, for anything. No bulkhead or rate limit counts them as `queued`.
    pub patient_waiters: u64,
    /// Its calls by priority, from the lowest. Empty until one has ended that was not `Normal`.
    pub priorities: Vec<PrioritySnapshot>,
    /// The balance of the retry or hedge budget, if there is one.
    pub budget: Option<f64>,
    /// How long its calls took, after [`Registry::measure_latency`].
    pub latency: Option<Latency>,
    pub(crate) totals: Totals,
}

/// A policy's calls of one priority.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PrioritySnapshot {
    /// Their own, or that of the calls around them.
    pub priority: Priority,
    /// Those that have ended.
    pub calls: u64,
    /// Those of them that a bulkhead or a rate limit refused.
    pub shed: u64,
}

/// A circuit. All but the counts of keys and `recent_failures` is about the state that calls without a key meet.
///
/// Where every call has an origin as its key, as under the reqwest middleware, the state and the window are instead
/// those of the only origin, or of the best one once all are open.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct CircuitSnapshot {
    /// The circuit's name.
    pub name: String,
    /// Its state.
    pub state: CircuitState,
    /// Its `mode`.
    pub mode: Mode,
    /// How long it has been in that state. Open and half-open are one outage, however many probes fail.
    pub age: Duration,
    /// Why it came to that state, or why the outage began.
    pub cause: Cause,
    /// The time until the next probe, while it is open.
    pub retry_after: Option<Duration>,
    /// The time until a force ends by itself, if it will.
    pub force_left: Option<Duration>,
    /// The reason that was given for a force.
    pub force_reason: Option<String>,
    /// Whether it refuses every call: it is in its break or forced open, and does not only observe.
    pub refusing: bool,
    /// The counted outcomes in the window.
    pub calls: u64,
    /// The failures among them.
    pub failures: u64,
    /// The slow calls among them.
    pub slow: u64,
    /// The failures that keep it or any key's circuit open, or else those in their windows.
    pub recent_failures: RecentFailures,
    /// How often its state has changed.
    pub state_changes: u64,
    /// How often it has opened. The breaks of one outage count once.
    pub outages: u64,
    /// The keys that have a circuit of their own.
    pub keys: u64,
    /// Those of them that are forced open, in their break, or between the breaks of an outage.
    pub keys_in_break: u64,
    /// Whether it is in step with the fleet, and not on its own counts. `None` unless it is `shared`.
    pub in_sync: Option<bool>,
    /// The keys that are in use. `None` unless it is `shared`.
    pub shared_keys: Option<SharedKeys>,
    keys_by_state: [u64; CircuitState::ALL.len()],
    /// With these two, a circuit is half-open from the end of its break, though no call has come.
    pub(crate) state_by_clock: CircuitState,
    pub(crate) keys_by_clock: [u64; CircuitState::ALL.len()],
    /// It is forced open, in its break, or between the breaks of an outage.
    pub(crate) is_down: bool,
    pub(crate) only_observes: bool,
}

/// A bulkhead, with all its keys.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct BulkheadSnapshot {
    /// The bulkhead's name.
    pub name: String,
    /// Its limit, which is below `concurrency` while an adaptive bulkhead holds back.
    pub limit: u32,
    /// The slots in use.
    pub in_flight: u64,
    /// The attempts that wait for one.
    pub queued: u64,
    /// The keys that have a bulkhead of their own.
    pub keys: u64,
    /// Whether it, or any key's, keeps calls out with attempts that have all run for 30 s and may not be cut short.
    pub stuck: bool,
}

/// A rate limit.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct RateLimitSnapshot {
    /// The limit's name.
    pub name: String,
    /// The tokens there are for calls without a key. It is negative after a call has used more than there was.
    pub tokens: f64,
    /// The attempts that wait for tokens, under any key.
    pub queued: u64,
    /// The keys that have a limit of their own.
    pub keys: u64,
    /// Whether it gets its tokens from the fleet, and not on its own. `None` unless it is `shared`.
    pub in_sync: Option<bool>,
    /// The keys that are in use. `None` unless it is `shared`.
    pub shared_keys: Option<SharedKeys>,
    /// The keys that have less than one token left.
    pub keys_exhausted: u64,
}

/// The keys of a `shared` state that have had a call here in the last few seconds. The others cost Redis nothing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct SharedKeys {
    /// Those that are in step with the fleet.
    pub in_sync: u64,
    /// Those that are on their own: Redis fails them, or their first exchange, within 200 ms, is still to come.
    pub alone: u64,
}

impl SharedKeys {
    fn count(&mut self, in_sync: Option<bool>) {
        self.in_sync += u64::from(in_sync == Some(true));
        self.alone += u64::from(in_sync == Some(false));
    }
}

impl Registry {
    /// Times every call that is made from now on, under any policy of this registry, for [`PolicySnapshot::latency`]
    /// and the metrics. It costs each call two readings of the clock.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// let registry = resilience::Registry::new();
    /// registry.measure_latency();
    /// let policy = resilience::Policy::builder("orders.fetch").build_in(&registry)?;
    /// policy.run(|| async { Ok::<_, std::io::Error>(()) }).await?;
    /// assert_eq!(registry.snapshot().policies[0].latency.as_ref().unwrap().count(), 1);
    /// # Ok(()) }
    /// ```
    pub fn measure_latency(&self) {
        let mut later = Deferred::default();
        let RegistryState { model, live, .. } = &mut *self.state();
        if !self.context().measures_latency.swap(true, Ordering::SeqCst) {
            live.commit(model, &model.everything(), &mut later);
        }
    }

    /// Every policy and state, with its counts.
    pub fn snapshot(&self) -> Snapshot {
        let (policies, circuits, bulkheads, rate_limits, reloads) = {
            let RegistryState { live, reloads, .. } = &*self.state();
            (live.all_policies(), live.all(), live.all(), live.all(), reloads.clone())
        };
        Snapshot {
            policies: policies.iter().map(|(plans, is_orphan)| PolicySnapshot::of(plans, *is_orphan)).collect(),
            circuits: circuits.iter().map(|keyed| CircuitSnapshot::of(keyed)).collect(),
            bulkheads: bulkheads.iter().map(|keyed| BulkheadSnapshot::of(keyed)).collect(),
            rate_limits: rate_limits.iter().filter_map(|keyed| RateLimitSnapshot::of(keyed)).collect(),
            replica_sets: ReplicaSetSnapshot::all(self),
            redis_reachable: self.0.context.redis_reachable(),
            reloads,
        }
    }
}

impl Snapshot {
    /// The policy of this name.
    pub fn policy(&self, name: &str) -> Option<&PolicySnapshot> {
        find(&self.policies, name, |policy| &policy.name)
    }

    /// The circuit of this name.
    pub fn circuit(&self, name: &str) -> Option<&CircuitSnapshot> {
        find(&self.circuits, name, |circuit| &circuit.name)
    }

    /// The bulkhead of this name.
    pub fn bulkhead(&self, name: &str) -> Option<&BulkheadSnapshot> {
        find(&self.bulkheads, name, |bulkhead| &bulkhead.name)
    }

    /// The rate limit of this name.
    pub fn rate_limit(&self, name: &str) -> Option<&RateLimitSnapshot> {
        find(&self.rate_limits, name, |limit| &limit.name)
    }

    /// The set of replicas of this name.
    pub fn replica_set(&self, name: &str) -> Option<&ReplicaSetSnapshot> {
        find(&self.replica_sets, name, |set| &set.name)
    }
}

fn find<'a, T>(sorted: &'a [T], name: &str, name_of: impl Fn(&T) -> &str) -> Option<&'a T> {
    sorted.binary_search_by(|item| name_of(item).cmp(name)).ok().map(|index| &sorted[index])
}

impl PolicySnapshot {
    fn of(plans: &PlanCell, removed: bool) -> Self {
        let plan = plans.plan();
        let totals = plan.policy_state.counters.totals();
        let [succeeded, failed, cancelled] =
            [Counter::Succeeded, Counter::Failed, Counter::Cancelled].map(|c| totals.get(c));
        let rejected = RejectionKind::ALL.into_iter().map(|kind| totals.get(Counter::Rejected(kind))).sum();
        Self {
            name: plan.policy_state.name.to_string(),
            removed,
            circuit: plan.states.circuit.as_ref().map(|binding| binding.name.to_string()),
            bulkhead: plan.states.bulkhead.as_ref().map(|binding| binding.name.to_string()),
            rate_limit: plan.states.rate_limit.as_ref().map(|binding| binding.name.to_string()),
            calls: succeeded + failed + rejected + cancelled,
            succeeded,
            failed,
            rejected,
            cancelled,
            attempts: totals.get(Counter::Attempt),
            timeouts: totals.get(Counter::Timeout),
            stalled: plan.policy_state.stalled.load(Ordering::Relaxed),
            retries: totals.get(Counter::Retry),
            hedges: totals.get(Counter::Hedge),
            hedge_after: plan.hedge_after(),
            hedges_paused: plan.hedge_tuner().is_some_and(|tuner| tuner.is_paused()),
            fallbacks: totals.get(Counter::Fallback),
            failures: plan.policy_state.failures.totals(),
            recent_failures: plan.policy_state.failures.recent(clock::now(), &plan.policy_state.context.switches),
            patient_waiters: plan.policy_state.patient_waiters.load(Ordering::Relaxed),
            priorities: PrioritySnapshot::all(&totals),
            budget: plan.balance(),
            latency: plan.policy_state.latency.get().map(|histogram| histogram.read()),
            totals,
        }
    }

    /// The calls that ended in a rejection of this kind.
    pub fn rejected_as(&self, kind: RejectionKind) -> u64 {
        if RejectionKind::ALL.contains(&kind) { self.totals.get(Counter::Rejected(kind)) } else { 0 }
    }

    /// The calls whose retries stopped for this reason.
    pub fn retries_stopped_by(&self, reason: StopReason) -> u64 {
        self.totals.get(Counter::Stopped(reason))
    }
}

impl PrioritySnapshot {
    fn all(totals: &Totals) -> Vec<Self> {
        let all = Priority::ALL.map(|priority| {
            let shed = totals.get(Counter::Shed(priority));
            Self { priority, calls: shed + totals.get(Counter::NotShed(priority)), shed }
        });
        if all.iter().any(|one| one.priority != Priority::Normal && one.calls > 0) { all.into() } else { Vec::new() }
    }
}

impl CircuitSnapshot {
    pub(super) fn of(keyed: &Keyed<CircuitBreaker>) -> Self {
        let now = clock::now();
        let own = Reading::of(&keyed.unkeyed);
        let (state_changes, outages) = (own.status.changes, own.status.outages);
        let is_unused = own.status.state == CircuitState::Closed && own.status.window.calls == 0;
        let origin = if is_unused { telling_origin(keyed) } else { None };
        let Reading { status, is_open, only_observes } = origin.unwrap_or(own);
        let force = status.force.as_ref();
        let (mut keys_by_state, mut keys_in_break) = ([0; CircuitState::ALL.len()], 0);
        let mut keys_by_clock = keys_by_state;
        let (mut of_open, mut of_others) = (FailureSummary::default(), FailureSummary::default());
        let mut shared_keys = status.in_sync.map(|_| SharedKeys::default());
        keyed.for_each(|key, circuit| {
            let state = circuit.state();
            let is_open = matches!(state, CircuitState::Open | CircuitState::HalfOpen);
            circuit.add_failures_to(if is_open { &mut of_open } else { &mut of_others }, now);
            if key.is_some() {
                shared_keys.iter_mut().for_each(|keys| keys.count(circuit.in_sync(now)));
                let status = (state != CircuitState::Closed).then(|| circuit.status(clock::now()));
                keys_by_state[state as usize] += 1;
                keys_by_clock[status.as_ref().map_or(state, Status::state_by_clock) as usize] += 1;
                keys_in_break += u64::from(status.is_some_and(|status| status.is_down));
            }
        });
        Self {
            name: keyed.name.to_string(),
            state: status.state,
            mode: status.mode,
            age: status.age,
            cause: status.cause,
            retry_after: status.retry_after,
            force_left: force.and_then(|force| Some(force.ends?.since(now))),
            force_reason: force.and_then(|force| force.reason.as_deref()).map(str::to_owned),
            refusing: is_open && status.retry_after != Some(Duration::ZERO),
            is_down: status.is_down,
            only_observes,
            calls: status.window.calls,
            failures: status.window.failures,
            slow: status.window.slow,
            recent_failures: of_open.or(of_others).finish(&keyed.unkeyed.context().switches),
            state_changes,
            outages,
            keys: keys_by_state.iter().sum(),
            keys_in_break,
            in_sync: status.in_sync,
            shared_keys,
            keys_by_state,
            state_by_clock: status.state_by_clock(),
            keys_by_clock,
        }
    }

    /// The keys whose circuit is in this state.
    pub fn keys_in(&self, state: CircuitState) -> u64 {
        self.keys_by_state[state as usize]
    }
}

/// One of a circuit's states, as it is now.
struct Reading {
    status: Status,
    is_open: bool,
    only_observes: bool,
}

impl Reading {
    fn of(circuit: &CircuitBreaker) -> Self {
        let status = circuit.status(clock::now());
        Self { status, is_open: circuit.is_open(), only_observes: circuit.refuses_nothing() }
    }
}

/// The origin that speaks for a whole client. One tenant, or one host of many, does not.
fn telling_origin(keyed: &Keyed<CircuitBreaker>) -> Option<Reading> {
    let (mut best, mut tells) = (None::<Reading>, true);
    keyed.for_each(|key, circuit| {
        let Some(key) = key.filter(|_| tells) else { return };
        let is_origin = key.starts_with("http://") || key.starts_with("https://");
        tells = is_origin && best.as_ref().is_none_or(|best| best.is_open && circuit.is_open());
        if tells && best.as_ref().is_none_or(|best| best.status.is_down) {
            best = Some(Reading::of(circuit));
        }
    });
    best.filter(|_| tells)
}

impl BulkheadSnapshot {
    fn of(keyed: &Keyed<ConcurrencyLimiter>) -> Self {
        let limit = keyed.unkeyed.status().limit;
        let mut snapshot = Self { name: keyed.name.to_string(), limit, in_flight: 0, queued: 0, keys: 0, stuck: false };
        keyed.for_each(|key, bulkhead| {
            let status = bulkhead.status();
            snapshot.in_flight += status.in_flight;
            snapshot.queued += status.queued;
            snapshot.stuck |= status.is_stuck;
            snapshot.keys += u64::from(key.is_some());
        });
        snapshot
    }
}

impl RateLimitSnapshot {
    fn of(keyed: &Keyed<RateLimiter>) -> Option<Self> {
        let status = keyed.unkeyed.status()?;
        let mut snapshot = Self {
            name: keyed.name.to_string(),
            tokens: status.tokens,
            queued: 0,
            keys: 0,
            in_sync: status.in_sync,
            shared_keys: status.in_sync.map(|_| SharedKeys::default()),
            keys_exhausted: 0,
        };
        keyed.for_each(|key, limit| {
            let Some(status) = limit.status() else { return };
            snapshot.queued += status.queued;
            if key.is_some() {
                snapshot.keys += 1;
                snapshot.keys_exhausted += u64::from(status.tokens < 1.0);
                snapshot.shared_keys.iter_mut().for_each(|keys| keys.count(status.in_sync));
            }
        });
        Some(snapshot)
    }
}
