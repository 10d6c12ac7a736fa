//! From a tree to a layer of checked options. The tree may be a file, a variable or a single override.

use std::sync::Arc;

use super::tree::{Table, Tree};
use crate::base::error::{Error, MAX_PROBLEMS};
use crate::base::failures::Detail;
use crate::options::{Entry, Group, Input, Key, Options, Origin, name_mistake, nearest};
use crate::registry::{Layer, StateId, key_path, section};

/// Adds what the tree says to the layer. A [`File`](Origin::File) is narrowed to each entry's place in it.
pub(crate) fn read(layer: &mut Layer, tree: &Tree, source: &Origin) -> Result<(), Error> {
    let mut reader = Reader::new(source);
    reader.each(&[], tree, |reader, word, tree| reader.section(layer, word, tree));
    reader.finish()
}

/// Whether an entry at the top of a larger settings file is ours. Such a file may have a `telemetry` of its own.
pub(super) fn is_section(word: &str, tree: &Tree) -> bool {
    let is_switch = |name: &String| Detail::ALL.iter().any(|detail| detail.name() == name);
    match word {
        Detail::SECTION => tree.table().is_some_and(|table| table.keys().all(is_switch)),
        _ => sections().contains(&word),
    }
}

/// What has named entries: policies, and each kind of state.
pub(crate) const NAMED: [Group; 4] = [Group::Policy, Group::Circuit, Group::Bulkhead, Group::RateLimit];

fn sections() -> Vec<&'static str> {
    ["defaults"].into_iter().chain(NAMED.map(section)).chain([Detail::SECTION]).collect()
}

/// Walks a tree, and collects its problems with their places.
pub(super) struct Reader<'a> {
    source: &'a Origin,
    problems: Vec<String>,
}

impl<'a> Reader<'a> {
    pub fn new(source: &'a Origin) -> Self {
        Self { source, problems: Vec::new() }
    }

    pub fn finish(self) -> Result<(), Error> {
        Error::unless_empty(self.problems)
    }

    /// A variable's or an override's path is in its name already.
    fn place(&self, path: &[&str]) -> String {
        match self.source {
            Origin::File(file) if !path.is_empty() => format!("{file}: {}", key_path(path)),
            source => source.to_string(),
        }
    }

    /// The origin of the values under `path`. `in_file` says which kind they are, if they are in a file.
    pub fn origin(&self, path: &[&str], in_file: fn(Arc<str>) -> Origin) -> Origin {
        if let Origin::File(_) = self.source { in_file(self.place(path).into()) } else { self.source.clone() }
    }

    pub fn complain(&mut self, path: &[&str], problem: &str) {
        self.problems.push(format!("{}: {problem}", self.place(path)));
    }

    /// Complains that the last key of `path` is none of the `known` ones.
    pub fn unknown(&mut self, path: &[&str], what: &str, known: &[&str]) {
        let word = path.last().copied().unwrap_or_default();
        let advice = match nearest(word, known) {
            Some(near) => format!("did you mean `{near}`?"),
            None => format!("expected one of `{}`", known.join("`, `")),
        };
        self.complain(path, &format!("unknown {what} `{:.64}`: {advice}", word.escape_debug().to_string()));
    }

    /// Visits the entries of what must be a table, until there are more problems than an error lists.
    pub fn each(&mut self, path: &[&str], tree: &Tree, mut visit: impl FnMut(&mut Self, &str, &Tree)) {
        let Some(table) = tree.table() else {
            // What is at the top may be any file's whole text.
            let found = if path.is_empty() { String::new() } else { format!(", but found {tree}") };
            return self.complain(path, &format!("expected a table of keys and values{found}"));
        };
        for (key, value) in table {
            if self.problems.len() <= MAX_PROBLEMS {
                visit(self, key, value);
            }
        }
    }

    fn section(&mut self, layer: &mut Layer, word: &str, tree: &Tree) {
        if let Some(kind) = NAMED.into_iter().find(|kind| section(*kind) == word) {
            self.each(&[word], tree, |reader, name, tree| reader.entry(layer, kind, name, tree));
        } else if word == "defaults" {
            let origin = self.origin(&[word], Origin::Defaults);
            self.policy(&mut layer.defaults, &[word], tree, &origin);
            for (key, _) in layer.defaults.iter().filter(|(key, _)| key.is_name() || *key == Key::EXTENDS) {
                self.complain(&[word], &format!("`{key}` cannot have a default: set it in a policy"));
            }
        } else if word == Detail::SECTION {
            self.each(&[word], tree, |reader, name, value| reader.switch(layer, name, value));
        } else if word != "$schema" {
            self.unknown(&[word], "section", &sections());
        }
    }

