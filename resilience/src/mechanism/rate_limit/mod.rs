//! The rate limit: a token bucket with a fair queue.
//!
//! No task refills the bucket. Whoever touches it brings it up to date and calls the waiters that are due, in order. The
//! oldest sleeps until its own tokens are due, so someone does. Tokens leave the bucket only when their attempt goes on,
//! so waiters that come late still keep to `burst`. While calls come thick and fast and nobody waits, most of them take
//! from a [`TokenBatch`] instead.

mod bucket;
#[cfg_attr(not(feature = "redis"), allow(dead_code, reason = "only a fleet calls it"))]
mod local_quota;
#[cfg(test)]
mod models;
mod token_batch;

use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;

use bucket::Bucket;
use local_quota::LocalQuota;
#[cfg(feature = "redis")]
pub(crate) use local_quota::{TopUp, Usage, at_lower_rate};
use token_batch::TokenBatch;

use crate::base::priority::Priority;
use crate::mechanism::keyed::State;
use crate::options::{Options, RateLimitSettings};
use crate::runtime::clock::{self, Time};
use crate::runtime::registry_context::RegistryContext;
use crate::runtime::sync::{
    Deferred, HasQueue, MutexGuard, Published, Queue, QueueLock, Rank, Standing, WaiterId, Wakers, weight,
};

/// Patient calls leave tokens for those that cannot wait and are no lower, for this long after one has come.
const SPARED_FOR: Duration = Duration::from_secs(60);

pub(crate) struct RateLimiter {
    batch: TokenBatch,
    /// While it lasts, a cost of 1 is refused without the lock, so that a flood does not contend for it.
    empty_until: Published,
    locked: QueueLock<Locked>,
}

struct Locked {
    settings: Arc<RateLimitSettings>,
    /// `None` while nothing defines the rate.
    bucket: Option<Bucket>,
    /// Only while a fleet shares the limit.
    quota: Option<Box<LocalQuota>>,
    queue: Queue,
    /// The size of the batch that is out.
    batched: u64,
    /// When a call of each priority last came that could not wait at all.
    last_hurried: [Option<Time>; Priority::ALL.len()],
}

pub(crate) enum Tokens {
    Taken,
    /// `due` is as in [`Progress::Waiting`].
    Queued {
        id: WaiterId,
        max_wait: Duration,
        due: Option<Time>,
    },
    /// With the time until they could be had, unless that is never.
    Refused(Option<Duration>),
    Undefined,
}

pub(crate) enum Progress {
    Taken,
    /// A higher call or new settings have put the tokens out of reach. The time is as in [`Tokens::Refused`].
    Refused(Option<Duration>),
    /// Look again when woken, and at this time.
    Waiting(Option<Time>),
}

/// A rate limit at one moment.
pub(crate) struct Status {
    pub tokens: f64,
    pub queued: u64,
    /// `None` unless it is shared, and for a key that is at rest.
    pub in_sync: Option<bool>,
}

impl RateLimiter {
    fn create(settings: Arc<RateLimitSettings>) -> Self {
        let bucket = Bucket::new(&settings, clock::now());
        let locked = Locked {
            settings,
            bucket,
            quota: None,
            queue: Queue::default(),
            batched: 0,
            last_hurried: Default::default(),
        };
        Self { batch: TokenBatch::default(), empty_until: Published::default(), locked: QueueLock::new(locked) }
    }

    /// Takes tokens if that needs no lock. It is not for a patient call, which may have to leave them for others.
    #[inline]
    pub fn take_batched(&self, cost: u32) -> bool {
        self.batch.take(cost)
    }

