//! What a circuit tells the fleet that shares it, and how it follows the fleet's decisions.
//!
//! A shared circuit still opens and recovers by its own rules. The fleet adds a break whose end is the
//! fleet's, after which only the instance with a permit may probe. Out of touch, it probes without one.

use std::sync::Arc;
use std::time::Duration;

use super::machine::{Force, Machine};
use super::{CircuitBreaker, Totals};
use crate::base::event::{Cause, CircuitState};
use crate::options::CircuitSettings;
use crate::runtime::clock::{self, Time};
use crate::runtime::random::Random;
use crate::runtime::sync::Deferred;

/// The part of a machine that only a shared circuit has.
#[derive(Default)]
pub(super) struct Peers {
    /// Lasts until the circuit changes its state, other than to half-open.
    pub fleet_break: Option<FleetBreak>,
    /// Never reset, so that a report shows whether any have come since the last.
    pub successes: u64,
    /// The calls that the whole fleet has refused in its present outage.
    refused: u64,
    /// Without news by then, the instance is on its own.
    lapses: Option<Time>,
    /// Whether a call would have been a probe, but for a permit.
    wants_probe: bool,
    /// What an operator has last done here, until the fleet's link takes it.
    pub order: Option<Order>,
    /// While a key has no calls and is not exchanged: the last that it heard.
    resting: Option<FleetPhase>,
}

/// The state of the fleet's circuit, as it is stored. Its times are the store's.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) struct FleetPhase {
    pub epoch: u64,
    pub open: bool,
    pub break_ends: u64,
    pub failed_probes: u32,
}

/// A break of the whole fleet.
#[derive(Clone, Copy)]
pub(crate) struct FleetBreak {
    pub ends: Time,
    /// Its end, or after that the last time that any instance had a probe out.
    pub busy_until: Time,
    pub failed_probes: u32,
    pub refused: u64,
    /// This instance may start probes until then.
    pub permit: Time,
}

/// A force, or with none a reset.
pub(crate) struct Order {
    pub given: Time,
    pub force: Option<Force>,
}

/// A shared circuit at one moment.
pub(crate) struct Report {
    pub settings: Arc<CircuitSettings>,
    pub min_calls: u64,
    pub window: Totals,
    pub successes: u64,
    /// The failures since the last success.
    pub streak: u32,
    /// Those of them that were not the first of their call.
    pub repeats: u32,
    /// `open_for`, or the break that follows the outage, given what the whole fleet has refused.
    pub base_break: Duration,
    /// These three are of its outage, which a recovery that is in doubt does not end.
    pub outage_age: Option<Duration>,
    pub refused: u64,
    pub failed_probes: u32,
    /// Whether it is open or half-open, and not because the fleet is.
    pub own_open: bool,
    pub wants_probe: bool,
    pub probing: bool,
    pub has_waiters: bool,
    /// Whether its probes have just closed it, or one has reopened it.
    pub probes_passed: Option<bool>,
    pub is_open: bool,
    pub epoch: u32,
}

/// What the fleet's state means for this instance.
pub(crate) enum News {
    Open(FleetBreak),
    /// A probe has ended the break that this instance knew of. It is in doubt if a permanent error did that.
    Recovered {
        in_doubt: bool,
    },
    Closed,
}

impl Peers {
    pub fn is_in_sync(&self, now: Time) -> bool {
        self.lapses.is_some_and(|lapses| now < lapses)
    }

    /// Whether a probe may start, now that the break is over. Out of touch, each instance waits for its `jitter`.
    pub fn may_probe(&mut self, now: Time, jitter: Duration) -> bool {
        let Some(fleet_break) = self.fleet_break else { return true };
        let may = if self.is_in_sync(now) { now < fleet_break.permit } else { now >= fleet_break.ends + jitter };
        self.wants_probe |= !may;
        may
    }
}

impl CircuitBreaker {
    /// `None` unless the circuit is shared, and for a key that is at rest.
    pub fn in_sync(&self, now: Time) -> Option<bool> {
        self.locked
            .lock()
            .machine
            .peers
            .as_ref()
            .filter(|peers| peers.resting.is_none())
            .map(|peers| peers.is_in_sync(now))
    }

