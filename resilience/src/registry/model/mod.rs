//! Everything that is written about policies, and what it comes to. It touches nothing that calls use.
//!
//! A change to one policy is worked out again only for that policy, those that extend it and their states, so that
//! building many policies takes time in proportion to their number.

#[cfg(feature = "config")]
mod layers;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::agreement::Agreement;
use super::layer::{Layer, StateId, fold, key_path, section};
use super::problem::{Defect, Problem, ProblemKind, Subject};
use super::resolved_policy::{ResolvedPolicy, Sources};
use super::site::{Function, Implementor, Site};
use super::state_definitions::{StateDefinitions, states_of};
use crate::base::failures::Detail;
use crate::options::{Conflict, Group, Key, Options, Origin};

/// The longest chain of `extends`.
const MAX_ANCESTORS: usize = 32;

type Name = Arc<str>;

#[derive(Clone, Default)]
struct Written {
    /// By policy, in order of place.
    functions: BTreeMap<Name, Vec<Arc<Function>>>,
    built: BTreeMap<Name, Arc<Options>>,
    file: Arc<Layer>,
    /// By folded name.
    environment: Arc<Layer>,
    overrides: Arc<Layer>,
    /// The policies of the file that the program has asked for.
    fetched: BTreeSet<Name>,
}

#[derive(Default)]
pub(super) struct Model {
    written: Written,
    /// The file's, under the environment's and the overrides'.
    defaults: Options,
    /// One for each policy that something defines.
    policies: BTreeMap<Name, Box<ResolvedPolicy>>,
    /// The parent in force, and the one that the code names.
    parents: BTreeMap<Name, BTreeSet<Name>>,
    children: BTreeMap<Name, BTreeSet<Name>>,
    states: StateDefinitions,
}

/// The names that a change bears on.
#[derive(Default)]
pub(super) struct Touched {
    pub policies: BTreeSet<Name>,
    pub states: BTreeSet<StateId>,
}

impl Written {
    /// What is said about a state outside any policy.
    fn entries(&self, state: &StateId) -> [Option<&Options>; 3] {
        let variables = Some(&self.environment.states).filter(|states| !states.is_empty());
        let variables = variables.and_then(|states| states.get(&state.folded()));
        [self.file.states.get(state), variables, self.overrides.states.get(state)]
    }

    fn functions(&self, name: &str) -> &[Arc<Function>] {
        self.functions.get(name).map_or(&[], Vec::as_slice)
    }

    /// `None` if nothing defines the policy.
    fn sources<'a>(&'a self, name: &'a Name) -> Option<Sources<'a>> {
        let functions = self.functions(name);
        let mut sets: Vec<&Options> = self.code(name).chain(self.file.policies.get(name)).collect();
        // A variable or an override changes a policy, but does not keep one alive.
        (!sets.is_empty()).then(|| {
            let variables = Some(&self.environment.policies).filter(|policies| !policies.is_empty());
            sets.extend(variables.and_then(|policies| policies.get(&*fold(name))));
            sets.extend(self.overrides.policies.get(name));
            Sources { name, sets, functions }
        })
    }

    /// The policy, and the ancestors that the code gives it.
    fn line_in_code(&self, name: &Name) -> Vec<Name> {
        let parent = |name: &Name| self.sources(name)?.parent_in_code();
        std::iter::successors(Some(name.clone()), parent).take(MAX_ANCESTORS + 1).collect()
    }

    /// Who in that line says `idempotent = false`, going by the code alone.
    fn not_idempotent_in_code(&self, line: &[Name]) -> Option<String> {
        let mut line = line.iter().filter_map(|name| self.sources(name));
        line.find(|sources| sources.idempotent_in_code().next().is_some())?.not_idempotent()
    }

    /// The sets of the attributes and of the builder.
    fn code(&self, name: &str) -> impl Iterator<Item = &Options> {
        let functions = self.functions(name).iter().filter_map(|function| function.options.as_ref());
        functions.chain(self.built.get(name).map(Arc::as_ref))
    }

