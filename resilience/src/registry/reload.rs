//! Changes the layers outside the code, and tells what changed.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::layer::{Layer, Loaded, key_path, section};
use super::model::Model;
use super::{Registry, RegistryState};
use crate::base::error::Error;
use crate::base::event::Event;
use crate::base::failures::Detail;
use crate::options::{Group, Options, Origin};
use crate::runtime::sync::Deferred;

/// The right to reload a registry unattended. It ends when a later one is given out.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Watch(u64);

impl Registry {
    /// Applies a configuration or records why not, and starts a new [`Watch`] if it is applied.
    pub(crate) fn begin_watch(&self, source: &Arc<str>, loaded: Loaded) -> Result<Watch, Error> {
        let mut later = Deferred::default();
        let mut state = self.state();
        let outcome = state.set_file(loaded, Gaps::Log, &mut later);
        self.record(&mut state, source, outcome, &mut later)?;
        state.watch.0 += 1;
        Ok(state.watch)
    }

    pub(crate) fn is_watched_by(&self, watch: Watch) -> bool {
        self.state().watch == watch
    }

    pub(crate) fn end_watch(&self, watch: Watch) {
        let mut state = self.state();
        state.watch.0 += u64::from(state.watch == watch);
    }

    /// Applies a configuration or records why not. A watch that has ended does neither.
    pub(crate) fn reload(
        &self,
        source: &Arc<str>,
        loaded: Result<Loaded, Error>,
        watch: Option<Watch>,
    ) -> Result<(), Error> {
        let mut later = Deferred::default();
        let mut state = self.state();
        if watch.is_some_and(|watch| watch != state.watch) {
            return Ok(());
        }
        let gaps = if watch.is_some() { Gaps::Refuse } else { Gaps::Log };
        let outcome = loaded.and_then(|loaded| state.set_file(loaded, gaps, &mut later));
        self.record(&mut state, source, outcome, &mut later)
    }

    fn record(
        &self,
        state: &mut RegistryState,
        source: &Arc<str>,
        outcome: Result<usize, Error>,
        later: &mut Deferred,
    ) -> Result<(), Error> {
        let (reloads, source, context) = (&mut state.reloads, source.clone(), self.0.context.clone());
        let had_failed = reloads.last_error.take().is_some();
        let event = match outcome.clone() {
            Ok(0) if !had_failed => return Ok(()),
            Ok(changes) => {
                reloads.applied += 1;
                Event::Reloaded { source, changes }
            }
            Err(error) => {
                reloads.failed += 1;
                reloads.last_error = Some(error.to_string());
                Event::ReloadFailed { source, error }
            }
        };
        later.push(move || context.events.emit(&event));
        outcome.map(drop)
    }
}

/// What to do where new layers leave a name undefined, so that calls get `UnknownPolicy`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Gaps {
    /// The program may go on to define it.
    Log,
    Refuse,
}

impl Gaps {
    pub fn judge(self, gaps: &[String]) -> Result<(), Error> {
        if self == Self::Refuse { Error::unless_empty(gaps.iter().cloned()) } else { Ok(()) }
    }
}

impl RegistryState {
    /// Replaces the file's layer, unless the result has a problem that the code alone has not. Returns the number of
    /// values that changed.
    fn set_file(&mut self, loaded: Loaded, on_gaps: Gaps, later: &mut Deferred) -> Result<usize, Error> {
        #[cfg(feature = "admin")]
        if self.has_overrides() {
            return self.set_file_under_overrides(loaded, on_gaps, later);
        }
        let Some((next, gaps)) = self.model.with_file(loaded)? else { return Ok(0) };
        on_gaps.judge(&gaps)?;
        Ok(self.replace_model(next, gaps, later))
    }