    /// `None` unless the circuit is shared.
    pub fn report(&self) -> Option<Report> {
        let (now, has_waiters) = (clock::now(), self.waiters.get().is_some_and(|waiters| !waiters.is_empty()));
        self.decide(now, None, &mut Deferred::default(), |machine| {
            let (state, window, min_calls) = (machine.state(), machine.totals(), machine.min_calls());
            let base_break = machine.fleet_base_break();
            let peers = machine.peers.as_mut()?;
            let forced = matches!(state, CircuitState::ForcedOpen | CircuitState::ForcedClosed);
            let is_open = matches!(state, CircuitState::Open | CircuitState::HalfOpen);
            let (streak, outage) = (machine.streak.filter(|_| !forced), machine.outage.as_deref());
            Some(Report {
                settings: machine.settings.clone(),
                min_calls,
                window: if forced { Totals::default() } else { window },
                successes: peers.successes,
                streak: streak.map_or(0, |streak| streak.failures),
                repeats: streak.map_or(0, |streak| streak.failures - streak.calls),
                base_break,
                outage_age: outage.map(|outage| now.since(outage.began)),
                refused: outage.map_or(0, |outage| outage.refused),
                failed_probes: outage.map_or(0, |outage| outage.failed_probes),
                own_open: is_open && peers.fleet_break.is_none(),
                wants_probe: std::mem::take(&mut peers.wants_probe),
                probing: state == CircuitState::HalfOpen,
                has_waiters,
                probes_passed: match machine.cause {
                    Cause::ProbesSucceeded => Some(true),
                    Cause::ProbeFailed if peers.fleet_break.is_none() => Some(false),
                    _ => None,
                },
                is_open,
                epoch: machine.epoch,
            })
        })
    }

    /// Takes the answer to a report. If the circuit has changed its state since, the answer is out of date: this then
    /// returns false.
    pub fn follow(&self, report: &Report, news: News, lapses: Time) -> bool {
        let now = clock::now();
        self.decide(now, None, &mut Deferred::default(), |machine| {
            let Some(peers) = &mut machine.peers else { return false };
            peers.lapses = Some(lapses);
            peers.refused = if let News::Open(fleet_break) = &news { fleet_break.refused } else { 0 };
            let current = machine.epoch == report.epoch;
            if current {
                machine.follow(news, now, &self.context.random);
            }
            current
        })
    }

    /// Sets how long it waits for news. With `None` it is on its own at once.
    pub fn expect_news(&self, lapses: Option<Time>) {
        self.locked.lock().machine.peers.iter_mut().for_each(|peers| peers.lapses = lapses);
    }

    /// Stops waiting for news, and keeps the last for [`wake`](Self::wake).
    pub fn rest(&self, phase: FleetPhase) {
        self.locked
            .lock()
            .machine
            .peers
            .iter_mut()
            .for_each(|peers| (peers.lapses, peers.resting) = (None, Some(phase)));
    }

    pub fn wake(&self) -> Option<FleetPhase> {
        self.locked.lock().machine.peers.as_mut()?.resting.take()
    }

    pub fn take_order(&self) -> Option<Order> {
        self.locked.lock().machine.peers.as_mut()?.order.take()
    }

    /// Gives what carries out an order from elsewhere on a circuit and then on each of its keys, unless the circuit has a
    /// newer one from here.
    pub fn obeying(force: Option<Force>, later: &mut Deferred) -> impl FnMut(&Self) {
        let (now, mut is_newest) = (clock::now(), false);
        move |circuit| {
            circuit.decide(now, None, later, |machine| {
                if !circuit.keyed {
                    is_newest = machine.peers.as_ref().is_some_and(|peers| peers.order.is_none());
                }
                if is_newest {
                    machine.steer(force.clone(), now);
                }
            });
        }
    }
}

impl Machine {
    fn fleet_base_break(&self) -> Duration {
        let (Some(outage), Some(peers)) = (self.outage.as_deref(), &self.peers) else { return self.base_break() };
        let mut pooled = outage.clone();
        pooled.refused = pooled.refused.max(peers.refused);
        pooled.base_break(&self.settings)
    }

