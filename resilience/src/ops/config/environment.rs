//! Overrides from variables such as `RESILIENCE__POLICIES__ORDERS_FETCH__RETRY__MAX=5`.

use std::ffi::OsStr;

use super::format::Format;
use super::reader;
use super::tree::Tree;
use crate::base::error::Error;
use crate::base::failures::Detail;
use crate::options::Origin;
use crate::registry::{Layer, fold};

const PREFIX: &str = "RESILIENCE__";
const SEPARATOR: &str = "__";

/// The layer's names are [folded](fold).
pub(super) fn read<K: AsRef<OsStr>, V: AsRef<OsStr>>(
    layer: &mut Layer,
    variables: impl IntoIterator<Item = (K, V)>,
) -> Result<(), Error> {
    let mut ours = std::collections::BTreeMap::new();
    let mut problems = Vec::new();
    for (variable, value) in variables {
        let variable = variable.as_ref().to_string_lossy();
        let Some(path) = path_of(&variable) else { continue };
        let origin = Origin::Environment(variable.into());
        let added = match (parse(value.as_ref()), ours.insert(path.clone(), origin.clone())) {
            (_, Some(other)) => Err(Error::new(format!("{origin} sets the same option as {other}"))),
            (Err(problem), None) => Err(Error::new(format!("{origin}: {problem}"))),
            (Ok(value), None) => reader::read(layer, &value.under(path.into_iter()), &origin),
        };
        problems.extend(added.err().iter().flat_map(Error::problems).cloned());
    }
    Error::unless_empty(problems)
}

/// The keys that a variable stands for, if it is one of ours.
fn path_of(variable: &str) -> Option<Vec<String>> {
    let (_, rest) = variable.split_at_checked(PREFIX.len()).filter(|(start, _)| start.eq_ignore_ascii_case(PREFIX))?;
    // No option lies deeper than a section, a name and a group.
    let mut path: Vec<String> = rest.splitn(4, SEPARATOR).map(str::to_lowercase).collect();
    if let [section, name, ..] = path.as_mut_slice()
        && !["defaults", Detail::SECTION].contains(&section.as_str())
    {
        *name = fold(name);
    }
    Some(path)
}

/// YAML reads `5`, `true`, `2s` and `[502, 503]` as they are meant, without quotes.
fn parse(value: &OsStr) -> Result<Tree, String> {
    match Format::Yaml.parse(value.to_str().ok_or("its value is not Unicode")?)? {
        Tree::Null => Err("it is empty: give it a value, or unset it".to_owned()),
        Tree::Table(_) => Err("it holds a table: set each option with a variable of its own".to_owned()),
        value => Ok(value),
    }
}
