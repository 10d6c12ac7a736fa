//! A parsed document, whatever its format.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::fmt;

use serde::de::{self, Deserialize, DeserializeSeed, Deserializer, MapAccess, SeqAccess, Visitor};

use super::limits::{MAX_DEPTH, MAX_TABLES, Size};
use crate::options::Input;

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Tree {
    Null,
    Flag(bool),
    Whole(i64),
    Number(f64),
    Text(String),
    List(Vec<Tree>),
    Table(Table),
}

pub(crate) type Table = BTreeMap<String, Tree>;

impl Tree {
    /// The document that has only this value, under these keys.
    pub fn under<S: Into<String>>(self, path: impl DoubleEndedIterator<Item = S>) -> Self {
        path.rfold(self, |tree, key| Self::Table(Table::from([(key.into(), tree)])))
    }

    /// A YAML key with nothing under it is an empty table.
    pub fn table(&self) -> Option<&Table> {
        static EMPTY: Table = Table::new();
        match self {
            Self::Table(table) => Some(table),
            Self::Null => Some(&EMPTY),
            _ => None,
        }
    }

    pub fn text(&self) -> Option<&str> {
        if let Self::Text(text) = self { Some(text) } else { None }
    }

    /// Lends the value as an option's input, which borrows its lists.
    pub fn with_input<R>(&self, take: impl FnOnce(Input<'_>) -> R) -> R {
        match self {
            Self::Flag(flag) => take(Input::Flag(*flag)),
            Self::Whole(whole) => take(Input::Whole(*whole)),
            Self::Number(number) => take(Input::Number(*number)),
            Self::Text(text) => take(Input::Text(text, humantime::parse_duration(text).ok())),
            Self::List(items) => {
                let whole = |item: &Self| match *item {
                    Self::Whole(whole) => u16::try_from(whole).ok(),
                    Self::Number(number) => Some(number as u16).filter(|whole| f64::from(*whole) == number),
                    _ => None,
                };
                let wholes: Option<Vec<u16>> = items.iter().map(whole).collect();
                let words: Option<Vec<&str>> = items.iter().map(Self::text).collect();
                take(
                    wholes.as_deref().map(Input::Wholes).or(words.as_deref().map(Input::Words)).unwrap_or(Input::Other),
                )
            }
            Self::Null | Self::Table(_) => take(Input::Other),
        }
    }
}

/// Briefly, for a message.
impl fmt::Display for Tree {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const ITEMS: usize = 12;
        match self {
            Self::Null => f.write_str("empty"),
            Self::Flag(flag) => write!(f, "{flag}"),
            Self::Whole(whole) => write!(f, "{whole}"),
            Self::Number(number) => write!(f, "{number:?}"),
            Self::Text(text) => write!(f, "{:?}", &text[..text.floor_char_boundary(80)]),
            Self::List(items) => {
                let show = |item: &Self| if let Self::List(_) = item { "[…]".to_owned() } else { item.to_string() };
                let shown: Vec<String> = items.iter().take(ITEMS).map(show).collect();
                write!(f, "[{}{}]", shown.join(", "), if items.len() > ITEMS { ", …" } else { "" })
            }
            Self::Table(_) => f.write_str("a table"),
        }
    }
}

impl<'de> Deserialize<'de> for Tree {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        TreeVisitor { depth: 0, size: &Size::new(MAX_TABLES) }.deserialize(deserializer)
    }
}

#[derive(Clone, Copy)]
struct TreeVisitor<'a> {
    depth: usize,
    size: &'a Size,
}

impl<'de> DeserializeSeed<'de> for TreeVisitor<'_> {
    type Value = Tree;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<Tree, D::Error> {
        if self.depth > MAX_DEPTH {
            return Err(de::Error::custom(format!("values are nested more than {MAX_DEPTH} deep")));
        }
        let tree = deserializer.deserialize_any(Self { depth: self.depth + 1, ..self })?;
        let is_table = matches!(tree, Tree::Table(_) | Tree::List(_) | Tree::Null);
        if is_table { self.size.add_table() } else { self.size.add_value() }.map_err(de::Error::custom)?;
        Ok(tree)
    }
}

impl<'de> Visitor<'de> for TreeVisitor<'_> {
    type Value = Tree;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a table, a list, a string, true, false, or a number of at most 64 bits")
    }

    fn visit_unit<E>(self) -> Result<Tree, E> {
        Ok(Tree::Null)
    }

    fn visit_none<E>(self) -> Result<Tree, E> {
        Ok(Tree::Null)
    }

    fn visit_bool<E>(self, flag: bool) -> Result<Tree, E> {
        Ok(Tree::Flag(flag))
    }

    fn visit_i64<E>(self, whole: i64) -> Result<Tree, E> {
        Ok(Tree::Whole(whole))
    }

    fn visit_u64<E>(self, whole: u64) -> Result<Tree, E> {
        Ok(i64::try_from(whole).map_or(Tree::Number(whole as f64), Tree::Whole))
    }

    fn visit_f64<E>(self, number: f64) -> Result<Tree, E> {
        Ok(Tree::Number(number))
    }

    fn visit_str<E>(self, text: &str) -> Result<Tree, E> {
        Ok(Tree::Text(text.to_owned()))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Tree, A::Error> {
        std::iter::from_fn(|| items.next_element_seed(self).transpose()).collect::<Result<_, _>>().map(Tree::List)
    }

    /// JSON's parsers let the last of two equal keys win, which would hide an edit to the first.
    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<Tree, A::Error> {
        let mut table = Table::new();
        while let Some(key) = entries.next_key::<String>()? {
            match table.entry(key) {
                Entry::Vacant(vacant) => vacant.insert(entries.next_value_seed(self)?),
                Entry::Occupied(taken) => {
                    return Err(de::Error::custom(format!("duplicate key `{:.80}`", taken.key())));
                }
            };
        }
        Ok(Tree::Table(table))
    }
}
