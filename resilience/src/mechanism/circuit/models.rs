//! Loom runs each of these races of the real circuit in every order.

use loom::thread;

use super::*;
use crate::options::Group;
use crate::runtime::random::Random;

const HERE: Stripe = Stripe(0);
const THERE: Stripe = Stripe(2);
const SHARED: Stripe = Stripe(1);

/// So long that the real time which a model takes, and which a reload reads, changes nothing.
const DAY: Duration = Duration::from_secs(86_400);

fn settings() -> CircuitSettings {
    let mut options = Options::default();
    options.fill(Group::Circuit, &Options::default());
    let defaults = CircuitSettings::read(&options);
    CircuitSettings { min_calls: 1, window: 10 * DAY, open_for: Some(DAY), open_jitter: 0.0, ..defaults }
}

#[derive(Clone)]
struct Model {
    breaker: Arc<CircuitBreaker>,
    now: Time,
}

impl Model {
    fn new() -> Self {
        let now = clock::now();
        let machine = Machine::new(Arc::new(settings()), None, now);
        Self { breaker: Arc::new(CircuitBreaker::create(&"model".into(), machine, false, &Arc::default())), now }
    }

    /// With two successes from this stripe, which then counts more of them without the lock.
    fn in_fast_window(stripe: Stripe) -> Self {
        let model = Self::new();
        (0..2).for_each(|_| model.call(Health::Success, stripe));
        model
    }

    /// Open, at the end of its break.
    fn due_for_a_probe() -> Self {
        let model = Self::new();
        model.call(Health::Failure, HERE);
        model.after(DAY)
    }

    fn after(&self, span: Duration) -> Self {
        Self { now: self.now + span, ..self.clone() }
    }

    fn admit(&self) -> Result<Ticket, Duration> {
        self.breaker.admit_if_clear().map_or_else(|| self.breaker.admit(false, self.now), Ok)
    }

    fn record(&self, ticket: Ticket, health: Health, stripe: Stripe) {
        self.breaker.record(
            ticket,
            Sample { health, slow: false, is_repeat: false, timed_out_from: None },
            stripe,
            || self.now,
        );
    }

    fn call(&self, health: Health, stripe: Stripe) {
        self.record(self.admit().unwrap(), health, stripe);
    }

    fn status(&self) -> Status {
        self.breaker.status(self.now)
    }

    /// The state, the outcomes in the window, and the failures among them.
    fn summary(&self) -> (CircuitState, u64, u64) {
        let status = self.status();
        (status.state, status.window.calls, status.window.failures)
    }

    fn race<A: Send + 'static, B>(
        &self,
        one: impl FnOnce(&Self) -> A + Send + 'static,
        other: impl FnOnce(&Self) -> B,
    ) -> (A, B) {
        let model = self.clone();
        let thread = thread::spawn(move || one(&model));
        let other = other(self);
        (thread.join().unwrap(), other)
    }
}

#[test]
fn of_two_callers_after_the_break_one_gets_the_probe() {
    loom::model(|| {
        let (one, other) = Model::due_for_a_probe().race(Model::admit, Model::admit);
        let admitted: Vec<bool> = [one, other].into_iter().flatten().map(Ticket::is_probe).collect();
        assert_eq!(admitted, [true]);
    });
}

#[test]
fn a_probe_that_is_dropped_as_a_caller_comes_frees_exactly_one_slot() {
    loom::model(|| {
        let model = Model::due_for_a_probe();
        let probe = model.admit().unwrap();
        let ((), racer) = model.race(move |model| model.record(probe, Health::Unknown, THERE), Model::admit);
        assert_eq!([racer, model.admit(), model.admit()].into_iter().flatten().count(), 1);
    });
}

#[test]
fn a_success_from_before_the_trip_never_passes_for_the_probe() {
    loom::model(|| {
        let model = Model::new();
        let old = model.admit().unwrap();
        model.call(Health::Failure, HERE);
        let model = model.after(DAY);
        let ((), probe) = model.race(move |model| model.record(old, Health::Success, THERE), Model::admit);
        assert!(probe.unwrap().is_probe());
        assert_eq!(model.status().state, CircuitState::HalfOpen);
    });
}

#[test]
fn two_failures_at_once_open_it_once() {
    loom::model(|| {
        let model = Model::new();
        let ticket = model.admit().unwrap();
        let fail = move |model: &Model| model.record(ticket, Health::Failure, SHARED);
        model.race(fail, fail);
        assert_eq!((model.summary(), model.status().changes), ((CircuitState::Open, 1, 1), 1));
    });
}

#[test]
fn a_caller_that_races_with_the_trip_is_admitted_or_told_the_whole_break() {
    loom::model(|| {
        let (admitted, ()) = Model::new().race(Model::admit, |model| model.call(Health::Failure, HERE));
        let admitted = admitted.map(|ticket| (ticket.probe(), ticket.epoch()));
        assert!(matches!(admitted, Ok((None, 0)) | Err(DAY)), "{admitted:?}");
    });
}

#[test]
fn a_success_in_the_fast_window_that_races_with_a_failure_is_counted_once() {
    for stripe in [THERE, SHARED] {
        loom::model(move || {
            let model = Model::in_fast_window(stripe);
            model.race(move |model| model.call(Health::Success, stripe), |model| model.call(Health::Failure, HERE));
            assert_eq!(model.summary(), (CircuitState::Closed, 4, 1));
        });
    }
}

#[test]
fn two_successes_on_a_shared_stripe_are_both_counted() {
    loom::model(|| {
        let (model, succeed) = (Model::in_fast_window(SHARED), |model: &Model| model.call(Health::Success, SHARED));
        model.race(succeed, succeed);
        assert_eq!(model.summary(), (CircuitState::Closed, 4, 0));
    });
}

