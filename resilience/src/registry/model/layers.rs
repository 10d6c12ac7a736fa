//! The same code under other layers.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::{Model, Touched, Written};
use crate::base::error::Error;
use crate::options::Options;
use crate::registry::layer::{Layer, Loaded};
use crate::registry::problem::Problem;

impl Model {
    /// The model with this file in place of its own, and the references that it newly leaves undefined. `None` if it is
    /// its own.
    pub fn with_file(&self, Loaded { file, environment }: Loaded) -> Result<Option<(Self, Vec<String>)>, Error> {
        let mut written = Written { file: Arc::new(file), environment: Arc::new(environment), ..self.written.clone() };
        if written.layers() == self.layers() {
            return Ok(None);
        }
        written.fetched.retain(|name| written.file.policies.contains_key(name));
        let next = Self::from_written(written);

        let (mut problems, gaps): (Vec<_>, Vec<_>) = next.all_problems().into_iter().partition(|found| found.blocks);
        // A slip in a name must not take a working policy down.
        for name in self.policies.keys().filter(|name| self.undefined_limit(name).is_none()) {
            problems.extend(next.undefined_limit(name).filter(|(origin, _)| !origin.is_code()).map(|(_, found)| found));
        }
        if !problems.is_empty() {
            // What is wrong with the code alone must not keep an operator from changing anything.
            let Written { functions, built, .. } = self.written.clone();
            let code_alone = Self::from_written(Written { functions, built, ..Written::default() });
            Error::unless_empty(code_alone.new_among(problems))?;
        }
        let gaps = if gaps.is_empty() { Vec::new() } else { self.new_among(gaps) };
        Ok(Some((next, gaps)))
    }

    /// The model with these overrides in place of its own, whatever problems that brings.
    pub fn with_overrides(&self, overrides: Layer) -> Self {
        Self::from_written(Written { overrides: Arc::new(overrides), ..self.written.clone() })
    }

    /// The error lists the problems that it has and `other` has not.
    #[cfg(feature = "admin")]
    pub fn is_no_worse_than(&self, other: &Self) -> Result<(), Error> {
        Error::unless_empty(other.new_among(self.all_problems()))
    }

    pub fn layers(&self) -> [&Layer; 3] {
        self.written.layers()
    }

    fn from_written(written: Written) -> Self {
        let (defaults, _) = Options::merge(written.layers().into_iter().map(|layer| &layer.defaults));
        let mut model = Self { written, defaults, ..Self::default() };
        model.refresh(model.everything().policies);
        model
    }

    fn all_problems(&self) -> Vec<Problem> {
        self.problems(&self.everything())
    }

    /// The texts, in order, of those of the problems that this model does not have.
    fn new_among(&self, problems: Vec<Problem>) -> Vec<String> {
        let own = self.all_problems();
        let own: BTreeSet<_> = own.iter().map(Problem::identity).collect();
        let new = problems.into_iter().filter(|problem| !own.contains(&problem.identity()));
        new.map(|problem| problem.text).collect::<BTreeSet<_>>().into_iter().collect()
    }
}

impl Written {
    fn layers(&self) -> [&Layer; 3] {
        [&self.file, &self.environment, &self.overrides]
    }
}

impl Touched {
    pub fn union(mut self, other: Self) -> Self {
        self.policies.extend(other.policies);
        self.states.extend(other.states);
        self
    }
}