    fn follow(&mut self, news: News, now: Time, random: &Random) {
        match (news, self.state()) {
            (_, CircuitState::ForcedOpen | CircuitState::ForcedClosed) => {}
            (News::Open(fleet_break), state) => {
                if state == CircuitState::Closed || (state == CircuitState::HalfOpen && now < fleet_break.ends) {
                    let was_in_doubt = state == CircuitState::Closed && self.outage.is_some();
                    self.open(if was_in_doubt { Cause::ProbeFailed } else { Cause::Fleet }, now, random);
                }
                self.outage.iter_mut().for_each(|outage| outage.failed_probes = fleet_break.failed_probes);
                self.peers.iter_mut().for_each(|peers| peers.fleet_break = Some(fleet_break));
            }
            (News::Recovered { in_doubt }, CircuitState::Open | CircuitState::HalfOpen) => {
                let outage = self.outage.take().filter(|_| in_doubt);
                self.recover(now);
                self.outage = outage;
            }
            (News::Recovered { .. } | News::Closed, _) => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::classify::Health;
    use crate::mechanism::circuit::Sample;
    use crate::mechanism::fixtures::{alone, at, defaults, ms};
    use crate::mechanism::keyed::State;
    use crate::options::Group;
    use crate::runtime::sync::Stripe;

    fn shared() -> CircuitBreaker {
        let settings = CircuitSettings { shared: true, ..CircuitSettings::read(&defaults(Group::Circuit)) };
        CircuitBreaker::new(&"orders".into(), settings.into(), &Arc::default())
    }

    fn call(circuit: &CircuitBreaker, health: Health, is_repeat: bool) {
        let sample = Sample { health, slow: false, is_repeat, timed_out_from: None };
        circuit.record(circuit.admit(false, clock::now()).unwrap(), sample, Stripe::current(), clock::now);
    }

    fn fleet_break(ends: Time, permit: Time) -> FleetBreak {
        FleetBreak { ends, busy_until: ends, failed_probes: 0, refused: 0, permit }
    }

    fn tell(circuit: &CircuitBreaker, news: News) -> Report {
        assert!(circuit.follow(&circuit.report().unwrap(), news, Time::MAX));
        circuit.report().unwrap()
    }

    #[test]
    fn in_sync_a_probe_needs_a_permit_and_out_of_touch_only_its_jitter() {
        let fleet_break = Some(fleet_break(at(100), at(200)));
        let mut peers = Peers { fleet_break, lapses: Some(at(300)), ..Peers::default() };
        let probes = [199, 200, 299, 300].map(|millis| (peers.may_probe(at(millis), ms(50)), peers.wants_probe));
        assert_eq!(probes, [(true, false), (false, true), (false, true), (true, true)]);
        assert_eq!([349, 350].map(|millis| peers.may_probe(at(millis), ms(250))), [false, true]);
    }

    #[test]
    fn a_report_has_the_successes_and_the_streak_and_none_of_a_forced_circuit() {
        alone(|| {
            let circuit = shared();
            (0..2).for_each(|_| call(&circuit, Health::Success, false));
            [false, false, true, true, true]
                .into_iter()
                .for_each(|is_repeat| call(&circuit, Health::Failure, is_repeat));
            let Report { successes, streak, repeats, window, probing, has_waiters, .. } = circuit.report().unwrap();
            assert_eq!((successes, streak, repeats, window.calls, probing, has_waiters), (2, 5, 3, 7, false, false));

            let force = Force { state: CircuitState::ForcedClosed, ends: None, reason: None };
            circuit.steer(Some(force), clock::now(), &mut Deferred::default());
            call(&circuit, Health::Failure, false);
            assert_eq!(circuit.report().map(|report| (report.streak, report.window.calls)), Some((0, 0)));
            assert_eq!([(); 2].map(|()| circuit.take_order().is_some()), [true, false]);
        });
    }

    #[test]
    fn a_probe_is_called_off_only_by_a_break_that_is_still_to_end() {
        alone(|| {
            let (circuit, hour) = (shared(), clock::now() + ms(3_600_000));
            let report = tell(&circuit, News::Open(FleetBreak { refused: 10_000, ..fleet_break(Time::MIN, hour) }));
            assert_eq!((report.is_open, report.own_open, report.base_break), (true, false, ms(250)));
            assert_eq!(circuit.status(clock::now()).cause, Cause::Fleet);
            assert!(circuit.admit(false, clock::now()).unwrap().is_probe());
            assert!(tell(&circuit, News::Open(fleet_break(Time::MIN, hour))).probing);
            assert!(!tell(&circuit, News::Open(fleet_break(hour, hour))).probing);
        });
    }

    #[test]
    fn it_is_in_sync_while_it_expects_news_and_neither_while_it_rests() {
        alone(|| {
            let (circuit, phase) = (shared(), FleetPhase { epoch: 7, ..FleetPhase::default() });
            assert_eq!(circuit.in_sync(at(0)), Some(false));
            circuit.expect_news(Some(at(5)));
            assert_eq!([4, 5].map(|millis| circuit.in_sync(at(millis))), [Some(true), Some(false)]);
            circuit.rest(phase);
            assert!(circuit.in_sync(at(0)).is_none() && circuit.wake() == Some(phase));
        });
    }
}
