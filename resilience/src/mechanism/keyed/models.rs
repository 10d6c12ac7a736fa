//! Loom runs each of these races of the real table in every order.

use loom::thread;

use super::*;
use crate::options::Group;

/// A state that is only the last value that it was given.
struct Value(Mutex<u32>);

impl Value {
    fn get(&self) -> u32 {
        *self.0.lock()
    }

    fn set(&self, value: u32) {
        *self.0.lock() = value;
    }
}

/// Its settings are the number of groups that have options.
impl State for Value {
    type Settings = u32;

    fn settings(options: &Options) -> (u32, Option<bool>) {
        let has_options = |group: &Group| options.iter().any(|(key, _)| key.group == *group);
        (Group::ALL.into_iter().filter(has_options).count() as u32, None)
    }

    fn new(_: &Arc<str>, value: Arc<u32>, _: &Arc<RegistryContext>) -> Self {
        Self(Mutex::new(*value))
    }

    fn for_key(&self, _: bool) -> Self {
        Self(Mutex::new(self.get()))
    }

    fn copy_for_key(&self, pinned: bool) -> Self {
        self.for_key(pinned)
    }

    fn configure(&self, value: &Arc<u32>, _: &mut Deferred) {
        self.set(**value);
    }

    fn is_idle(&self, _: Time) -> bool {
        self.get() != NOT_IDLE
    }

    fn is_as_new(&self, _: Time) -> bool {
        false
    }
}

const NOT_IDLE: u32 = u32::MAX;

fn with_keys(keys: &[&str]) -> Arc<Keyed<Value>> {
    let keyed = Arc::new(Keyed::new("model".into(), &Options::default(), &Arc::default()));
    keys.iter().for_each(|key| drop(choose(&keyed, key, 100)));
    keyed
}

fn choose(keyed: &Keyed<Value>, key: &str, max_keys: u32) -> Choice<Value> {
    keyed.choose(HashedKey::new(key, &mut None), false, max_keys)
}

fn values(keyed: &Keyed<Value>) -> Vec<u32> {
    let mut values = Vec::new();
    keyed.for_each(|_, value| values.push(value.get()));
    values
}

type Racer<R> = fn(&Arc<Keyed<Value>>) -> R;

fn race<R: 'static>(keyed: &Arc<Keyed<Value>>, racers: [Racer<R>; 2]) -> [R; 2] {
    let ([there, here], shared) = (racers, keyed.clone());
    let there = thread::spawn(move || there(&shared));
    let here = here(keyed);
    [there.join().unwrap(), here]
}

#[test]
fn a_new_keys_call_goes_through_at_every_point_of_a_change_and_does_not_miss_it() {
    loom::model(|| {
        let (keyed, mut newcomers) = (with_keys(&["a", "b"]), 0);
        keyed.change_each(|value| {
            value.set(1);
            // Loom fails the model if this would wait for ever.
            if newcomers < 4 {
                newcomers += 1;
                let choice = choose(&keyed, &format!("new-{newcomers}"), 100);
                assert_eq!(keyed.state(&choice).get(), 1);
            }
        });
        assert_eq!(values(&keyed), [1; 7]);
    });
}

#[test]
fn a_key_that_is_added_during_a_change_has_it() {
    loom::model(|| {
        let keyed = with_keys(&["a"]);
        race(&keyed, [|keyed| keyed.change_each(|value| value.set(1)), |keyed| drop(choose(keyed, "b", 100))]);
        assert_eq!(values(&keyed), [1; 3]);
    });
}

#[test]
fn a_key_that_leaves_the_overflow_during_a_change_has_it() {
    loom::model(|| {
        let keyed = with_keys(&["a"]);
        keyed.change_each(|value| value.set(NOT_IDLE));
        assert!(matches!(choose(&keyed, "b", 1), Choice::Overflow(_)));
        race(&keyed, [|keyed| keyed.change_each(|value| value.set(1)), |keyed| drop(choose(keyed, "b", 100))]);
        assert_eq!(values(&keyed), [1; 4]);
    });
}

#[test]
fn two_changes_that_race_leave_all_states_alike() {
    loom::model(|| {
        let keyed = with_keys(&["a"]);
        race(
            &keyed,
            [|keyed| keyed.change_each(|value| value.set(1)), |keyed| keyed.change_each(|value| value.set(2))],
        );
        assert!(matches!(values(&keyed)[..], [1, 1] | [2, 2]));
    });
}

#[test]
fn two_reloads_that_race_leave_all_states_alike() {
    fn reload(keyed: &Arc<Keyed<Value>>, groups: &[Group]) {
        let mut options = Options::default();
        groups.iter().for_each(|group| options.fill(*group, &Options::default()));
        keyed.configure(&options, &mut Deferred::default());
    }
    loom::model(|| {
        let keyed = with_keys(&["a"]);
        race(&keyed, [|keyed| reload(keyed, &[Group::Retry]), |keyed| reload(keyed, &[Group::Retry, Group::Circuit])]);
        assert!(matches!(values(&keyed)[..], [1, 1] | [2, 2]), "{:?}", values(&keyed));
    });
}

#[test]
fn a_key_that_races_with_its_eviction_has_one_state() {
    loom::model(|| {
        let keyed = with_keys(&["a"]);
        let [first, other] = race(&keyed, [|keyed| choose(keyed, "a", 1), |keyed| choose(keyed, "b", 1)]);
        drop(other);
        assert!(std::ptr::eq(keyed.state(&first), keyed.state(&choose(&keyed, "a", 1))));
    });
}