    /// Takes tokens. Given a waker, it queues for them if they are due within `max_wait` and its patience, and before
    /// `cutoff`.
    #[inline]
    pub fn take(
        &self,
        cost: u32,
        standing: Standing,
        cutoff: impl FnOnce() -> Option<Time>,
        waker: Option<&Waker>,
    ) -> Tokens {
        if standing.patience.is_none() && self.take_batched(cost) {
            return Tokens::Taken;
        }
        let empty_until = self.empty_until.get();
        if cost == 1
            && !empty_until.is_empty()
            && standing.patience.is_none()
            && let Some(now) = Some(clock::now()).filter(|now| empty_until.contains(now))
        {
            return Tokens::Refused(Some(empty_until.end.since(now)));
        }
        self.update(&mut Wakers::default(), |locked, now, wakers| {
            let (rank, max_wait) = (standing.rank(), locked.settings.max_wait);
            if max_wait.is_zero() && !rank.is_patient() {
                locked.last_hurried[standing.priority as usize] = Some(now);
            }
            let is_first = locked.is_first(rank, cost, now);
            let Some(bucket) = &mut locked.bucket else { return Tokens::Undefined };
            if is_first && take(bucket, &mut locked.quota, cost) {
                if locked.queue.is_empty() && !rank.is_patient() && self.batch.is_wanted() {
                    let in_quota = locked.quota.as_ref().map_or(u64::MAX, |quota| quota.whole_tokens());
                    locked.batched = bucket.batch().map_or(0, |tokens| self.batch.issue(tokens.min(in_quota)));
                }
                return Tokens::Taken;
            }
            if !bucket.can_ever_hold(cost) {
                return Tokens::Refused(None);
            }
            let wait = locked.wait_of_newcomer(rank, cost, now).unwrap_or_default();
            let longest = max_wait.saturating_add(standing.patience.unwrap_or_default());
            let waker = waker.filter(|_| wait <= longest && cutoff().is_none_or(|cutoff| now + wait < cutoff));
            locked.quota.iter_mut().for_each(|quota| quota.miss(cost, waker.is_none()));
            let Some(waker) = waker else {
                // A fleet has to learn of each refusal, and with a `max_wait` a later attempt might queue.
                let lasts = cost == 1 && locked.quota.is_none() && max_wait.is_zero();
                self.empty_until.set((lasts && locked.queue.is_empty()).then(|| now..now + wait));
                return Tokens::Refused(Some(wait));
            };
            let id = locked.queue.join(rank, cost, waker);
            locked.displace_below(standing.priority, now, wakers);
            let due = locked.serve(now, Some(id), wakers);
            Tokens::Queued { id, max_wait, due }
        })
    }

    /// Takes a waiter's tokens, if its turn has come.
    pub fn collect(&self, id: WaiterId, cost: u32, waker: &Waker) -> Progress {
        self.update_for(Some(id), &mut Wakers::default(), |locked, now, wakers| {
            if locked.queue.is_displaced(id) {
                locked.queue.leave(id, wakers);
                return Progress::Refused(locked.wait_of_newcomer(id.rank(), cost, now));
            }
            let Locked { bucket, quota, queue, .. } = locked;
            let outcome = queue.arrive((id, cost), waker, wakers, |is_first| {
                match bucket.as_mut().filter(|bucket| bucket.can_ever_hold(cost)) {
                    Some(bucket) => (is_first && take(bucket, quota, cost)).then_some(Progress::Taken),
                    None => Some(Progress::Refused(None)),
                }
            });
            let due = locked.serve(now, Some(id), wakers);
            outcome.unwrap_or(Progress::Waiting(due))
        })
    }

    /// Leaves the queue, and returns the time that a new attempt would wait.
    pub fn leave(&self, id: WaiterId, cost: u32) -> Option<Duration> {
        self.update_for(Some(id), &mut Wakers::default(), |locked, now, wakers| {
            locked.queue.leave(id, wakers);
            locked.serve(now, None, wakers);
            locked.wait_of_newcomer(id.rank(), cost, now)
        })
    }

    /// Corrects the balance for an attempt that took `reserved` tokens and used `used`.
    pub fn settle(&self, reserved: u32, used: u32) {
        let surplus = i64::from(reserved) - i64::from(used);
        self.change(&mut Wakers::default(), |locked, _| {
            locked.bucket.iter_mut().for_each(|bucket| bucket.adjust(surplus));
            locked.quota.iter_mut().for_each(|quota| quota.adjust(surplus));
        });
    }

    pub fn pause(&self, length: Duration) {
        self.change(&mut Wakers::default(), |locked, _| {
            locked.bucket.iter_mut().for_each(|bucket| bucket.pause(length));
            locked.quota.iter_mut().for_each(|quota| quota.hint(length));
        });
    }

