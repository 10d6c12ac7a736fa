//! An operator's overrides: single options that outrank the code and the file for a while.
//!
//! Nothing may come to rest on an override, or it could not end. So a file is judged without them, and an override that
//! no longer fits, after a reload or the end of another, is dropped.

use std::collections::VecDeque;
use std::sync::{Arc, Weak};
use std::thread::{self, Thread};
use std::time::{Duration, SystemTime};
use std::{fmt, io};

use tokio::runtime::Handle;

use super::layer::{Layer, Loaded, StateId, key_path, section};
use super::model::Model;
use super::reload::Gaps;
use super::{Registry, RegistryState, Shared};
use crate::base::error::Error;
use crate::options::{Group, Key, Options, Origin};
use crate::runtime::clock::{self, Time};
use crate::runtime::sync::Deferred;

pub(crate) const MAX_OVERRIDES: usize = 100;
const MAX_ENDED: usize = 50;
/// More than tokio's timers round up, so that on a paused clock the keeper does not race the task.
const KEEPER_LAG: Duration = Duration::from_millis(5);

#[derive(Clone, Debug)]
pub(crate) struct Override {
    pub id: u64,
    /// [`Group::Policy`], or the kind of a state.
    pub kind: Group,
    pub name: Arc<str>,
    pub key: Key,
    /// Holds the one value, of `key`.
    pub options: Options,
    pub reason: String,
    pub ends: Time,
}

#[derive(Clone, Debug)]
pub(crate) enum Ending {
    Expired,
    Withdrawn,
    /// With the problems that it would have made.
    Dropped(Error),
}

#[derive(Clone, Debug)]
pub(crate) struct Ended {
    pub entry: Override,
    pub how: Ending,
    pub at: SystemTime,
}

/// Why an override was not set.
pub(crate) enum Refusal {
    NoSuchName,
    TooMany,
    Unfit(Error),
    NoThread(io::Error),
}

#[derive(Default)]
pub(super) struct Overrides {
    /// Oldest first.
    live: Vec<Override>,
    ended: VecDeque<Ended>,
    last_id: u64,
    /// Ends them on time, whatever becomes of the runtime. It runs only while there are any.
    keeper: Option<Thread>,
}

impl Registry {
    /// Puts an override in force, in place of any of the same option, and gives it its `id`.
    pub(crate) fn set_override(&self, mut entry: Override) -> Result<Override, Refusal> {
        let mut later = Deferred::default();
        let state = &mut *self.state();
        entry.aim(&state.model)?;
        entry.id = state.overrides.last_id + 1;

        let is_other = |other: &&Override| (other.kind, &other.name, other.key) != (entry.kind, &entry.name, entry.key);
        let live: Vec<Override> = state.overrides.live.iter().filter(is_other).chain([&entry]).cloned().collect();
        if live.len() > MAX_OVERRIDES {
            return Err(Refusal::TooMany);
        }
        let next = state.model.with_overrides(layer(&live));
        next.is_no_worse_than(&state.model).map_err(Refusal::Unfit)?;
        self.expire_at(entry.ends, &mut state.overrides.keeper).map_err(Refusal::NoThread)?;

        (state.overrides.live, state.overrides.last_id) = (live, entry.id);
        let (id, setting, reason) = (entry.id, entry.to_string(), entry.reason.clone());
        let ttl = entry.ends.since(clock::now());
        later.push(move || tracing::warn!(id, %setting, ?ttl, ?reason, "override set"));
        state.replace_model(next, Vec::new(), &mut later);
        Ok(entry)
    }

    /// Ends an override early, if it is still in force.
    pub(crate) fn withdraw_override(&self, id: u64) -> Option<Override> {
        let mut later = Deferred::default();
        let mut state = self.state();
        let entry = state.overrides.live.iter().find(|entry| entry.id == id)?.clone();
        state.end_overrides(|entry| entry.id == id, &Ending::Withdrawn, &mut later);
        state.overrides.keeper.iter().for_each(Thread::unpark);
        Some(entry)
    }

    /// Those in force, oldest first.
    pub(crate) fn overrides(&self) -> Vec<Override> {
        self.state().overrides.live.clone()
    }

    /// The last few that have ended, oldest first.
    pub(crate) fn ended_overrides(&self) -> Vec<Ended> {
        self.state().overrides.ended.iter().cloned().collect()
    }

    fn expire_at(&self, time: Time, keeper: &mut Option<Thread>) -> io::Result<()> {
        if keeper.is_none() {
            let (registry, runtime) = (Arc::downgrade(&self.0), Handle::try_current().ok());
            let keep = move || {
                let _clock = runtime.as_ref().map(Handle::enter);
                while let Some(wait) = expire(&registry, true) {
                    thread::park_timeout(wait);
                }
            };
            *keeper =
                Some(thread::Builder::new().name("resilience-overrides".to_owned()).spawn(keep)?.thread().clone());
        }
        keeper.iter().for_each(Thread::unpark);
        // A paused clock moves on without waking any thread.
        if let Some(runtime) = Handle::try_current().ok().filter(|_| clock::may_be_paused()) {
            let registry = Arc::downgrade(&self.0);
            runtime.spawn(async move {
                tokio::time::sleep_until(time.instant()).await;
                expire(&registry, false);
            });
        }
        Ok(())
    }
}

