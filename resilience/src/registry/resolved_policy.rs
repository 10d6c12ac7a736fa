//! What one policy comes to, given everything that is written about it and its parent.

use std::sync::Arc;

use super::agreement::Agreement;
use super::layer::StateId;
use super::problem::{Defect, Problem, ProblemKind};
use super::site::{Function, rejects};
use crate::options::{Group, Key, Options, Origin, Setting, Value};

/// A state that a policy uses.
#[derive(Clone)]
pub(super) struct Use {
    pub state: StateId,
    /// Whether a name was given, as opposed to taken from a policy.
    pub named: bool,
    pub origin: Origin,
}

#[derive(Default)]
pub(super) struct ResolvedPolicy {
    /// The options outside the state groups, inherited ones included, without defaults.
    pub options: Options,
    pub uses: Vec<Use>,
    /// The options that the policy gives to states.
    pub definitions: Vec<(StateId, Options)>,
    /// The policy's own states that start from its parent's: the parent's, then its own.
    pub derived: Vec<(StateId, StateId)>,
    /// The name that nothing defines, if the policy extends one.
    pub undefined: Option<Arc<str>>,
    /// Whether every function under the policy can return a rejection.
    can_reject: bool,
    /// The code, the policy's own or an ancestor's, that says a request is not safe to send twice.
    not_idempotent: Option<String>,
    pub agreement: Agreement,
    pub problems: Vec<Problem>,
}

/// Everything that is written about one policy.
pub(super) struct Sources<'a> {
    pub name: &'a Arc<str>,
    pub sets: Vec<&'a Options>,
    pub functions: &'a [Arc<Function>],
}

impl Sources<'_> {
    /// If this is an implementor's policy: that of its function, and the function's place.
    fn implemented(&self) -> Option<(Arc<str>, Origin)> {
        let function = self.functions.first()?;
        Some((function.implementor.as_ref()?.parent.clone(), function.origin.clone()))
    }

    /// The policy that this one extends, and who says so.
    pub fn parent(&self) -> Option<(Arc<str>, Origin)> {
        self.implemented().or_else(|| self.extended())
    }

    fn extended(&self) -> Option<(Arc<str>, Origin)> {
        let extends: Vec<Options> =
            self.sets.iter().map(|set| set.select(|_| true, |key| key == Key::EXTENDS)).collect();
        let merged = Options::merge(extends.iter()).0;
        merged.get(Key::EXTENDS).and_then(|setting| Some((setting.value.text()?.into(), setting.origin.clone())))
    }

    /// What the code says of an option, whatever overrides it.
    pub fn in_code(&self, key: Key) -> impl Iterator<Item = &Setting> {
        self.sets.iter().filter_map(move |set| set.get(key)).filter(|setting| setting.origin.is_code())
    }

    /// The parent that the code names, whatever overrides it.
    pub fn parent_in_code(&self) -> Option<Arc<str>> {
        let implemented = self.implemented().map(|(parent, _)| parent);
        implemented.or_else(|| self.in_code(Key::EXTENDS).next()?.value.text().map(Arc::from))
    }

    /// What the code says of `idempotent`, whatever overrides it.
    pub fn idempotent_in_code(&self) -> impl Iterator<Item = &Setting> {
        Key::IDEMPOTENT.into_iter().flat_map(|key| self.in_code(key))
    }

    /// The function or the builder that says `idempotent = false`.
    pub fn not_idempotent(&self) -> Option<String> {
        let code = self.idempotent_in_code().find(|setting| setting.value == Value::Flag(false))?;
        let function = self.functions.iter().find(|function| function.origin == code.origin);
        Some(function.map_or_else(|| code.origin.to_string(), |f| format!("`{}` at {}", f.path, f.origin)))
    }
}

impl ResolvedPolicy {
    pub fn new(sources: &Sources<'_>, parent: Option<&Self>) -> Self {
        // An implementor may first be called after the file is applied, too late to refuse what it says of these.
        let guarded = parent.is_some_and(|parent| parent.not_idempotent.is_some());
        let is_fixed =
            |key| sources.implemented().is_some() && (key == Key::EXTENDS || guarded && Key::IDEMPOTENT.contains(&key));
        // Conflicts over a state's options are the state's, where its other definitions are known too.
        let own_key = |key: Key| (!key.group.is_state() || key.is_name()) && !is_fixed(key);
        let sets: Vec<Options> = sources.sets.iter().map(|set| set.select(|_| true, own_key)).collect();
        let (own, conflicts) = Options::merge(sets.iter());

        let mut resolved = Self {
            options: own.select(|group| !group.is_state(), |_| true),
            can_reject: sources.functions.iter().all(|function| function.can_reject()),
            ..Self::default()
        };
        if let Some(parent) = parent {
            resolved.options.inherit(&parent.options);
            resolved.undefined.clone_from(&parent.undefined);
        }
        for kind in Group::STATES {
            let inherited = parent.and_then(|parent| parent.used(kind));
            resolved.bind(kind, &own, sources, inherited);
        }
        resolved.uses.shrink_to_fit();
        resolved.definitions.shrink_to_fit();

        // Code that extends a policy takes what it can of it. A file that does so asks for its retries and hedges.
        let mut asked = own;
        if asked.get(Key::EXTENDS).is_some_and(|extends| !extends.origin.is_code()) {
            asked.inherit(&resolved.options.select(|group| matches!(group, Group::Retry | Group::Hedge), |_| false));
        }
        let overreach = sources.functions.iter().flat_map(|function| function.overreach(&asked));
        let defects = conflicts.iter().map(Defect::from).chain(overreach);
        resolved.problems.extend(defects.map(|defect| defect.of_policy(sources.name, true)));
        resolved
    }