    /// `None` while nothing defines the rate.
    pub fn status(&self) -> Option<Status> {
        let locked = self.lock();
        let (now, tokens, quota) = (clock::now(), locked.preview()?.tokens(), locked.quota.as_ref());
        Some(Status {
            tokens: quota.map_or(tokens, |quota| quota.level_at(now).min(tokens)),
            queued: locked.queue.queued() as u64,
            in_sync: quota.map_or(locked.settings.shared.then_some(false), |quota| quota.in_sync(now)),
        })
    }

    /// Ends any batch, and `empty_until`, so that the bucket and the local quota alone say what may be taken.
    #[inline]
    fn lock(&self) -> MutexGuard<'_, Locked> {
        let mut locked = self.locked.lock();
        self.empty_until.set(None);
        if locked.batched > 0 {
            let (left, tick) = self.batch.end();
            let spent = std::mem::take(&mut locked.batched) - left;
            locked.charge(spent as i64, tick.min(clock::now()));
        }
        locked
    }

    #[inline]
    fn update<R>(&self, wakers: &mut Wakers, step: impl FnOnce(&mut Locked, Time, &mut Wakers) -> R) -> R {
        self.update_for(None, wakers, step)
    }

    /// Runs a step, for the waiter that is being `polled` if there is one, on a bucket that is up to date. The clock is
    /// read under the lock, or a thread with an older reading would turn it back and have the same time paid twice.
    #[inline]
    fn update_for<R>(
        &self,
        polled: Option<WaiterId>,
        wakers: &mut Wakers,
        step: impl FnOnce(&mut Locked, Time, &mut Wakers) -> R,
    ) -> R {
        let locked = &mut *self.lock();
        let now = clock::now();
        let awaited = !locked.queue.is_empty();
        locked.bucket.iter_mut().for_each(|bucket| bucket.advance(now, awaited));
        locked.quota.iter_mut().for_each(|quota| quota.advance(now));
        if awaited {
            locked.serve(now, polled, wakers);
        }
        let result = step(locked, now, wakers);
        self.locked.keep_watch(locked.queue(), wakers);
        result
    }

    /// Runs a step that may change when the oldest waiter is due.
    fn change<R>(&self, wakers: &mut Wakers, step: impl FnOnce(&mut Locked, Time) -> R) -> R {
        self.update(wakers, |locked, now, wakers| {
            let result = step(locked, now);
            locked.serve(now, None, wakers);
            result
        })
    }
}

#[inline]
fn take(bucket: &mut Bucket, quota: &mut Option<Box<LocalQuota>>, cost: u32) -> bool {
    match quota {
        Some(quota) => quota.take(cost, || bucket.take(cost)),
        None => bucket.take(cost),
    }
}

impl HasQueue for Locked {
    fn queue(&mut self) -> &mut Queue {
        &mut self.queue
    }
}

impl Locked {
    /// The bucket as it would be now. Reading serves nobody, so it must not move the bucket itself.
    fn preview(&self) -> Option<Bucket> {
        let mut bucket = self.bucket?;
        bucket.advance(clock::now(), false);
        Some(bucket)
    }

    /// The time until a call can have its tokens, after those `ahead` of it. `None` if it never can.
    fn wait_for(&self, ahead: u64, rank: Rank, cost: u32, now: Time) -> Option<Duration> {
        let bucket = self.bucket.as_ref().filter(|bucket| bucket.can_ever_hold(cost))?;
        let is_recent = |last: &Option<Time>| last.is_some_and(|last| now.since(last) < SPARED_FOR);
        let spares = rank.is_patient() && self.last_hurried[rank.priority() as usize..].iter().any(is_recent);
        let spared = |capacity: u32| if spares { capacity.saturating_sub(cost).div_ceil(2) } else { 0 };
        let tokens = |capacity| ahead + u64::from(cost) + u64::from(spared(capacity));
        let for_quota = self.quota.as_ref().map_or(Duration::ZERO, |quota| quota.wait_for(tokens(quota.capacity())));
        Some(bucket.wait_for(tokens(self.settings.burst?)).max(for_quota))
    }

