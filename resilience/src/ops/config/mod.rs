//! Policies from files and the environment, changed while the program runs.
//!
//! Text becomes a `Tree`, whatever its format; the `reader` checks that against the option table into a `Layer`; and
//! the registry takes the layer whole or not at all.

mod environment;
mod foreign;
mod format;
mod limits;
mod pascal_case;
pub(crate) mod reader;
mod schema;
mod toml;
pub(crate) mod tree;
mod watch;
mod yaml;

use std::ffi::OsStr;
use std::path::Path;
use std::sync::Arc;

use format::Format;
use tree::Tree;
pub use watch::Watcher;

use crate::base::error::Error;
use crate::options::{Options, Origin};
use crate::registry::{Layer, Loaded, Registry};

/// Checked settings from a file, ready to be [applied](Registry::apply). Needs the `config` feature.
///
/// ```
/// use resilience::{Config, Registry};
///
/// let config = Config::from_toml(
///     r#"
///     [circuits.orders]
///     failure_ratio = 0.25
///
///     [policies."orders.fetch"]
///     circuit = "orders"
///     retry = { max = 5 }
///     timeout = "2s"
///     "#,
/// )?;
/// let registry = Registry::new();
/// registry.apply(config)?;
/// assert!(registry.policy("orders.fetch").is_some());
/// # Ok::<(), resilience::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use = "a configuration does nothing until it is applied"]
pub struct Config {
    /// What messages call it.
    source: Arc<str>,
    loaded: Loaded,
}

impl Config {
    /// Reads a file whose name ends in `.toml`, `.yaml`, `.yml`, `.json` or `.jsonc`.
    ///
    /// # Errors
    ///
    /// If the file cannot be read, is larger than 16 MB, holds too much or has mistakes. The first 50 are given, each
    /// with its line or key path.
    pub fn from_path(path: impl AsRef<Path>) -> Result<Self, Error> {
        let path = path.as_ref();
        Self::from_file(&path.to_string_lossy(), path, &format::read(path))
    }

    /// Reads TOML.
    ///
    /// # Errors
    ///
    /// As for [`from_path`](Self::from_path).
    pub fn from_toml(text: &str) -> Result<Self, Error> {
        Self::from_text("the TOML text", Ok(Format::Toml), text)
    }

    /// Reads YAML.
    ///
    /// # Errors
    ///
    /// As for [`from_path`](Self::from_path).
    pub fn from_yaml(text: &str) -> Result<Self, Error> {
        Self::from_text("the YAML text", Ok(Format::Yaml), text)
    }

    /// Reads JSON, which may have comments and trailing commas.
    ///
    /// # Errors
    ///
    /// As for [`from_path`](Self::from_path).
    pub fn from_json(text: &str) -> Result<Self, Error> {
        Self::from_text("the JSON text", Ok(Format::Json), text)
    }

    /// Adds the overrides in the process's environment. A variable's name is `RESILIENCE` and the option's key path,
    /// joined by two underscores. In an entry's name, case is ignored and one underscore stands for any punctuation.
    ///
    /// ```text
    /// RESILIENCE__POLICIES__ORDERS_FETCH__RETRY__MAX=5
    /// RESILIENCE__BULKHEADS__DB__CONCURRENCY=40
    /// ```
    ///
    /// # Errors
    ///
    /// If a variable with that prefix names no option, or has a bad value.
    pub fn with_env(self) -> Result<Self, Error> {
        self.with_vars(std::env::vars_os())
    }

    /// As [`with_env`](Self::with_env), from a list of variables and their values.
    ///
    /// ```
    /// let config = resilience::Config::default().with_vars([("RESILIENCE__DEFAULTS__TIMEOUT", "2s")])?;
    /// # Ok::<(), resilience::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// As for [`with_env`](Self::with_env).
    pub fn with_vars<K: AsRef<OsStr>, V: AsRef<OsStr>>(
        mut self,
        variables: impl IntoIterator<Item = (K, V)>,
    ) -> Result<Self, Error> {
        environment::read(&mut self.loaded.environment, variables).map(|()| self)
    }

    /// The JSON Schema of a file in any of the formats, for editors.
    pub fn json_schema() -> String {
        schema::generate()
    }

    fn from_file(source: &str, path: &Path, content: &Result<String, String>) -> Result<Self, Error> {
        match content {
            Ok(text) => Self::from_text(source, Format::of(path), text),
            Err(problem) => Self::from_tree(source, Format::of(path).and(Err(problem.clone()))),
        }
    }

    fn from_text(source: &str, format: Result<Format, String>, text: &str) -> Result<Self, Error> {
        let tree = format.and_then(|format| format.parse(text));
        Self::from_tree(source, tree).map_err(|error| foreign::advise(error, text))
    }

    fn from_tree(source: &str, tree: Result<Tree, String>) -> Result<Self, Error> {
        let mut tree = tree.map_err(|problem| Error::new(format!("{source}: {problem}")))?;
        let (origin, mut file) = (Origin::File(source.into()), Layer::default());
        let mut pascal_case = Options::default();
        if let Tree::Table(sections) = &mut tree
            && let Some(section) = sections.remove(pascal_case::SECTION)
        {
            pascal_case = pascal_case::read(&section, &origin)?;
            // The rest of a larger settings file is not ours to judge.
            sections.retain(|word, tree| reader::is_section(word, tree));
        }
        reader::read(&mut file, &tree, &origin)?;
        let (defaults, conflicts) = Options::merge([&file.defaults, &pascal_case].into_iter());
        Error::unless_empty(conflicts.iter().map(ToString::to_string))?;
        Ok(Self { source: source.into(), loaded: Loaded { file: Layer { defaults, ..file }, ..Loaded::default() } })
    }
}

/// No settings. Applying it takes back the last file.
impl Default for Config {
    fn default() -> Self {
        Self { source: "the empty configuration".into(), loaded: Loaded::default() }
    }
}

impl Registry {
    /// Replaces the previous configuration, whole. Parameters change and state does not: circuits, permits, waiters,
    /// tokens and handles carry on, and no call waits for it. Each changed value is logged.
    ///
    /// # Errors
    ///
    /// If the settings contradict each other or the code, or give a function more than its attribute allows. Nothing
    /// changes then.
    pub fn apply(&self, config: Config) -> Result<(), Error> {
        self.reload(&config.source, Ok(config.loaded), None)
    }
}
