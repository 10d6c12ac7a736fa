//! Which replica an attempt goes to.

use fastrand::Rng;

use super::pick::Pick;
use super::record::Record;
use super::replica::ReplicaId;
use super::{Member, Members, ReplicaSet, Value};
use crate::mechanism::circuit::Ticket;
use crate::runtime::clock::{self, Time};

/// Latencies that differ by less are noise, and are taken as equal.
const NOISE: f32 = 1.5;
/// The power to which a replica's share of answers weighs. A retry has fewer chances left, so it is more careful.
const CAUTION: i32 = 2;
const CAUTION_OF_A_RETRY: i32 = 16;

impl ReplicaSet {
    /// `None` if the set is empty. `tried` are those that the call has tried, oldest first. Only an attempt whose outcome
    /// `is_awaited` can be a probe. `take` runs under a lock.
    #[inline(always)]
    pub fn choose(&self, tried: &[ReplicaId], is_awaited: bool, take: impl FnOnce(Pick)) -> Option<Value> {
        let (now, mut rng, in_order) = (clock::soon(), self.common.context.random.rng(), self.is_in_order());
        self.members.read(|members| {
            let (count, mut probe) = (members.all.len(), None);
            let member = if tried.is_empty() && !in_order && members.serving.len() == count && count > 1 {
                better_of_two(count, |place| &members.all[place], &mut rng)
            } else {
                members.choose(tried, in_order, is_awaited.then_some((now, &mut probe)), rng)?
            };
            take(Pick::new(&member.replica, probe, now));
            Some(member.value.clone())
        })
    }
}

impl Members {
    /// Given the time and a place for its ticket, it may choose a probe.
    #[inline(never)]
    fn choose<'a>(
        &'a self,
        tried: &'a [ReplicaId],
        in_order: bool,
        probe: Option<(Time, &mut Option<Ticket>)>,
        mut rng: Rng,
    ) -> Option<&'a Member> {
        let serving = |place: usize| &self.all[self.serving[place]];
        let first = &self.all[*self.serving.first()?];
        if let Some((now, place)) = probe.filter(|_| tried.is_empty() && self.serving.len() < self.all.len())
            && let Some((member, ticket)) = self.probe(in_order, now, &mut rng)
        {
            *place = Some(ticket);
            Some(member)
        } else if !tried.is_empty() {
            self.another(tried, in_order, &mut rng).or(Some(first))
        } else if in_order || self.serving.len() == 1 {
            Some(first)
        } else {
            Some(better_of_two(self.serving.len(), serving, &mut rng))
        }
    }

    /// An ejected replica is probed only by a pick that would have come to it, so it never gets more than its share.
    #[cold]
    fn probe(&self, in_order: bool, now: Time, rng: &mut Rng) -> Option<(&Member, Ticket)> {
        let passed_over = if in_order {
            &self.all[..self.serving[0]]
        } else {
            std::slice::from_ref(&self.all[rng.usize(..self.all.len())])
        };
        let mut ejected = passed_over.iter().filter(|member| member.replica.is_ejected());
        ejected.find_map(|member| Some((member, member.replica.try_probe(now, rng)?)))
    }

    /// One that serves and that the call has not tried, or else the one that it tried longest ago. If that keeps failing,
    /// an ejected one is the better hope.
    #[cold]
    fn another<'a>(&'a self, tried: &'a [ReplicaId], in_order: bool, rng: &mut Rng) -> Option<&'a Member> {
        let last_try = |member: &&Member| tried.iter().rposition(|id| *id == member.replica.id());
        let serving = || self.serving.iter().map(|place| &self.all[*place]);
        let untried = match in_order {
            true => serving().find(|member| last_try(member).is_none()),
            false => self.sample(tried, rng).reduce(|one, other| better(one, other, CAUTION_OF_A_RETRY, rng)),
        };
        untried.or_else(|| {
            let again = serving().min_by_key(last_try)?;
            let ejected = self.all.iter().filter(|member| last_try(member).is_none());
            let hope = || ejected.min_by_key(|member| member.replica.record.failures.in_a_row());
            (again.replica.record.failures.in_a_row() > 1).then(hope).flatten().or(Some(again))
        })
    }
}

/// Two are drawn, and not all compared, so that callers who know nothing of each other do not all rush to the best.
#[inline(always)]
fn better_of_two<'a>(count: usize, member: impl Fn(usize) -> &'a Member, rng: &mut Rng) -> &'a Member {
    let (count, draw) = (count as u64, rng.u64(..));
    let (one, step) = (((draw >> 32) * count) >> 32, 1 + ((u64::from(draw as u32) * (count - 1)) >> 32));
    let other = if one + step >= count { one + step - count } else { one + step };
    let (one, other) = (member(one as usize), member(other as usize));
    // The order of the two is random, so it breaks a tie.
    match are_alike(&one.replica.record, &other.replica.record) {
        true if one.replica.load() <= other.replica.load() => one,
        true => other,
        false => better(one, other, CAUTION, rng),
    }
}

/// Whether only their load can tell them apart.
#[inline]
fn are_alike(one: &Record, other: &Record) -> bool {
    let (own, peers) = (one.latency.padded(), other.latency.padded());
    one.errors.is_zero() && other.errors.is_zero() && own <= NOISE * peers && peers <= NOISE * own
}

/// The one with less load, weighed by latency and failures. Each load has a random fraction added, which breaks ties in
/// proportion: an idle replica that looked bad once is never starved of the attempts that would clear it.
#[inline(never)]
fn better<'a>(one: &'a Member, other: &'a Member, caution: i32, rng: &mut Rng) -> &'a Member {
    let draw = rng.u64(..);
    let [a, b] = [one, other].map(|member| (&member.replica.record, member.replica.load() as f32));
    let cost = |(record, load): (&Record, f32), (peer, peers_load): (&Record, f32), luck| {
        // Requests that end at once leave a replica idle, which must not draw more to it.
        let unearned = (record.errors.recent() - peer.errors.recent()).max(0.0) * peers_load;
        let (own, peers) = (record.latency.padded(), peer.latency.padded());
        let slowness = if own > NOISE * peers && peers > 0.0 { own / (NOISE * peers) } else { 1.0 };
        // The peer's share of answers is a factor here, which spares a division by its own.
        let peers_answers = (1.0 - peer.failures.recent()).max(0.5).powi(caution);
        (load + unearned + f32::from(luck as u16) / 65_536.0) * slowness * peers_answers
    };
    if cost(a, b, draw) <= cost(b, a, draw >> 16) { one } else { other }
}
