//! The same code under other layers.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::{Model, Touched, Written};
use crate::base::error::Error;
use crate::options::Options;
use crate::registry::layer::{Layer, Loaded};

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

        let [mut problems, mut gaps] = next.problem_texts();
        // A slip in a name must not take a working policy down.
        for name in self.policies.keys().filter(|name| self.undefined_limit(name).is_none()) {
            problems.extend(next.undefined_limit(name).filter(|(origin, _)| !origin.is_code()).map(|(_, text)| text));
        }
        if !problems.is_empty() {
            // What is wrong with the code alone must not keep an operator from changing anything.
            let Written { functions, built, .. } = self.written.clone();
            let bare = Self::from_written(Written { functions, built, ..Written::default() });
            bare.problem_texts().iter().flatten().for_each(|text| _ = problems.remove(text));
        }
        Error::unless_empty(problems)?;
        if !gaps.is_empty() {
            self.problem_texts().iter().flatten().for_each(|text| _ = gaps.remove(text));
        }
        Ok(Some((next, gaps.into_iter().collect())))
    }

    /// The model with these overrides in place of its own, whatever problems that brings.
    #[cfg(feature = "admin")]
    pub fn with_overrides(&self, overrides: Layer) -> Self {
        Self::from_written(Written { overrides: Arc::new(overrides), ..self.written.clone() })
    }

    /// The error lists the problems that it has and `other` has not.
    #[cfg(feature = "admin")]
    pub fn is_no_worse_than(&self, other: &Self) -> Result<(), Error> {
        let all = |model: &Self| model.problem_texts().into_iter().flatten().collect::<BTreeSet<String>>();
        Error::unless_empty(all(self).difference(&all(other)).cloned())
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

    /// The problems that block, and the others.
    fn problem_texts(&self) -> [BTreeSet<String>; 2] {
        let mut texts = [BTreeSet::new(), BTreeSet::new()];
        for problem in self.problems(&self.everything()) {
            texts[usize::from(!problem.blocks)].insert(problem.text);
        }
        texts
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