/// Ends the overrides that are due, and returns the time until the next is. With `None` the keeper has resigned.
fn expire(registry: &Weak<Shared>, is_keeper: bool) -> Option<Duration> {
    let registry = Registry(registry.upgrade()?);
    let mut later = Deferred::default();
    let mut state = registry.state();
    let (now, lag) = (clock::now(), if is_keeper { KEEPER_LAG } else { Duration::ZERO });
    state.end_overrides(|entry| entry.ends + lag <= now, &Ending::Expired, &mut later);
    let next = state.overrides.live.iter().map(|entry| entry.ends + lag).min();
    state.overrides.keeper.take_if(|_| is_keeper && next.is_none());
    next.map(|next| next.since(clock::now()))
}

impl RegistryState {
    pub(super) fn has_overrides(&self) -> bool {
        !self.overrides.live.is_empty()
    }

    /// As [`set_file`](Self::set_file), which leaves the work to this while there are overrides.
    pub(super) fn set_file_under_overrides(
        &mut self,
        loaded: Loaded,
        on_gaps: Gaps,
        later: &mut Deferred,
    ) -> Result<usize, Error> {
        let Some((base, gaps)) = self.model.with_overrides(Layer::default()).with_file(loaded)? else { return Ok(0) };
        on_gaps.judge(&gaps)?;
        let next = self.overrides.fit(&base, later);
        Ok(self.replace_model(next, gaps, later))
    }

    fn end_overrides(&mut self, ends: impl Fn(&Override) -> bool, how: &Ending, later: &mut Deferred) {
        let ending: Vec<Override> = self.overrides.live.extract_if(.., |entry| ends(entry)).collect();
        if ending.is_empty() {
            return;
        }
        ending.into_iter().for_each(|entry| self.overrides.note_end(entry, how.clone(), later));
        let next = self.overrides.fit(&self.model.with_overrides(Layer::default()), later);
        // Code that was built meanwhile may have a problem that an override hid. That must not keep it in force.
        let bared = next.is_no_worse_than(&self.model).err().map(|error| error.problems().to_vec());
        self.replace_model(next, bared.unwrap_or_default(), later);
    }
}

impl Overrides {
    /// Drops the overrides that would bring a problem to `base`, and returns it under the rest.
    fn fit(&mut self, base: &Model, later: &mut Deferred) -> Model {
        let mut waiting = std::mem::take(&mut self.live);
        // One may fit only once another has been admitted.
        let unfit = loop {
            let unfit = self.admit(base, &waiting);
            if unfit.len() == waiting.len() {
                break unfit;
            }
            waiting = unfit.into_iter().map(|(entry, _)| entry).collect();
        };
        unfit.into_iter().for_each(|(entry, error)| self.note_end(entry, Ending::Dropped(error), later));
        self.live.sort_by_key(|entry| entry.id);
        base.with_overrides(layer(&self.live))
    }

    /// Admits those that fit and returns the others. It goes by halves, since each trial works out the whole model.
    fn admit(&mut self, base: &Model, entries: &[Override]) -> Vec<(Override, Error)> {
        if entries.is_empty() {
            return Vec::new();
        }
        let trial = [&self.live, entries].concat();
        match (base.with_overrides(layer(&trial)).is_no_worse_than(base), entries) {
            (Ok(()), _) => {
                self.live = trial;
                Vec::new()
            }
            (Err(error), [entry]) => vec![(entry.clone(), error)],
            (Err(_), _) => entries.chunks(entries.len().div_ceil(2)).flat_map(|half| self.admit(base, half)).collect(),
        }
    }

    fn note_end(&mut self, entry: Override, how: Ending, later: &mut Deferred) {
        let (id, setting, logged) = (entry.id, entry.to_string(), how.clone());
        later.push(move || match logged {
            Ending::Expired => tracing::info!(id, %setting, "override expired"),
            Ending::Withdrawn => tracing::info!(id, %setting, "override withdrawn"),
            Ending::Dropped(error) => {
                tracing::warn!(id, %setting, problems = ?error.problems(), "override dropped: it no longer fits");
            }
        });
        if self.ended.len() == MAX_ENDED {
            self.ended.pop_front();
        }
        self.ended.push_back(Ended { entry, how, at: SystemTime::now() });
    }
}

impl Override {
    /// Checks that it names something. A state's option that is given for a policy goes to the state that the policy
    /// uses: as the policy's own, it could give the policy a fresh state in place of an inherited one.
    fn aim(&mut self, model: &Model) -> Result<(), Refusal> {
        if self.kind != Group::Policy {
            let exists = model.has_state(&StateId { kind: self.kind, name: self.name.clone() });
            return if exists { Ok(()) } else { Err(Refusal::NoSuchName) };
        }
        let used = model.policy(&self.name).ok_or(Refusal::NoSuchName)?.used(self.key.group);
        if let Some(used) = used.filter(|used| !self.key.is_name() && (used.named || used.origin != Origin::Override)) {
            (self.kind, self.name) = (used.state.kind, used.state.name.clone());
        }
        Ok(())
    }

    /// The value, as a file would spell it.
    pub fn value(&self) -> String {
        self.options.value(self.key).map(ToString::to_string).unwrap_or_default()
    }
}

/// As a line of a file: `policies."orders.fetch".retry.max = 0`.
impl fmt::Display for Override {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let option = if self.kind == Group::Policy { self.key.to_string() } else { self.key.spec().name.to_owned() };
        write!(f, "{}.{option} = {}", key_path(&[section(self.kind), &self.name]), self.value())
    }
}

fn layer(entries: &[Override]) -> Layer {
    let mut layer = Layer::default();
    for Override { kind, name, options, .. } in entries {
        let entry = match *kind {
            Group::Policy => layer.policies.entry(name.clone()).or_default(),
            kind => layer.states.entry(StateId { kind, name: name.clone() }).or_default(),
        };
        entry.inherit(options);
    }
    layer
}