#[test]
fn a_success_that_races_with_the_windows_rotation_is_counted_once_and_expires() {
    loom::model(|| {
        let model = Model::in_fast_window(THERE);
        model.race(|model| model.call(Health::Success, THERE), |model| model.after(DAY).call(Health::Success, HERE));
        assert_eq!(model.after(DAY).summary().1, 4);
        // The racer is in either bucket, and the call that turned the window in the second.
        assert!((1..=2).contains(&model.after(10 * DAY).summary().1));
        assert_eq!(model.after(11 * DAY).summary().1, 0);
    });
}

#[test]
fn a_failure_that_races_with_the_windows_rotation_is_counted_once_and_expires() {
    loom::model(|| {
        let model = Model::in_fast_window(THERE);
        model.race(|model| model.call(Health::Failure, THERE), |model| model.after(DAY).call(Health::Success, HERE));
        assert_eq!(model.after(DAY).summary(), (CircuitState::Closed, 4, 1));
        assert_eq!(model.after(11 * DAY).summary(), (CircuitState::Closed, 0, 0));
    });
}

#[test]
fn a_reload_to_a_stricter_threshold_opens_it_by_the_success_after_one_that_races_with_it() {
    loom::model(|| {
        let (model, stricter) =
            (Model::in_fast_window(THERE), Arc::new(CircuitSettings { failure_ratio: 0.1, ..settings() }));
        model.call(Health::Failure, HERE);
        let reload = |model: &Model| model.breaker.configure(&stricter, &mut Deferred::default());
        model.race(|model| model.call(Health::Success, THERE), reload);
        model.admit().into_iter().for_each(|ticket| model.record(ticket, Health::Success, THERE));
        assert_eq!(model.status().state, CircuitState::Open);
    });
}

#[test]
fn a_success_that_races_with_a_reset_stays_out_of_the_new_window() {
    loom::model(|| {
        let model = Model::in_fast_window(SHARED);
        let old = model.admit().unwrap();
        let reset_and_call = |model: &Model| {
            model.breaker.steer(None, model.now, &mut Deferred::default());
            model.call(Health::Success, SHARED);
        };
        model.race(move |model| model.record(old, Health::Success, SHARED), reset_and_call);
        assert_eq!(model.summary(), (CircuitState::Closed, 1, 0));
    });
}

#[test]
fn a_reload_that_reshapes_the_window_loses_no_outcome_that_races_with_it() {
    for (health, failures) in [(Health::Success, 0), (Health::Failure, 1)] {
        loom::model(move || {
            let (model, longer) =
                (Model::in_fast_window(THERE), Arc::new(CircuitSettings { window: 20 * DAY, ..settings() }));
            let reload = |model: &Model| model.breaker.configure(&longer, &mut Deferred::default());
            model.race(move |model| model.call(health, THERE), reload);
            assert_eq!(model.summary(), (CircuitState::Closed, 3, failures));
        });
    }
}

#[test]
fn a_successful_call_goes_through_while_another_thread_holds_the_lock() {
    for stripe in [THERE, SHARED] {
        loom::model(move || {
            let model = Model::in_fast_window(stripe);
            let locked = model.breaker.locked.lock();
            // Loom fails the model if this would wait for ever.
            model.race(move |model| model.call(Health::Success, stripe), |_| ());
            drop(locked);
            assert_eq!(model.summary(), (CircuitState::Closed, 3, 0));
        });
    }
}

fn fleet_is_open(ends: Time, permit: Time) -> peers::News {
    peers::News::Open(peers::FleetBreak { ends, busy_until: ends, failed_probes: 0, refused: 0, permit })
}

#[test]
fn a_probe_that_fails_as_news_comes_is_reported_until_the_fleet_has_answered_it_and_no_longer() {
    loom::model(|| {
        let model = Model::due_for_a_probe();
        model.breaker.configure(&Arc::new(CircuitSettings { shared: true, ..settings() }), &mut Deferred::default());
        let news = || fleet_is_open(Time::MIN, Time::MAX);
        let (probe, earlier) = (model.admit().unwrap(), model.breaker.report().unwrap());
        let fail = move |model: &Model| model.record(probe, Health::Failure, THERE);
        model.race(fail, |model| model.breaker.follow(&earlier, news(), Time::MAX));

        let report = model.breaker.report().unwrap();
        assert_eq!(report.probes_passed, Some(false));
        assert!(model.breaker.follow(&report, news(), Time::MAX));
        assert_eq!(model.breaker.report().unwrap().probes_passed, None);
    });
}

#[test]
fn the_jitter_of_a_fleets_break_is_drawn_from_the_registrys_generator() {
    loom::model(|| {
        let (seeded, now) = (|| Random::new(Some(7)), clock::now());
        let context = Arc::new(RegistryContext { random: seeded(), ..RegistryContext::default() });
        let settings = Arc::new(CircuitSettings { shared: true, open_jitter: 1.0, ..settings() });
        let breaker = CircuitBreaker::create(&"model".into(), Machine::new(settings, None, now), false, &context);
        let news = fleet_is_open(now + DAY, Time::MIN);
        assert!(breaker.follow(&breaker.report().unwrap(), news, Time::MIN));

        // Out of touch, an instance waits for its jitter before it probes.
        let (probes_at, margin) = (DAY + DAY.mul_f64(seeded().unit()), Duration::from_millis(1));
        assert!(breaker.admit(false, now + (probes_at - margin)).is_err());
        assert!(breaker.admit(false, now + (probes_at + margin)).unwrap().is_probe());
    });
}
