//! An annotated function, as its expansion declares it.

use std::sync::Arc;

use once_cell::sync::OnceCell;

use super::address_map::AddressMap;
use super::problem::{Defect, ProblemKind};
use super::self_type::{self_type, without_closures};
use super::{Registry, global};
use crate::engine::{LightCall, PlanCell};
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
    /// It is async, so a timeout can end its body.
    pub cut_short: bool,
}

/// The `static` in each annotated function.
pub struct Site {
    /// The type name of an item inside the function, which is the only way to learn its path with its `Self` type.
    path: fn() -> &'static str,
    policy: Option<&'static str>,
    entries: &'static [Entry<'static>],
    abilities: Abilities,
    place: (&'static str, u32),
    /// Its plans in the global registry, kept here so that its first call need not wait for a reload.
    declared: OnceCell<Arc<PlanCell>>,
    /// The same, once a call has shown that it does not serve several `Self` types.
    only: OnceCell<Arc<PlanCell>>,
    /// The plans for each way in which it has been called.
    by_closure: AddressMap<Arc<PlanCell>>,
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
        Self {
            path,
            policy,
            entries,
            abilities,
            place,
            declared: OnceCell::new(),
            only: OnceCell::new(),
            by_closure: AddressMap::new(),
        }
    }

    /// Begins a call of the function. `closure` is the type name of a closure inside it, which tells its `Self`.
    #[inline]
    pub fn call(&'static self, closure: &'static str) -> LightCall {
        #[cfg(feature = "testing")]
        if let Some(isolated) = super::isolation::current() {
            return self.plans_in(&isolated, self.self_type(closure)).call_of_body();
        }
        self.only.get().unwrap_or_else(|| self.plans_of(closure)).call_of_body()
    }

    #[cold]
    #[inline(never)]
    fn plans_of(&'static self, closure: &'static str) -> &'static Arc<PlanCell> {
        self.by_closure.get_or_insert(closure, || {
            let (global, self_type) = (global(), self.self_type(closure));
            if self_type.is_some() {
                return self.plans_in(global, self_type);
            }
            let plans = self.declared.get().cloned().unwrap_or_else(|| self.plans_in(global, None));
            self.only.get_or_init(|| plans).clone()
        })
    }

    pub(super) fn bind(&'static self, global: &Registry) {
        let _ = self.declared.set(self.plans_in(global, None));
    }

    fn self_type(&self, closure: &'static str) -> Option<&'static str> {
        // Whatever names one policy shares it.
        self.policy.is_none().then(|| self_type((self.path)(), closure))?
    }

    /// A type joins the registry at its first call, as does a function in a library that is loaded at run time.
    fn plans_in(&'static self, registry: &Registry, self_type: Option<&'static str>) -> Arc<PlanCell> {
        let mut later = Deferred::default();
        let mut state = registry.state();
        let (declared, called) = ((self.id(), None), (self.id(), self_type));
        if !state.live.functions.contains_key(&declared) {
            state.add_functions(vec![self], &mut later);
        }
        if let Some(name) = self_type.filter(|_| !state.live.functions.contains_key(&called)) {
            let parent = state.live.functions[&declared].policy_state().name.clone();
            let touched = state.model.add_implementor(self, Implementor { name, parent });
            state.commit_code(&touched, &mut later);
        }
        state.live.functions[&called].clone()
    }

    pub(super) fn id(&self) -> usize {
        std::ptr::from_ref(self).addr()
    }

    pub(super) fn place(&self) -> (&'static str, u32) {
        self.place
    }
}

/// One of the `Self` types of a default method, or of a method in a generic `impl`. It has a policy of its own.
pub(super) struct Implementor {
    pub name: &'static str,
    /// The policy of the function as it is declared, which its own extends.
    pub parent: Arc<str>,
}

impl Implementor {
    pub fn policy(&self) -> String {
        format!("{}[{}]", self.parent, without_closures(self.name))
    }
}

/// A site's id, and the name of its implementor.
pub(super) type FunctionId = (usize, Option<&'static str>);

/// A site, read.
pub(super) struct Function {
    pub site: &'static Site,
    pub path: String,
    pub origin: Origin,
    /// `None` if it only refers to its policy.
    pub options: Option<Options>,
    /// Its own attribute says `idempotent = true`.
    pub vouches: bool,
    pub implementor: Option<Implementor>,
}

impl Function {
    pub fn new(site: &'static Site) -> Self {
        let origin = Origin::Code { file: site.place.0, line: site.place.1 };
        let item = (site.path)();
        let path = without_closures(item.rsplit_once("::").map_or(item, |(function, _)| function));
        let mut options = Options::default();
        for entry in site.entries {
            // The compiler has checked every entry.
            let _ = options.add(*entry, &origin, &[]);
        }
        let refers = site.policy.is_some() && site.entries.is_empty();
        Self {
            site,
            path,
            origin,
            vouches: options.vouches(),
            options: (!refers).then_some(options),
            implementor: None,
        }
    }

    /// It inherits the attribute's options, since as its own they would outrank what a file says of the function.
    pub fn of_implementor(site: &'static Site, implementor: Implementor) -> Self {
        Self { options: Some(Options::default()), implementor: Some(implementor), ..Self::new(site) }
    }

    pub fn id(&self) -> FunctionId {
        (self.site.id(), self.implementor.as_ref().map(|implementor| implementor.name))
    }

    /// The policy that the attribute names, if it does.
    pub fn named_policy(&self) -> Option<&'static str> {
        self.site.policy
    }

    pub fn can_retry(&self) -> bool {
        self.site.abilities.retry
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
        const TIMEOUT: Key = Group::Policy.key("timeout");
        if let Some(set) = own.get(TIMEOUT).filter(|set| set.value != Value::Flag(false))
            && !abilities.cut_short
            && self.options.is_some()
        {
            const REASON: &str = "it blocks, and cannot be cut short. Make it async, with `resilience::spawn_blocking`";
            refuse(Group::Policy, Some(TIMEOUT), &set.origin, REASON);
        } else if !abilities.reject {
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
        let not_idempotent = self.options.as_ref().filter(|own| own.is_unsafe());
        let mut restricted =
            not_idempotent.map(|own| own.select(able, |key| Key::IDEMPOTENT.contains(&key))).unwrap_or_default();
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