    /// Why following `extends` from this policy does not end, if it does not.
    fn endless_ancestry(&self, name: &Name) -> Option<Defect> {
        let mut line = vec![name.clone()];
        while let Some((parent, origin)) = self.sources(&line[line.len() - 1]).and_then(|sources| sources.parent()) {
            let cycle = line.contains(&parent);
            line.push(parent);
            let outcome = if cycle {
                format!("a cycle: {}", line.join(" → "))
            } else if line.len() > MAX_ANCESTORS + 1 {
                format!("a chain of more than {MAX_ANCESTORS} policies")
            } else {
                continue;
            };
            let text = format!("`extends` from {origin} makes {outcome}");
            return Some(Defect { kind: ProblemKind::EndlessAncestry(origin), text });
        }
        None
    }
}

impl Model {
    pub fn add_functions(&mut self, mut sites: Vec<&'static Site>) -> Touched {
        sites.sort_by_key(|site| site.place());
        let mut names = BTreeSet::new();
        for function in sites.into_iter().map(Function::new) {
            // Functions in two blocks of one scope can have the same path, yet they are not one policy.
            let is_free = |name: &String| self.functions(name).iter().all(|other| other.named_policy().is_some());
            let mut paths =
                std::iter::once(function.path.clone()).chain((2..).map(|n| format!("{}#{n}", function.path)));
            let name: Name =
                function.named_policy().map_or_else(|| paths.find(is_free).unwrap_or_default().into(), Name::from);
            self.written.functions.entry(name.clone()).or_default().push(Arc::new(function));
            names.insert(name);
        }
        self.refresh(names)
    }

    pub fn add_implementor(&mut self, site: &'static Site, implementor: Implementor) -> Touched {
        let name = Name::from(implementor.policy());
        let function = Function::of_implementor(site, implementor);
        self.written.functions.entry(name.clone()).or_default().push(Arc::new(function));
        self.refresh(BTreeSet::from([name]))
    }

    /// Sets or removes the builder's definition, and returns the previous one.
    pub fn set_built(&mut self, name: &str, built: Option<Arc<Options>>) -> (Option<Arc<Options>>, Touched) {
        let name = Name::from(name);
        let previous = match built {
            Some(built) => self.written.built.insert(name.clone(), built),
            None => self.written.built.remove(&name),
        };
        (previous, self.refresh(BTreeSet::from([name])))
    }

    pub fn everything(&self) -> Touched {
        let Written { functions, built, file, .. } = &self.written;
        Touched {
            policies: functions.keys().chain(built.keys()).chain(file.policies.keys()).cloned().collect(),
            states: self.states.states().chain(file.states.keys()).cloned().collect(),
        }
    }

    fn refresh(&mut self, names: BTreeSet<Name>) -> Touched {
        let policies = closure(names, |name| self.children.get(name).into_iter().flatten());
        let (mut states, mut redefined) = (BTreeSet::new(), BTreeSet::new());
        let mut touch = |resolved: &ResolvedPolicy| {
            states.extend(states_of(resolved).cloned());
            redefined.extend(resolved.definitions.iter().map(|(state, _)| state.clone()));
        };
        for name in &policies {
            for parent in self.parents.remove(name).unwrap_or_default() {
                if self.children.get_mut(&parent).is_some_and(|children| children.remove(name) && children.is_empty()) {
                    self.children.remove(&parent);
                }
            }
            if let Some(resolved) = self.policies.remove(name) {
                self.states.remove(name, &resolved);
                touch(&resolved);
            }
        }
        for name in &policies {
            self.resolve(name);
            self.policy(name).into_iter().for_each(&mut touch);
        }
        // One more user of a state changes nothing for those that start from it.
        states.extend(closure(redefined, |state| self.states.heirs(state)));
        Touched { policies, states }
    }

