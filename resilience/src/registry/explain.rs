//! Each effective value, and where it came from.

use std::fmt;

use super::layer::StateId;
use super::model::Model;
use super::{Registry, RegistryState};
use crate::options::{Group, Key, Options, Origin};

/// The effective options of a policy or a state. It displays as one line for each.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Explanation {
    /// The options that apply.
    pub options: Vec<Explained>,
}

/// One effective option.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Explained {
    /// Its full name, such as `retry.max`.
    pub option: String,
    /// Its value as a file would spell it, such as `3`, `"250ms"`, or `false` if it is off.
    pub value: String,
    /// The source that decided it.
    pub origin: Origin,
}

impl Registry {
    /// Explains the policy of this name with its states, or else the states of this name.
    ///
    /// ```
    /// use resilience::{Origin, Policy, Retry};
    ///
    /// Policy::builder("orders.fetch").retry(Retry::new().max(5)).build()?;
    /// let explanation = resilience::registry().explain("orders.fetch").unwrap();
    /// assert_eq!(explanation.get("retry.max").unwrap().value, "5");
    /// assert_eq!(explanation.get("retry.delay").unwrap().origin, Origin::BuiltIn);
    /// # Ok::<(), resilience::Error>(())
    /// ```
    pub fn explain(&self, name: &str) -> Option<Explanation> {
        let RegistryState { model, live, .. } = &*self.state();
        live.orphan_settings(name).cloned().or_else(|| model.explain(name))
    }
}

impl Model {
    pub fn explain(&self, name: &str) -> Option<Explanation> {
        let mut explanation = Explanation { options: Vec::new() };
        if let Some(resolved) = self.policy(name) {
            explanation.extend(&resolved.filled(self.defaults()));
            for used in &resolved.uses {
                let (option, value) = (Key::name_of(used.state.kind).to_string(), format!("{:?}", used.state.name));
                explanation.options.push(Explained { option, value, origin: used.origin.clone() });
                explanation.extend(&self.state(&used.state));
            }
        } else {
            let states = Group::STATES.map(|kind| StateId { kind, name: name.into() });
            states
                .iter()
                .filter(|state| self.has_state(state))
                .for_each(|state| explanation.extend(&self.state(state)));
        }
        (!explanation.options.is_empty()).then_some(explanation)
    }
}

impl Explanation {
    /// The option of this full name.
    pub fn get(&self, option: &str) -> Option<&Explained> {
        self.options.iter().find(|explained| explained.option == option)
    }

    fn extend(&mut self, options: &Options) {
        self.options.extend(options.iter().map(|(key, setting)| Explained {
            option: key.to_string(),
            value: setting.value.to_string(),
            origin: setting.origin.clone(),
        }));
    }
}

impl fmt::Display for Explanation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.options
            .iter()
            .try_for_each(|Explained { option, value, origin }| writeln!(f, "{option} = {value}  # {origin}"))
    }
}
