//! From a file to text, and from text to a tree, within limits.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::Path;

use serde::Deserialize;
use toml_parser::lexer::TokenKind;

use super::tree::Tree;

const MAX_BYTES: usize = 16_000_000;
const TOO_LARGE: &str = "it is larger than the limit of 16 MB";

#[derive(Clone, Copy)]
pub(super) enum Format {
    Toml,
    Yaml,
    Json,
}

impl Format {
    pub fn of(path: &Path) -> Result<Self, String> {
        match path.extension().unwrap_or_default().to_ascii_lowercase().to_str() {
            Some("toml") => Ok(Self::Toml),
            Some("yaml" | "yml") => Ok(Self::Yaml),
            Some("json" | "jsonc") => Ok(Self::Json),
            _ => Err("its name must end in .toml, .yaml, .yml or .json, which says how to read it".to_owned()),
        }
    }

    /// Errors give a line's number but not its text, which in a larger settings file may be a secret.
    pub fn parse(self, text: &str) -> Result<Tree, String> {
        if text.len() > MAX_BYTES {
            return Err(TOO_LARGE.to_owned());
        }
        let text = text.trim_start_matches('\u{feff}');
        match self {
            Self::Toml => parse_toml(text),
            Self::Yaml => serde_saphyr::from_str_with_options(text, yaml_options(text.len()))
                .map_err(|error| error.render_with_formatter(&serde_saphyr::UserMessageFormatter)),
            Self::Json => parse_json(text).map_err(|error| error.to_string()),
        }
    }
}

pub(super) fn read(path: &Path) -> Result<String, String> {
    let unreadable = |error: io::Error| format!("it cannot be read: {error}");
    // Opening a pipe could wait for ever.
    if !fs::metadata(path).map_err(unreadable)?.is_file() {
        return Err("it is not a regular file".to_owned());
    }
    let mut bytes = Vec::new();
    File::open(path).and_then(|file| file.take(MAX_BYTES as u64 + 1).read_to_end(&mut bytes)).map_err(unreadable)?;
    if bytes.len() > MAX_BYTES {
        return Err(TOO_LARGE.to_owned());
    }
    match encoding_rs::UTF_8.decode(&bytes) {
        (text, _, false) => Ok(text.into_owned()),
        (text, encoding, true) => {
            let line = line_at(&text, text.find(char::REPLACEMENT_CHARACTER).unwrap_or(0));
            Err(format!("line {line} is not valid {}: save the file as UTF-8", encoding.name()))
        }
    }
}

fn line_at(text: &str, offset: usize) -> usize {
    1 + text.bytes().take(offset).filter(|byte| *byte == b'\n').count()
}

fn parse_toml(text: &str) -> Result<Tree, String> {
    // The parser bounds dotted keys and inline tables each alone, but their product can overflow its stack.
    const MAX_INLINE_TABLES: usize = 8;
    let mut depth = 0_usize;
    for token in toml_parser::Source::new(text).lex() {
        depth += usize::from(token.kind() == TokenKind::LeftCurlyBracket);
        depth = depth.saturating_sub(usize::from(token.kind() == TokenKind::RightCurlyBracket));
        if depth > MAX_INLINE_TABLES {
            let line = line_at(text, token.span().start());
            return Err(format!("more than {MAX_INLINE_TABLES} inline tables are nested or unclosed at line {line}"));
        }
    }
    toml::from_str(text).map_err(|error| match error.span() {
        Some(span) => format!("{} at line {}", error.message(), line_at(text, span.start)),
        None => error.message().to_owned(),
    })
}

/// The size limit bounds what is written out. What aliases repeat is bounded in proportion to it, so that a small file
/// is refused in little time.
fn yaml_options(bytes: usize) -> serde_saphyr::Options {
    let repeats = (20_000 + 8 * bytes).min(1_000_000);
    serde_saphyr::options! {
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
    }
}

/// With comments and trailing commas, as editors allow in settings files.
fn parse_json(text: &str) -> serde_json_lenient::Result<Tree> {
    let parser = || serde_json_lenient::Deserializer::from_str(text);
    if parser().end().is_ok() {
        return Ok(Tree::Null);
    }
    let mut parser = parser();
    let tree = Tree::deserialize(&mut parser)?;
    parser.end().map(|()| tree)
}