    /// Puts a model in force. Logs the warnings and each value that changed, and returns the number of those.
    pub(super) fn replace_model(&mut self, next: Model, mut warnings: Vec<String>, later: &mut Deferred) -> usize {
        warnings.extend(self.live.note_orphans(&self.model, &next, later));
        let previous = std::mem::replace(&mut self.model, next);
        self.live.commit(&self.model, &previous.everything().union(self.model.everything()), later);
        self.commit_switches();

        let layers = previous.layers().into_iter().zip(self.model.layers());
        let changes: Vec<Change> = layers.flat_map(|(old, new)| changes(old, new)).collect();
        let (count, suspects) = (changes.len(), [self.model.unused_entries(), self.model.lost_settings()].concat());
        later.push(move || {
            changes.iter().for_each(Change::log);
            warnings.iter().chain(&suspects).for_each(|problem| tracing::warn!(?problem, "check the configuration"));
        });
        count
    }
}

struct Change {
    setting: String,
    from: Option<String>,
    to: Option<String>,
    /// Of the new value, or else of the old.
    origin: Origin,
}

impl Change {
    fn log(&self) {
        let [from, to] = [&self.from, &self.to].map(|value| value.as_deref().unwrap_or("unset"));
        tracing::info!(setting = %self.setting, %from, %to, origin = ?self.origin.to_string(), "setting changed");
    }
}

fn changes(old: &Layer, new: &Layer) -> Vec<Change> {
    let mut changes: Vec<Change> = Detail::ALL.into_iter().filter_map(|detail| switched(detail, old, new)).collect();
    let (old, new) = (entries(old), entries(new));
    for entry in old.keys().chain(new.keys()).collect::<BTreeSet<_>>() {
        let (old, new) = (old.get(entry), new.get(entry));
        if old == new {
            continue;
        }
        let [mut old, new] =
            [old, new].map(|options| options.map(|options| values(entry, options)).unwrap_or_default());
        for (setting, (to, origin)) in new {
            let from = old.remove(&setting).map(|(from, _)| from);
            if from.as_ref() != Some(&to) {
                changes.push(Change { setting, from, to: Some(to), origin });
            }
        }
        changes.extend(old.into_iter().map(|(setting, (from, origin))| Change {
            setting,
            from: Some(from),
            to: None,
            origin,
        }));
    }
    changes
}

fn switched(detail: Detail, old: &Layer, new: &Layer) -> Option<Change> {
    let (old, new) = (old.switches.get(&detail), new.switches.get(&detail));
    let [from, to] = [old, new].map(|switch| switch.map(|(on, _)| on.to_string()));
    let (setting, origin) = (key_path(&[Detail::SECTION, detail.name()]), new.or(old)?.1.clone());
    (from != to).then_some(Change { setting, from, to, origin })
}

/// The kind and the name of an entry, or `None` for the defaults.
type EntryId<'a> = Option<(Group, &'a str)>;

fn entries(layer: &Layer) -> BTreeMap<EntryId<'_>, &Options> {
    let policies = layer.policies.iter().map(|(name, options)| (Some((Group::Policy, &**name)), options));
    let states = layer.states.iter().map(|(state, options)| (Some((state.kind, &*state.name)), options));
    policies.chain(states).chain([(None, &layer.defaults)]).collect()
}

/// An entry's values by key path. A group without options is a value too.
fn values(entry: &EntryId<'_>, options: &Options) -> BTreeMap<String, (String, Origin)> {
    let (kind, place) = match *entry {
        Some((kind, name)) => (kind, key_path(&[section(kind), name])),
        None => (Group::Policy, "defaults".to_owned()),
    };
    let path = |group: Group| if group == kind { place.clone() } else { format!("{place}.{}", group.name()) };
    let is_bare = |group: &Group| options.iter().all(|(key, _)| key.group != *group);
    let bare = Group::ALL.into_iter().filter(is_bare).filter_map(|group| Some((group, options.group(group)?)));
    let bare = bare.map(|(group, origin)| (path(group), ("{}".to_owned(), origin.clone())));
    let set = options.iter().map(|(key, setting)| {
        (format!("{}.{}", path(key.group), key.spec().name), (setting.value.to_string(), setting.origin.clone()))
    });
    bare.chain(set).collect()
}
