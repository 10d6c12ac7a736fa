//! A set of checked options that remembers where each came from, and how sets combine.

use std::fmt;
use std::sync::Arc;

use litemap::LiteMap;

use super::check::{Entry, Outline};
use super::input::Input;
use super::mistake::Mistake;
use super::spec::{Group, Initial, Key};
use super::value::{FromValue, Value};

/// Where a value came from. A later variant overrides an earlier one.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Origin {
    /// The built-in default.
    BuiltIn,
    /// The `defaults` of this file.
    Defaults(Arc<str>),
    /// An attribute or a builder.
    Code {
        /// The source file.
        file: &'static str,
        /// The line in it.
        line: u32,
    },
    /// A named entry: the file, and the entry's key path.
    File(Arc<str>),
    /// This environment variable.
    Environment(Arc<str>),
    /// An operator's override.
    Override,
}

impl Origin {
    /// Whether the two are the same layer, so that neither overrides the other.
    fn ties_with(&self, other: &Self) -> bool {
        std::mem::discriminant(self) == std::mem::discriminant(other)
    }

    pub(crate) fn is_code(&self) -> bool {
        matches!(self, Self::Code { .. })
    }
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::BuiltIn => f.write_str("the built-in default"),
            Self::Defaults(place) | Self::File(place) => f.write_str(place),
            Self::Code { file, line } => write!(f, "{file}:{line}"),
            Self::Environment(variable) => write!(f, "the environment variable {variable:.400}"),
            Self::Override => f.write_str("an operator's override"),
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Setting {
    pub value: Value,
    pub origin: Origin,
}

impl fmt::Display for Setting {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} from {}", self.value, self.origin)
    }
}

/// Two values for one option, of which neither overrides the other.
#[derive(Clone)]
pub(crate) struct Conflict {
    pub key: Key,
    pub held: Setting,
    pub other: Setting,
}

impl fmt::Display for Conflict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "`{}` is {}, but {}", self.key, self.held, self.other)
    }
}

/// Options that do not fit together, and where they came from.
pub(crate) struct Contradiction {
    pub mistake: Mistake<'static>,
    pub origins: Vec<Origin>,
    pub text: String,
}

/// Some groups, and values for some of their options.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Options {
    groups: LiteMap<Group, Origin>,
    settings: LiteMap<Key, Setting>,
}

impl Options {
    /// The `idempotent` of the retry or of the hedge, which never come together.
    pub fn idempotent(&self) -> Option<(Key, &Setting)> {
        Key::IDEMPOTENT.into_iter().find_map(|key| Some((key, self.get(key)?)))
    }

    /// Whether it says `idempotent = false`.
    pub fn is_unsafe(&self) -> bool {
        self.idempotent().is_some_and(|(_, setting)| setting.value == Value::Flag(false))
    }

    /// Whether code says `idempotent = true`. Ask one attribute's or builder's own set: a merged one has others' words.
    pub fn vouches(&self) -> bool {
        self.idempotent().is_some_and(|(_, setting)| setting.value == Value::Flag(true) && setting.origin.is_code())
    }

