//! From TOML to a tree. The parser builds the whole document before it shows any of it, so the text is measured first.

use std::hash::BuildHasher;

use foldhash::HashSet;
use foldhash::quality::RandomState;
use toml_parser::Source;
use toml_parser::lexer::{Token, TokenKind};
use toml_parser::parser::{Event, EventKind, RecursionGuard, parse_document};

use super::format::{line_at, lookalike_hint};
use super::limits::{MAX_DEPTH, MAX_TABLES, Size};
use super::tree::Tree;

pub(super) fn parse(text: &str) -> Result<Tree, String> {
    check_limits(text).map_err(|(problem, offset)| format!("{problem} at line {}", line_at(text, offset)))?;
    toml::from_str(text).map_err(|error| match error.span() {
        Some(span) => {
            let line = line_at(text, span.start);
            format!("{} at line {line}{}", error.message(), lookalike_hint(text, line))
        }
        None => error.message().to_owned(),
    })
}

/// A problem, and its offset in the text.
type Excess = (String, usize);

/// Mistakes of syntax are left to the parser.
fn check_limits(text: &str) -> Result<(), Excess> {
    let tokens: Vec<Token> = Source::new(text).lex().collect();
    check_inline_tables(&tokens)?;
    let (mut tables, mut outcome) = (Tables::new(text), Ok(()));
    let mut count = |event: Event| {
        if outcome.is_ok() {
            outcome = tables.count(event).map_err(|problem| (problem, event.span().start()));
        }
    };
    // The parser goes somewhat deeper than a tree may, and this must see all that it does.
    parse_document(&tokens, &mut RecursionGuard::new(&mut count, 2 * MAX_DEPTH as u32), &mut ());
    outcome
}

/// The parser bounds dotted keys and inline tables each alone, but their product can overflow its stack.
fn check_inline_tables(tokens: &[Token]) -> Result<(), Excess> {
    const MAX_INLINE_TABLES: usize = 8;
    let mut depth = 0_usize;
    for token in tokens {
        depth += usize::from(token.kind() == TokenKind::LeftCurlyBracket);
        depth = depth.saturating_sub(usize::from(token.kind() == TokenKind::RightCurlyBracket));
        if depth > MAX_INLINE_TABLES {
            let problem = format!("more than {MAX_INLINE_TABLES} inline tables are nested or unclosed");
            return Err((problem, token.span().start()));
        }
    }
    Ok(())
}

/// Finds the tables that a text makes. Each is known by a hash of its path, since many keys may name the same one.
struct Tables<'a> {
    text: &'a str,
    size: Size,
    hasher: RandomState,
    seen: HashSet<u64>,
    /// Where headers start from. It changes with each `[[header]]`, after which the same header may be a new table.
    root: u64,
    /// The last header's table, then the inline tables and lists that are open.
    open: Vec<u64>,
    /// The keys so far.
    path: u64,
}

impl<'a> Tables<'a> {
    fn new(text: &'a str) -> Self {
        // No settings are denser than `abc.http={}`, so a small file is refused before it takes much memory.
        let size = Size::new((20_000 + text.len() / 6).min(MAX_TABLES));
        Self { text, size, hasher: RandomState::default(), seen: HashSet::default(), root: 0, open: vec![0], path: 0 }
    }

    fn count(&mut self, event: Event) -> Result<(), String> {
        let span = event.span();
        match event.kind() {
            EventKind::StdTableOpen | EventKind::ArrayTableOpen => self.path = self.root,
            EventKind::SimpleKey => {
                self.path = self.hasher.hash_one((self.path, self.text.get(span.start()..span.end())))
            }
            EventKind::KeySep => self.add_table()?,
            EventKind::StdTableClose => {
                self.open = vec![self.path];
                self.add_table()?;
            }
            EventKind::ArrayTableClose => {
                self.add_table()?;
                self.root = self.add_nameless(span.start())?;
                self.open = vec![self.root];
            }
            EventKind::InlineTableOpen | EventKind::ArrayOpen => {
                let table = self.add_nameless(span.start())?;
                self.open.push(table);
            }
            EventKind::InlineTableClose | EventKind::ArrayClose => {
                self.open.pop();
                self.end_value();
            }
            EventKind::Scalar => {
                self.size.add_value()?;
                self.end_value();
            }
            _ => {}
        }
        Ok(())
    }

    fn add_table(&mut self) -> Result<(), String> {
        if self.seen.insert(self.path) { self.size.add_table() } else { Ok(()) }
    }

    /// Adds a table that only its place in the text tells from others.
    fn add_nameless(&mut self, offset: usize) -> Result<u64, String> {
        self.path = self.hasher.hash_one(offset);
        self.size.add_table().map(|()| self.path)
    }

    fn end_value(&mut self) {
        self.path = self.open.last().copied().unwrap_or(self.root);
    }
}