    /// Only the code knows whether a request is safe to send twice, so nothing else may undo its `idempotent = false`:
    /// not by setting the option, here or in an ancestor, nor by naming another parent. `in_code` is who says so in
    /// the policy or in the ancestors that the code gives it.
    pub fn guard_idempotency(&mut self, sources: &Sources<'_>, parent: Option<&Self>, in_code: Option<String>) {
        let speaks = sources.idempotent_in_code().next().is_some();
        if speaks && self.options.vouches() {
            return;
        }
        self.not_idempotent = in_code.or_else(|| parent.filter(|_| !speaks)?.not_idempotent.clone());
        let repeats = self.options.has(Group::Retry) || self.options.has(Group::Hedge);
        let undone = repeats && !self.options.is_unsafe();
        let Some(place) = self.not_idempotent.as_ref().filter(|_| undone) else { return };
        let by_file = self.options.idempotent().filter(|(_, held)| !held.origin.is_code());
        let by_parent = || self.options.get(Key::EXTENDS).map(|extends| (Key::EXTENDS, extends));
        if let Some((key, setting)) = by_file.or_else(by_parent) {
            let fix = "Remove it, or change the code";
            let text = format!("`{key}` is {setting}, which undoes `idempotent = false` of {place}. {fix}");
            let kind = ProblemKind::UndoneIdempotency(setting.origin.clone());
            self.problems.push(Defect { kind, text }.of_policy(sources.name, true));
        }
    }

    /// Stands in for a policy that nothing defines.
    pub fn unknown(name: &Arc<str>) -> Self {
        Self { undefined: Some(name.clone()), ..Self::default() }
    }

    pub fn used(&self, kind: Group) -> Option<&Use> {
        self.uses.iter().find(|used| used.state.kind == kind)
    }

    /// Decides which state of this kind the policy uses, and which states its options are for.
    fn bind(&mut self, kind: Group, own: &Options, sources: &Sources<'_>, inherited: Option<&Use>) {
        // An implementor has a state of its own in place of each that is only named after its function.
        let function = sources.implemented().map(|(parent, _)| parent);
        let split = inherited.filter(|used| !used.named && function.as_ref() == Some(&used.state.name));
        let origin = own.group(kind).or(split.map(|used| &used.origin));
        let Some(origin) = origin else { return self.uses.extend(inherited.cloned()) };
        let state = |name: &str| StateId { kind, name: name.into() };
        let name_key = Key::name_of(kind);
        let given =
            sources.sets.iter().map(|set| (set.text(name_key), set.select(|g| g == kind, |key| key != name_key)));
        let definitions: Vec<_> = given.filter(|(_, options)| !options.is_empty()).collect();

        let used = match (own.get(name_key), inherited) {
            (Some(name), _) => {
                Use { state: state(name.value.text().unwrap_or_default()), named: true, origin: name.origin.clone() }
            }
            (None, Some(inherited)) if definitions.is_empty() && split.is_none() => inherited.clone(),
            // Options without a name must not change the parent's state, so they make one of the policy's own.
            (None, _) => {
                let unnamed = state(sources.name);
                let base = inherited.map(|inherited| inherited.state.clone()).filter(|base| *base != unnamed);
                self.derived.extend(base.map(|base| (base, unnamed.clone())));
                self.definitions.push((unnamed.clone(), own.select(|group| group == kind, |_| false)));
                Use { state: unnamed, named: false, origin: origin.clone() }
            }
        };
        for (name, options) in definitions {
            self.definitions.push((name.map_or_else(|| used.state.clone(), state), options));
        }
        self.uses.push(used);
    }

    /// The options with the defaults of their groups filled in.
    pub fn filled(&self, defaults: &Options) -> Options {
        let mut options = self.options.clone();
        // The defaults add no way to fail to a function that cannot report it.
        let defaults = defaults.select(|group| !group.is_state(), |key| self.can_reject || !rejects(key));
        for group in Group::ALL {
            // These three only tune what a call does anyway.
            if matches!(group, Group::Policy | Group::Stream | Group::Http) || options.has(group) {
                options.fill(group, &defaults);
            }
        }
        options
    }
}