    fn wait_of_newcomer(&self, rank: Rank, cost: u32, now: Time) -> Option<Duration> {
        self.wait_for(self.queue.weight_ahead_of(rank) + weight(cost) - u64::from(cost), rank, cost, now)
    }

    /// A call of this priority has joined. Refuses the lower ones whose tokens are no longer due within `max_wait`.
    fn displace_below(&mut self, priority: Priority, now: Time, wakers: &mut Wakers) {
        while let Some((id, cost)) = self.queue.last_below(priority) {
            let ahead = self.queue.weight_ahead_of(id.rank()) - u64::from(cost);
            if self.wait_for(ahead, id.rank(), cost, now).is_some_and(|wait| wait <= self.settings.max_wait) {
                return;
            }
            self.queue.displace(id, wakers);
        }
    }

    /// Whether a newcomer may take what is in the bucket.
    #[inline]
    fn is_first(&self, rank: Rank, cost: u32, now: Time) -> bool {
        if self.queue.is_empty() && !rank.is_patient() {
            return true;
        }
        self.queue.oldest().map_or(self.queue.is_empty(), |(oldest, _)| rank < oldest.rank())
            && self.wait_for(self.queue.held(), rank, cost, now) == Some(Duration::ZERO)
    }

    /// Takes tokens that were spent from a batch no later than `time`.
    fn charge(&mut self, tokens: i64, time: Time) {
        let Some(bucket) = &mut self.bucket else { return };
        // A reader may be on another clock, which must not turn ours back.
        let time = time.max(bucket.updated());
        bucket.advance(time, false);
        bucket.adjust(-tokens);
        if let Some(quota) = &mut self.quota {
            quota.advance(time);
            quota.adjust(-tokens);
        }
    }

    /// Calls the waiters whose tokens are there, or never can be. If the one that is being `polled` is the next, it
    /// returns when that is due.
    fn serve(&mut self, now: Time, polled: Option<WaiterId>, wakers: &mut Wakers) -> Option<Time> {
        if !self.queue.is_empty() {
            self.queue.lapse(now, wakers);
        }
        while let Some((id, cost)) = self.queue.oldest() {
            match self.wait_for(self.queue.held(), id.rank(), cost, now).filter(|wait| !wait.is_zero()) {
                Some(wait) => return self.queue.appoint(now + wait, polled, wakers),
                None => self.queue.call(id, now, wakers),
            }
        }
        if self.queue.is_empty() {
            self.bucket.iter_mut().for_each(Bucket::spill);
        }
        None
    }
}

impl State for RateLimiter {
    type Settings = RateLimitSettings;

    fn settings(options: &Options) -> (RateLimitSettings, Option<bool>) {
        let settings = RateLimitSettings::read(options);
        let per_key = settings.per_key;
        (settings, per_key)
    }

    fn new(_: &Arc<str>, settings: Arc<RateLimitSettings>, _: &Arc<RegistryContext>) -> Self {
        Self::create(settings)
    }

    fn for_key(&self, _: bool) -> Self {
        let model = self.lock();
        Self::create(model.settings.clone()).shared_like(&model)
    }

    fn copy_for_key(&self, _: bool) -> Self {
        let original = self.lock();
        let copy = Self::create(original.settings.clone());
        copy.lock().bucket = original.preview();
        copy.shared_like(&original)
    }

    fn configure(&self, settings: &Arc<RateLimitSettings>, later: &mut Deferred) {
        let mut wakers = Wakers::default();
        self.change(&mut wakers, |locked, now| {
            let mut bucket = Bucket::new(settings, now);
            if let (Some(new), Some(old)) = (&mut bucket, &locked.bucket) {
                new.carry_over(old);
            }
            locked.quota.take_if(|_| !settings.shared || bucket.is_none());
            locked.quota.iter_mut().for_each(|quota| quota.configure(settings));
            (locked.settings, locked.bucket) = (settings.clone(), bucket);
        });
        later.wake(wakers);
    }

    fn is_idle(&self, now: Time) -> bool {
        let locked = self.lock();
        locked.preview().is_none_or(|bucket| bucket.is_rested())
            && locked.quota.as_ref().is_none_or(|quota| quota.is_as_new(now))
    }

    fn is_as_new(&self, now: Time) -> bool {
        self.is_idle(now)
    }
}
