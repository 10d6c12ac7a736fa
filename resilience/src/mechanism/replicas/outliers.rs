//! Which replicas are ejected: those that do clearly worse than one that serves, and only for as long as they do.

use super::pick::{Pick, Sign};
use super::record::{Rate, Record};
use super::replica::{Ejected, Replica, ReplicaId};
use super::{Members, ReplicaSet};
use crate::base::classify::Health;
use crate::base::event::{Cause, CircuitState};
use crate::mechanism::circuit::Ticket;
use crate::runtime::clock;
use crate::runtime::sync::Deferred;

/// Probes fail once a healthy replica would do as badly less often than this.
const BEYOND_DOUBT: f32 = 0.01;

impl Pick {
    /// Acts on a bad sign, or on a probe's.
    #[cold]
    pub(super) fn review(&self, sign: Sign) {
        let (Some(set), replica) = (self.set().upgrade(), &*self.replica) else { return };
        match self.probe {
            Some(probe) if set.members.read(|members| set.end_probe(members, replica, probe, sign)) => {
                set.change(|members, later| {
                    members.replicas().filter(|other| other.has_passed()).for_each(|other| other.readmit(later));
                });
            }
            None if !replica.is_ejected() => set.review(replica),
            _ => {}
        }
    }
}

impl ReplicaSet {
    /// Whether a replica that is not among those `tried` can serve the call, so that the failure of the last of them is
    /// no failure of the service.
    pub fn can_serve_without(&self, tried: &[ReplicaId]) -> bool {
        self.members.read(|members| {
            let mut others = members.sample(tried, &mut self.rng()).map(|member| &member.replica.record);
            // After an outage of all, the first to answer again is not yet healthy.
            let is_down = |replica: &Replica| tried.last() == Some(&replica.id()) && replica.record.seems_down();
            others.clone().any(Record::is_healthy)
                || (others.any(|other| other.is_answering() && other.is_failing()) && members.replicas().any(is_down))
        })
    }

    fn rng(&self) -> fastrand::Rng {
        self.common.context.random.rng()
    }

    /// Ejects the replica if it stands out, and readmits those that no longer do.
    fn review(&self, replica: &Replica) {
        let rng = self.rng();
        let is_due = self.members.read(|members| {
            members.cause_to_eject(replica, rng.clone()).is_some() || members.no_worse(rng.clone()).next().is_some()
        });
        if !is_due {
            return;
        }
        self.change(|members, later| match members.cause_to_eject(replica, rng.clone()) {
            Some(cause) => replica.eject(cause, later),
            None => members.no_worse(rng).for_each(|other| other.readmit(later)),
        });
    }

    fn change(&self, change: impl FnOnce(&Members, &mut Deferred)) {
        let mut later = Deferred::default();
        self.members.write(|members| {
            change(members, &mut later);
            members.list_serving();
        });
    }

    /// Says whether the replica has now passed.
    fn end_probe(&self, members: &Members, replica: &Replica, probe: Ticket, sign: Sign) -> bool {
        let peers = members.sample(&[], &mut self.rng()).map(|member| &member.replica.record);
        let usual = |rate: fn(&Record) -> &Rate| peers.map(|peer| rate(peer).baseline()).fold(1.0, f32::min);
        let step = |Ejected { ejection, doubt }: &mut Ejected| {
            if !ejection.is_current(probe) {
                return;
            }
            let health = match sign {
                Sign::Nothing => Health::Unknown,
                Sign::QuickError if ejection.cause == Cause::SlowCalls => Health::Unknown,
                Sign::Good | Sign::QuickError => Health::Success,
                Sign::Slow | Sign::Failed => {
                    *doubt *= match sign {
                        Sign::Slow if ejection.cause == Cause::SlowCalls => usual(|peer| &peer.slow),
                        // It is not out for being slow, so one straggler must not cost it another break.
                        Sign::Slow => usual(|peer| &peer.slow).max(BEYOND_DOUBT),
                        _ => usual(|peer| &peer.failures),
                    };
                    if *doubt < BEYOND_DOUBT { Health::Failure } else { Health::Unknown }
                }
            };
            if health != Health::Unknown {
                *doubt = 1.0;
            }
            ejection.record(probe, health, clock::soon(), &self.common.context.random);
        };
        replica.with_ejection(step);
        replica.has_passed()
    }
}

impl Replica {
    fn has_passed(&self) -> bool {
        self.is_ejected() && self.with_ejection(|ejected| ejected.ejection.state()) == Some(CircuitState::Closed)
    }
}

impl Members {
    /// It takes a peer that serves, so the last is never ejected.
    fn cause_to_eject(&self, replica: &Replica, mut rng: fastrand::Rng) -> Option<Cause> {
        let (own, id) = (&replica.record, [replica.id()]);
        let cause = self.sample(&id, &mut rng).map(|member| &member.replica.record).find_map(|peer| {
            let is_slow = !peer.is_failing() && own.slow.is_far_above(&peer.slow);
            own.failures
                .is_far_above(&peer.failures)
                .then_some(Cause::FailureRatio)
                .or(is_slow.then_some(Cause::SlowCalls))
        });
        cause.filter(|_| self.serving.iter().any(|place| self.all[*place].replica.id() == replica.id()))
    }

    /// The ejected replicas that none of those which serve does better than.
    fn no_worse(&self, mut rng: fastrand::Rng) -> impl Iterator<Item = &Replica> {
        let peers = self.sample(&[], &mut rng).map(|member| &member.replica.record);
        let is_in_trouble = self.serving.len() < self.all.len() && !peers.clone().any(Record::is_untroubled);
        let is_no_worse = move |replica: &&Replica| {
            let (own, cause) = (&replica.record, replica.with_ejection(|ejected| ejected.ejection.cause));
            peers.clone().all(|peer| match cause {
                Some(Cause::SlowCalls) => peer.is_failing() || peer.slow.recent() >= own.slow.recent(),
                _ => peer.seems_down() || peer.failures.recent() >= own.failures.recent(),
            })
        };
        self.replicas().take_while(move |_| is_in_trouble).filter(|replica| replica.is_ejected()).filter(is_no_worse)
    }
}
