//! An annotated function, as its expansion declares it.

use std::sync::Arc;

use once_cell::sync::OnceCell;

use super::problem::{Defect, ProblemKind};
use super::{Registry, global};
use crate::engine::{Call, PlanCell};
use crate::options::{Entry, Group, Key, Options, Origin, Value, name_mistake};
use crate::runtime::sync::Deferred;

/// What a function's expansion is able to do. No policy can make it do more.
#[derive(Clone, Copy, Debug)]
pub struct Abilities {
    /// It has a loop, and keeps its arguments.
    pub retry: bool,
    /// It can run attempts side by side.
    pub hedge: bool,
    /// It can return a `Rejection`.
    pub reject: bool,
    /// It gives each call a key.
    pub key: bool,
}

/// The `static` in each annotated function.
pub struct Site {
    /// The type name of an item inside the function, which is the only way to learn its path with its `Self` type.
    path: fn() -> &'static str,
    policy: Option<&'static str>,
    entries: &'static [Entry<'static>],
    abilities: Abilities,
    place: (&'static str, u32),
    /// Its plans in the global registry.
    plans: OnceCell<Arc<PlanCell>>,
}

inventory::collect!(&'static Site);

impl Site {
    /// `place` is the attribute's file and line. It runs at compile time, where a bad `policy` fails the build.
    #[track_caller]
    pub const fn new(
        path: fn() -> &'static str,
        policy: Option<&'static str>,
        entries: &'static [Entry<'static>],
        abilities: Abilities,
        place: (&'static str, u32),
    ) -> Self {
        if let Some(name) = policy
            && name_mistake(name).is_some()
        {
            panic!("`policy` must be a name of 1 to 250 bytes, with no space at either end");
        }
        Self { path, policy, entries, abilities, place, plans: OnceCell::new() }
    }

    /// Begins a call of the function.
    #[inline]
    pub fn call(&'static self) -> Call {
        #[cfg(feature = "testing")]
        if let Some(isolated) = super::isolation::current() {
            return self.plans_in(&isolated).call();
        }
        self.plans.get().unwrap_or_else(|| self.bind_late()).call()
    }

    #[cold]
    fn bind_late(&'static self) -> &'static Arc<PlanCell> {
        self.bind(global());
        self.plans.wait()
    }

    pub(super) fn bind(&'static self, global: &Registry) {
        let _ = self.plans.set(self.plans_in(global));
    }

    /// A function that the registry does not know yet, as in a library loaded at run time, joins it now.
    fn plans_in(&'static self, registry: &Registry) -> Arc<PlanCell> {
        let mut later = Deferred::default();
        let mut state = registry.state();
        if !state.live.functions.contains_key(&self.id()) {
            state.add_functions(vec![self], &mut later);
        }
        state.live.functions[&self.id()].clone()
    }

    pub(super) fn id(&self) -> usize {
        std::ptr::from_ref(self).addr()
    }

    pub(super) fn place(&self) -> (&'static str, u32) {
        self.place
    }
}

/// A site, read.
pub(super) struct Function {
    pub site: &'static Site,
    pub path: String,
    pub origin: Origin,
    /// `None` if it only refers to its policy.
    pub options: Option<Options>,
}

impl Function {
    pub fn new(site: &'static Site) -> Self {
        let origin = Origin::Code { file: site.place.0, line: site.place.1 };
        let item = (site.path)();
        let path = item.rsplit_once("::").map_or(item, |(function, _)| function).replace("::{{closure}}", "");
        let mut options = Options::default();
        for entry in site.entries {
            // The compiler has checked every entry.
            let _ = options.add(*entry, &origin, &[]);
        }
        let refers = site.policy.is_some() && site.entries.is_empty();
        Self { site, path, origin, options: (!refers).then_some(options) }
    }

    /// The policy that the attribute names, if it does.
    pub fn named_policy(&self) -> Option<&'static str> {
        self.site.policy
    }

    pub fn has_key(&self) -> bool {
        self.site.abilities.key
    }

    pub fn can_reject(&self) -> bool {
        self.site.abilities.reject
    }

    /// What the policy's `own` options ask of the function that it cannot do.
    pub fn overreach(&self, own: &Options) -> Vec<Defect> {
        let abilities = self.site.abilities;
        let mut defects = Vec::new();
        let mut refuse = |group: Group, key: Option<Key>, origin: &Origin, reason: &str| {
            let Self { path, origin: place, .. } = self;
            let what = key.map_or_else(|| group.name().to_owned(), |key| key.to_string());
            defects.push(Defect {
                kind: ProblemKind::Overreach { function: self.site.id(), group, key, origin: origin.clone() },
                text: format!("`{what}` from {origin} cannot apply to `{path}` at {place}: {reason}"),
            });
        };
        // A function that only refers to its policy takes what it can of it.
        for (group, able) in
            [(Group::Retry, abilities.retry), (Group::Hedge, abilities.hedge || self.options.is_none())]
        {
            if let Some(origin) = own.group(group).filter(|_| !able) {
                let name = group.name();
                refuse(
                    group,
                    None,
                    origin,
                    &format!("it was compiled to run without it. Add `{name}` to its attribute"),
                );
            }
        }
        if !abilities.reject {
            const REASON: &str = "it cannot return a `Rejection`. Add `circuit` or `timeout` to its attribute";
            for group in Group::STATES {
                own.group(group).into_iter().for_each(|origin| refuse(group, None, origin, REASON));
            }
            for (key, setting) in own.iter().filter(|(key, set)| rejects(*key) && set.value != Value::Flag(false)) {
                refuse(key.group, Some(key), &setting.origin, REASON);
            }
        }
        defects
    }

    /// As much of a policy's options as the function can do.
    pub fn restrict(&self, options: &Options) -> Options {
        let Abilities { retry, hedge, reject, .. } = self.site.abilities;
        let able = |group| (retry || group != Group::Retry) && (hedge || group != Group::Hedge);
        // Even where another function of the same policy says otherwise.
        let not_idempotent =
            self.options.as_ref().filter(|own| own.value(Key::IDEMPOTENT) == Some(&Value::Flag(false)));
        let mut restricted =
            not_idempotent.map(|own| own.select(able, |key| key == Key::IDEMPOTENT)).unwrap_or_default();
        restricted.inherit(&options.select(able, |key| reject || !rejects(key)));
        restricted
    }
}

/// Whether the option, outside the state groups, can end a call in a `Rejection`.
pub(super) fn rejects(key: Key) -> bool {
    const REJECTING: [Key; 4] =
        [Group::Policy.key("timeout"), Group::Policy.key("deadline"), Key::EXTENDS, Group::Chaos.key("error_ratio")];
    REJECTING.contains(&key)
}
