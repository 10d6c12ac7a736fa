//! The error of a policy, a file or a registry that is set up wrongly.

use std::fmt;

/// The most problems that a refusal lists. A file that is something else altogether has one on every line.
pub(crate) const MAX_PROBLEMS: usize = 50;
const AND_MORE: &str = "there are more problems than these";

/// One or more problems with how policies are defined. Each names its cause and its place.
#[derive(Clone, PartialEq, Eq)]
pub struct Error {
    problems: Vec<String>,
}

impl Error {
    pub(crate) fn new(problem: impl Into<String>) -> Self {
        Self { problems: vec![problem.into()] }
    }

    /// Adds a sentence to the first problem, which is always shown.
    #[cfg(feature = "config")]
    pub(crate) fn with_advice(mut self, advice: &str) -> Self {
        if let Some(first) = self.problems.first_mut() {
            *first = format!("{first} ({advice})");
        }
        self
    }

    /// `Ok` if there are no problems. It keeps the first [`MAX_PROBLEMS`].
    pub(crate) fn unless_empty(problems: impl IntoIterator<Item = String>) -> Result<(), Self> {
        let mut problems = problems.into_iter().fuse();
        let mut listed: Vec<String> = problems.by_ref().take(MAX_PROBLEMS).collect();
        listed.extend(problems.next().map(|_| AND_MORE.to_owned()));
        Self::listing_all(listed)
    }

    /// As [`unless_empty`](Self::unless_empty), however many there are.
    pub(crate) fn listing_all(problems: Vec<String>) -> Result<(), Self> {
        if problems.is_empty() { Ok(()) } else { Err(Self { problems }) }
    }

    /// The problems, one sentence each. Only [`Registry::check`](crate::Registry::check) lists more than 50: elsewhere
    /// a last sentence says that there are more.
    pub fn problems(&self) -> &[String] {
        &self.problems
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (more, listed) = match self.problems.as_slice() {
            [problem] => return f.write_str(problem),
            [listed @ .., last] if last == AND_MORE => ("more than ", listed),
            all => ("", all),
        };
        write!(f, "{more}{} problems:", listed.len())?;
        listed.iter().try_for_each(|problem| write!(f, "\n- {problem}"))
    }
}

/// As `Display`, since this is what `unwrap` and a `main` that returns an error print.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl std::error::Error for Error {}