    /// Resolves a policy, after its ancestors.
    fn resolve(&mut self, name: &Name) {
        if self.policies.contains_key(name) {
            return;
        }
        let Some(sources) = self.written.sources(name) else { return };
        let parent = sources.parent();
        for parent in parent.iter().map(|(parent, _)| parent.clone()).chain(sources.parent_in_code()) {
            self.parents.entry(name.clone()).or_default().insert(parent.clone());
            self.children.entry(parent).or_default().insert(name.clone());
        }
        let endless = parent.as_ref().and_then(|_| self.written.endless_ancestry(name));
        if let (Some((parent, _)), None) = (&parent, &endless) {
            self.resolve(parent);
        }

        let Some(sources) = self.written.sources(name) else { return };
        let base = parent.as_ref().filter(|_| endless.is_none()).and_then(|(parent, _)| self.policy(parent));
        let mut resolved = ResolvedPolicy::new(&sources, base);
        let line = self.written.line_in_code(name);
        resolved.guard_idempotency(&sources, base, self.written.not_idempotent_in_code(&line));
        let code: Vec<&Options> = line.iter().flat_map(|name| self.written.code(name)).collect();
        resolved.agreement = Agreement::new(&code, self.written.built.get(name).map(Arc::as_ref));
        if let (Some((parent, origin)), None) = (parent, base) {
            let blocks = endless.is_some() || !origin.is_code();
            let defect = endless.unwrap_or_else(|| Defect {
                text: format!("`extends` from {origin} names `{parent}`, which nothing defines"),
                kind: ProblemKind::UndefinedParent(parent.clone(), origin),
            });
            resolved.problems.push(defect.of_policy(name, blocks));
            resolved.undefined = Some(parent);
        } else if let Some(contradiction) = resolved.filled(self.defaults()).contradiction() {
            resolved.problems.push(Defect::from(contradiction).of_policy(name, resolved.undefined.is_none()));
        }
        self.states.add(name, &resolved);
        self.policies.insert(name.clone(), Box::new(resolved));
    }

    pub fn defaults(&self) -> &Options {
        &self.defaults
    }

    /// What the environment or else the file says, if either does.
    pub fn switch(&self, detail: Detail) -> Option<bool> {
        [&self.written.environment, &self.written.file].iter().find_map(|layer| Some(layer.switches.get(&detail)?.0))
    }

    pub fn policy(&self, name: &str) -> Option<&ResolvedPolicy> {
        self.policies.get(name).map(Box::as_ref)
    }

    pub fn defined(&self) -> impl Iterator<Item = &str> {
        self.policies.keys().map(|name| &**name)
    }

    pub fn functions(&self, name: &str) -> &[Arc<Function>] {
        self.written.functions(name)
    }

    /// Notes that the program has asked for the policy, and says whether it is defined.
    pub fn mark_used(&mut self, name: &str) -> bool {
        self.written.fetched.extend(self.written.file.policies.get_key_value(name).map(|(name, _)| name.clone()));
        self.policies.contains_key(name)
    }

    /// Whether a policy uses the state, or the file has an entry for it.
    pub fn has_state(&self, state: &StateId) -> bool {
        self.states.is_used(state) || self.written.file.states.contains_key(state)
    }

    /// A state's options, with the defaults filled in.
    pub fn state(&self, state: &StateId) -> Options {
        let own = |state| {
            let entries = self.written.entries(state).into_iter().flatten();
            Options::merge(self.states.merged(state).chain(entries)).0
        };
        let mut options = own(state);
        let bases = std::iter::successors(self.states.base(state), |state| self.states.base(state));
        bases.take(MAX_ANCESTORS).for_each(|base| options.inherit(&own(base)));
        options.fill(state.kind, self.defaults());
        options
    }

    fn conflicts(&self, state: &StateId) -> Vec<Conflict> {
        Options::merge(self.states.definitions(state).chain(self.written.entries(state).into_iter().flatten())).1
    }