    fn switch(&mut self, layer: &mut Layer, name: &str, value: &Tree) {
        let path = [Detail::SECTION, name];
        match (Detail::ALL.into_iter().find(|detail| detail.name() == name), value) {
            (None, _) => self.unknown(&path, "option", &Detail::ALL.map(Detail::name)),
            (Some(detail), Tree::Flag(on)) => {
                _ = layer.switches.insert(detail, (*on, self.origin(&path, Origin::File)))
            }
            (Some(_), _) => self.complain(&path, &format!("`{name}` must be true or false, but is {value}")),
        }
    }

    fn entry(&mut self, layer: &mut Layer, kind: Group, name: &str, tree: &Tree) {
        let path = [section(kind), name];
        if let Some(mistake) = name_mistake(name) {
            return self.complain(&path, mistake);
        }
        let origin = self.origin(&path, Origin::File);
        if kind == Group::Policy {
            let options = layer.policies.entry(name.into()).or_default();
            if tree.table().is_some_and(Table::is_empty) {
                options.add_group(Group::Policy, &origin);
            }
            return self.policy(options, &path, tree, &origin);
        }
        let options = layer.states.entry(StateId { kind, name: name.into() }).or_default();
        self.group(options, &path, kind, tree, &origin);
        if options.get(Key::name_of(kind)).is_some() {
            self.complain(&path, "the entry's key is its name: remove `name`");
        }
    }

    fn policy(&mut self, options: &mut Options, path: &[&str], tree: &Tree, origin: &Origin) {
        self.each(path, tree, |reader, word, value| {
            let path = [path, &[word]].concat();
            match (Group::named(word), value.table()) {
                (Some(group), Some(_)) => reader.group(options, &path, group, value, origin),
                _ => reader.option(options, &path, Group::Policy, value, origin),
            }
        });
    }

    fn group(&mut self, options: &mut Options, path: &[&str], group: Group, tree: &Tree, origin: &Origin) {
        match add(options, Group::Policy, group.name(), &Tree::Flag(true), origin) {
            Ok(()) => self.each(path, tree, |reader, word, value| {
                reader.option(options, &[path, &[word]].concat(), group, value, origin);
            }),
            Err(problem) => self.complain(path, &problem),
        }
    }

    /// The option is the last key of `path`.
    fn option(&mut self, options: &mut Options, path: &[&str], group: Group, value: &Tree, origin: &Origin) {
        let word = path.last().copied().unwrap_or_default();
        let Err(problem) = add(options, group, word, value, origin) else { return };
        let dotted = match (path, self.source) {
            ([section, name, _], Origin::File(_)) if *section != "defaults" && !is_option(group, word) => {
                rest_of_name(group, word, value).map(|rest| key_path(&[section, &format!("{name}.{rest}")]))
            }
            _ => None,
        };
        match dotted {
            Some(quoted) => self.complain(path, &format!("a name with a dot is one key, so quote it: [{quoted}]")),
            None => self.complain(path, &problem),
        }
    }
}

/// Checks and adds one value, with the builder's words for what is wrong.
pub(super) fn add(
    options: &mut Options,
    group: Group,
    word: &str,
    value: &Tree,
    origin: &Origin,
) -> Result<(), String> {
    let size =
        value.text().filter(|_| group.find(word) == Some(SIZE)).and_then(|text| parse_size::parse_size(text).ok());
    let size = size.map(|bytes| Tree::Whole(bytes.try_into().unwrap_or(i64::MAX)));
    let known = is_option(group, word);
    let (word, inner) = if group == Group::Policy { (word, None) } else { (group.name(), Some(word)) };
    size.as_ref().unwrap_or(value).with_input(|input| {
        options.add(Entry { word, inner, input }, origin, &[]).map_err(|problem| match input {
            Input::Other if known => format!("{problem}, but is {value}"),
            _ => problem,
        })
    })
}

/// The option that may be written with a unit, such as `"64KiB"`.
pub(super) const SIZE: Key = Group::Http.key("replay_limit");

fn is_option(group: Group, word: &str) -> bool {
    group.find(word).is_some() || (group == Group::Policy && Group::named(word).is_some())
}

/// Where tables nest until they hold an entry's options, as `[policies.orders.fetch]` makes them: their keys, dotted.
fn rest_of_name(kind: Group, word: &str, value: &Tree) -> Option<String> {
    let Tree::Table(table) = value else { return None };
    if table.keys().any(|key| is_option(kind, key)) {
        return Some(word.to_owned());
    }
    // An empty table is a name too, unless it looks like a slip for a group.
    if table.is_empty() && nearest(word, &Group::ALL.map(Group::name)).is_none() {
        return Some(word.to_owned());
    }
    table.iter().find_map(|(key, value)| rest_of_name(kind, key, value)).map(|rest| format!("{word}.{rest}"))
}