    /// Checks and adds what a user wrote. `also` is as for [`Mistake::message`].
    pub fn add(&mut self, entry: Entry<'_>, origin: &Origin, also: &[&'static str]) -> Result<(), String> {
        let (group, rows) = entry.check().map_err(|mistake| {
            let message = mistake.message(also);
            let given = match (mistake, entry.input) {
                (Mistake::OutOfRange(key), Input::Group(_, _, rows)) => rows[key.row],
                (Mistake::OutOfRange(_) | Mistake::NotAValue(_), input) => Some(input),
                _ => None,
            };
            format!("{}{}", message.as_str(), given.map(quote).unwrap_or_default())
        })?;
        self.groups.insert(group, origin.clone());
        for (key, input) in group.keys().zip(rows) {
            if let Some(input) = input {
                self.settings
                    .insert(key, Setting { value: Value::new(key.spec().kind, input), origin: origin.clone() });
            }
        }
        Ok(())
    }

    /// Notes where a group was asked for that has no word of its own.
    #[cfg(feature = "config")]
    pub fn add_group(&mut self, group: Group, origin: &Origin) {
        self.groups.insert(group, origin.clone());
    }

    /// Where the group was asked for, if it was.
    pub fn group(&self, group: Group) -> Option<&Origin> {
        self.groups.get(&group)
    }

    pub fn has(&self, group: Group) -> bool {
        self.groups.contains_key(&group)
    }

    pub fn get(&self, key: Key) -> Option<&Setting> {
        self.settings.get(&key)
    }

    pub fn value(&self, key: Key) -> Option<&Value> {
        self.get(key).map(|setting| &setting.value)
    }

    pub fn text(&self, key: Key) -> Option<&str> {
        self.value(key)?.text()
    }

    pub fn iter(&self) -> impl Iterator<Item = (Key, &Setting)> {
        self.settings.iter().map(|(key, setting)| (*key, setting))
    }

    /// Where the groups and the values came from.
    pub fn origins(&self) -> impl Iterator<Item = &Origin> {
        self.groups.values().chain(self.settings.values().map(|setting| &setting.origin))
    }

    pub fn is_empty(&self) -> bool {
        self.settings.is_empty()
    }

    /// Equal for two sets that say the same with the same precedence, wherever they say it.
    pub fn fingerprint(&self) -> String {
        let layer = |setting: &Setting| std::mem::discriminant(&setting.origin);
        self.iter().map(|(key, setting)| format!("{key}={}@{:?};", setting.value, layer(setting))).collect()
    }

    /// The typed value, once defaults are filled in.
    pub(super) fn read<T: FromValue>(&self, key: Key) -> T {
        T::from_value(self.value(key)).expect("a setting that is not an `Option` has a default of its type")
    }

    /// The groups and the options that pass their tests.
    pub fn select(&self, groups: impl Fn(Group) -> bool, keys: impl Fn(Key) -> bool) -> Self {
        let settings = self.iter().filter(|(key, _)| groups(key.group) && keys(*key));
        let chosen = self.groups.iter().filter(|(group, _)| groups(**group));
        Self {
            groups: tight(chosen.map(|(group, origin)| (*group, origin.clone()))),
            settings: tight(settings.map(|(key, setting)| (key, setting.clone()))),
        }
    }

    /// Combines sets by precedence. Where the deciding layer disagrees with itself, the first place in it holds, and
    /// the conflict is returned.
    pub fn merge<'a>(sets: impl Iterator<Item = &'a Self> + Clone) -> (Self, Vec<Conflict>) {
        fn beats(challenger: &Origin, holder: &Origin) -> bool {
            if challenger.ties_with(holder) { challenger < holder } else { challenger > holder }
        }
        let mut merged = Self::default();
        for set in sets.clone() {
            for (group, origin) in &set.groups {
                merged.groups.entry(*group).or_insert_with(|| origin.clone());
            }
            for (key, setting) in set.iter() {
                if merged.get(key).is_none_or(|held| beats(&setting.origin, &held.origin)) {
                    merged.settings.insert(key, setting.clone());
                }
            }
        }
        let conflicts = sets.flat_map(Self::iter).filter_map(|(key, setting)| {
            let held = merged.get(key)?;
            (held.origin.ties_with(&setting.origin) && held.value != setting.value).then(|| Conflict {
                key,
                held: held.clone(),
                other: setting.clone(),
            })
        });
        let conflicts = conflicts.collect();
        (merged, conflicts)
    }

    /// Takes from `base` the groups and values that this set lacks.
    pub fn inherit(&mut self, base: &Self) {
        for (group, origin) in &base.groups {
            self.groups.entry(*group).or_insert_with(|| origin.clone());
        }
        for (key, setting) in base.iter() {
            self.settings.entry(key).or_insert_with(|| setting.clone());
        }
    }

    /// Gives each unset option of `group` its value in `defaults`, or else the built-in one.
    pub fn fill(&mut self, group: Group, defaults: &Self) {
        for key in group.keys() {
            if self.settings.contains_key(&key) {
                continue;
            }
            let built_in = || match key.spec().default {
                Initial::Is(input) | Initial::On(input) => Some(Value::new(key.spec().kind, input)),
                Initial::Off => Some(Value::Flag(false)),
                Initial::Derived(derive) => derive(self),
                Initial::Unset | Initial::Auto | Initial::Required => None,
            };
            let setting = defaults.get(key).cloned();
            if let Some(setting) = setting.or_else(|| Some(Setting { value: built_in()?, origin: Origin::BuiltIn })) {
                self.settings.insert(key, setting);
            }
        }
    }

    /// Why the options do not fit together, if they don't.
    pub fn contradiction(&self) -> Option<Contradiction> {
        let mut outline = Outline::EMPTY;
        self.groups.keys().for_each(|group| outline.add_group(*group));
        for (key, setting) in self.iter() {
            outline.add(key, FromValue::from_value(Some(&setting.value)));
        }
        let mistake = outline.mistake()?;
        let value = |key| self.get(key).map(|setting| (setting.origin.clone(), setting.to_string()));
        let group = |group| self.group(group).map(|origin| (origin.clone(), origin.to_string()));
        let causes = match mistake {
            Mistake::Exceeds { lower, upper, .. } => vec![value(lower)?, value(upper)?],
            Mistake::Missing(key) => vec![group(key.group)?],
            _ => vec![group(Group::Hedge)?, group(Group::Retry)?],
        };
        let (origins, places): (Vec<Origin>, Vec<String>) = causes.into_iter().unzip();
        let text = format!("{} ({})", mistake.message(&[]).as_str(), places.join("; "));
        Some(Contradiction { mistake, origins, text })
    }
}

/// A map with no spare room, since each policy keeps several.
fn tight<K, V>(sorted: impl Iterator<Item = (K, V)>) -> LiteMap<K, V> {
    LiteMap::from_sorted_store_unchecked(Box::<[_]>::from_iter(sorted).into_vec())
}

/// The end of a message about a bad value.
fn quote(input: Input<'_>) -> String {
    let given = match input {
        Input::Whole(whole) => whole.to_string(),
        Input::Number(number) => format!("{number:?}"),
        Input::Flag(flag) => flag.to_string(),
        Input::Text(text, _) => format!("{text:?}"),
        Input::Duration(duration) => format!("{duration:?}"),
        Input::Wholes(wholes) => format!("{wholes:?}"),
        Input::Words(words) => format!("{words:?}"),
        Input::Group(..) | Input::Other => return String::new(),
    };
    format!(", but is {given:.80}")
}