    /// The policies that a file moves from a state which their code has tuned to one that nothing defines. That is
    /// allowed, and gives them the defaults, but is more likely a slip in the name.
    #[cfg(feature = "config")]
    pub fn lost_settings(&self) -> Vec<String> {
        let is_defined =
            |state| self.states.definitions(state).chain(self.written.entries(state).into_iter().flatten()).count() > 0;
        let mut warnings = Vec::new();
        for (name, resolved) in &self.policies {
            for super::resolved_policy::Use { state, origin, .. } in
                resolved.uses.iter().filter(|used| !used.origin.is_code())
            {
                let left =
                    resolved.definitions.iter().find(|(defined, _)| defined.kind == state.kind && defined != state);
                warnings.extend(left.filter(|_| !is_defined(state)).map(|(left, _)| {
                    format!("policy `{name}`: {origin} replaces the {left} with the {state}, which nothing defines")
                }));
            }
        }
        warnings
    }

    pub fn problems(&self, touched: &Touched) -> Vec<Problem> {
        let mut problems = Vec::new();
        for name in &touched.policies {
            let Some(resolved) = self.policies.get(name) else {
                problems.extend(self.functions(name).iter().map(|function| {
                    let Function { site, path, origin, .. } = &**function;
                    let text = format!("`{path}` at {origin} refers to the policy `{name}`, which nothing defines");
                    let (subject, kind) = (Subject::Policy(name.clone()), ProblemKind::UndefinedPolicy(site.id()));
                    Problem { subject, kind, text, blocks: false }
                }));
                continue;
            };
            problems.extend(resolved.problems.iter().cloned());
            problems.extend(self.undefined_limit(name).map(|(_, problem)| problem));
        }
        for state in &touched.states {
            let (options, conflicts) = (self.state(state), self.conflicts(state));
            let defects = conflicts.iter().map(Defect::from).chain(options.contradiction().map(Defect::from));
            problems.extend(defects.map(|defect| defect.of_state(state)));
        }
        problems
    }

    /// If the policy refers to a rate limit without a rate: who says so, and the problem.
    fn undefined_limit(&self, name: &Name) -> Option<(&Origin, Problem)> {
        let used = self.policies.get(name)?.used(Group::RateLimit).filter(|used| used.named)?;
        let (state, origin) = (&used.state, &used.origin);
        let defect = || Defect {
            kind: ProblemKind::UndefinedLimit(state.name.clone(), origin.clone()),
            text: format!("{origin} refers to the {state}, which nothing defines"),
        };
        self.state(state).get(Key::RATE).is_none().then(|| (origin, defect().of_policy(name, false)))
    }

    /// The named entries and the variables that nothing uses, which are probably misspelt.
    pub fn unused_entries(&self) -> Vec<String> {
        let Written { functions, built, file, environment, fetched, .. } = &self.written;
        let is_used = |name: &Name| {
            functions.contains_key(name)
                || built.contains_key(name)
                || fetched.contains(name)
                || self.children.contains_key(name)
        };
        let policies = file.policies.keys().filter(|name| !is_used(name)).map(|name| (Group::Policy, name));
        let states = file.states.keys().filter(|state| !self.states.is_used(state)).map(|id| (id.kind, &id.name));
        let entries = policies.chain(states).map(|(kind, name)| key_path(&[section(kind), name]));
        let mut unused: Vec<String> =
            entries.map(|entry| format!("the file has the entry `{entry}`, which nothing uses")).collect();

        let (mut policies, mut states) = (environment.policies.clone(), environment.states.clone());
        self.policies.keys().for_each(|name| drop(policies.remove(&*fold(name))));
        self.states.states().for_each(|state| drop(states.remove(&state.folded())));
        let variables: BTreeSet<&Origin> =
            policies.values().chain(states.values()).flat_map(Options::origins).collect();
        unused.extend(variables.into_iter().map(|variable| format!("{variable} has a name that nothing uses")));
        unused
    }
}

/// The items, and everything that they lead to.
fn closure<'a, T, I>(mut items: BTreeSet<T>, next: impl Fn(&T) -> I) -> BTreeSet<T>
where
    T: Ord + Clone + 'a,
    I: Iterator<Item = &'a T>,
{
    let mut unvisited: Vec<T> = items.iter().cloned().collect();
    while let Some(item) = unvisited.pop() {
        unvisited.extend(next(&item).filter(|found| items.insert((*found).clone())).cloned());
    }
    items
}
