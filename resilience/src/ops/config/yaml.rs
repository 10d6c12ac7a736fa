//! From YAML to a tree. What the text has the parser repeat is bounded in proportion to its size, so that a small file
//! is refused in little time.

use foldhash::HashMap;
use serde_saphyr::granit_parser::{Event, Parser};

use super::limits::{MAX_BYTES, MAX_DEPTH, MAX_TABLES, Size};
use super::tree::Tree;

pub(super) fn parse(text: &str) -> Result<Tree, String> {
    let repeats = (20_000 + 8 * text.len()).min(1_000_000);
    check_limits(text, repeats)?;
    let options = serde_saphyr::options! {
        with_snippet: false,
        // Or else a circuit called `no` or `y` would be a flag.
        strict_booleans: true,
        non_finite_float_policy: serde_saphyr::NonFiniteFloatPolicy::PassThrough,
        alias_limits: serde_saphyr::alias_limits! { max_total_replayed_events: repeats },
        budget: serde_saphyr::budget! {
            max_events: MAX_BYTES,
            max_nodes: MAX_BYTES,
            max_aliases: MAX_BYTES,
            max_anchors: MAX_BYTES,
            max_merge_keys: MAX_BYTES,
            enforce_alias_anchor_ratio: false,
        },
    };
    serde_saphyr::from_str_with_options(text, options)
        .map_err(|error| error.render_with_formatter(&serde_saphyr::UserMessageFormatter))
}

/// What an item is to the table or the list that holds it.
#[derive(Clone, Copy, PartialEq)]
enum Role {
    Key,
    Value,
    Item,
    /// The value of `<<`.
    Merged,
    /// An item of a list that is merged.
    MergedItem,
}

/// A table or a list that has begun.
struct Open {
    next: Role,
    /// How often the parser copies what it holds.
    copies: usize,
    anchor: usize,
    items_before: usize,
}

/// Mistakes of syntax and nesting are left to the parser.
fn check_limits(text: &str, max_copied: usize) -> Result<(), String> {
    let mut items =
        Items { size: Size::new(MAX_TABLES), open: Vec::new(), anchored: HashMap::default(), all: 0, copied: 0 };
    for (event, span) in Parser::new_from_str(text).map_while(Result::ok) {
        let line = span.start.line();
        items.count(&event).map_err(|problem| format!("{problem} at line {line}"))?;
        if items.copied > max_copied {
            let cause = "merges with `<<`, or keys that are lists or tables,";
            return Err(format!("{cause} repeat more than the limit of {max_copied} items at line {line}"));
        }
        if items.open.len() > 2 * MAX_DEPTH {
            break;
        }
    }
    Ok(())
}

/// The parser copies a merged value, or a key that is not text, once for each such that it lies in. Its own budget
/// does not count that, so this does.
struct Items {
    size: Size,
    open: Vec<Open>,
    /// The number of items under each anchor.
    anchored: HashMap<usize, usize>,
    all: usize,
    copied: usize,
}

impl Items {
    fn count(&mut self, event: &Event<'_>) -> Result<(), String> {
        match event {
            Event::Scalar { value, .. } => {
                let (role, _) = self.add(1, value == "<<");
                if role != Role::Key {
                    self.size.add_value()?;
                }
            }
            // As a key, it may stand for `<<`.
            Event::Alias { anchor_id, .. } => _ = self.add(self.anchored.get(anchor_id).copied().unwrap_or(1), true),
            Event::MappingStart { anchor_id, .. } => self.begin(*anchor_id, false)?,
            Event::SequenceStart { anchor_id, .. } => self.begin(*anchor_id, true)?,
            Event::MappingEnd { .. } | Event::SequenceEnd { .. } => {
                self.anchored.extend(self.open.pop().map(|ended| (ended.anchor, self.all - ended.items_before)));
            }
            _ => {}
        }
        Ok(())
    }

    /// Fills the next place with so many items. Returns its role, and how often it is copied.
    fn add(&mut self, items: usize, may_be_merge_key: bool) -> (Role, usize) {
        let Some(parent) = self.open.last_mut() else { return (Role::Item, 0) };
        let (role, copies) = (parent.next, parent.copies + usize::from(parent.next == Role::Merged));
        parent.next = match role {
            Role::Key if may_be_merge_key => Role::Merged,
            Role::Key => Role::Value,
            Role::Value | Role::Merged => Role::Key,
            Role::Item | Role::MergedItem => role,
        };
        self.all = self.all.saturating_add(items);
        self.copied = self.copied.saturating_add(items.saturating_mul(copies));
        (role, copies)
    }

    fn begin(&mut self, anchor: usize, is_list: bool) -> Result<(), String> {
        let items_before = self.all;
        let (role, copies) = self.add(1, false);
        let next = match role {
            _ if !is_list => Role::Key,
            Role::Merged | Role::MergedItem => Role::MergedItem,
            _ => Role::Item,
        };
        let is_copied_again = role == Role::Key || (is_list && role == Role::MergedItem);
        self.open.push(Open { next, copies: copies + usize::from(is_copied_again), anchor, items_before });
        self.size.add_table()
    }
}
