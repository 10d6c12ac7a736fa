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
    /// `is_awaited` can be a probe.
    #[inline(always)]
    pub fn choose(&self, tried: &[ReplicaId], is_awaited: bool) -> Option<(Pick, Value)> {
        let (now, mut rng, in_order) = (clock::soon(), self.common.context.random.rng(), self.is_in_order());
        self.members.read(|members| {
            let first = &members.all[*members.serving.first()?];
            let may_probe = is_awaited && tried.is_empty() && members.serving.len() < members.all.len();
            let (member, probe) = match may_probe.then(|| members.probe(in_order, now, &mut rng)).flatten() {
                Some((member, probe)) => (member, Some(probe)),
                None if !tried.is_empty() => (members.another(tried, in_order, &mut rng).unwrap_or(first), None),
                None if in_order || members.serving.len() == 1 => (first, None),
                None => (members.better_of_two(&mut rng), None),
            };
            Some((Pick::new(&member.replica, probe, now), member.value.clone()))
        })
    }
}

impl Members {
    /// Two are drawn, and not all compared, so that callers who know nothing of each other do not all rush to the best.
    #[inline]
    fn better_of_two(&self, rng: &mut Rng) -> &Member {
        let (count, draw) = (self.serving.len() as u64, rng.u64(..));
        let (one, step) = (((draw >> 32) * count) >> 32, 1 + ((u64::from(draw as u32) * (count - 1)) >> 32));
        let other = if one + step >= count { one + step - count } else { one + step };
        let member = |place: u64| &self.all[self.serving[place as usize]];
        let (one, other) = (member(one), member(other));
        // The order of the two is random, so it breaks a tie.
        match are_alike(&one.replica.record, &other.replica.record) {
            true if one.replica.load() <= other.replica.load() => one,
            true => other,
            false => better(one, other, CAUTION, rng),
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
