//! From a file to text, and from text to a tree, within limits.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::Path;

use serde::Deserialize;

use super::limits::{MAX_BYTES, TOO_LARGE};
use super::tree::Tree;
use super::{toml, yaml};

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
            Self::Toml => toml::parse(text),
            Self::Yaml => yaml::parse(text),
            Self::Json => parse_json(text).map_err(|error| format!("{error}{}", lookalike_hint(text, error.line()))),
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

pub(super) fn line_at(text: &str, offset: usize) -> usize {
    1 + text.bytes().take(offset).filter(|byte| *byte == b'\n').count()
}

/// The end of a message about bad syntax, where the line looks right because it was pasted from a page or a chat.
pub(super) fn lookalike_hint(text: &str, line: usize) -> &'static str {
    let hint = |character: char| match character {
        '‘' | '’' | '“' | '”' => Some(", which has a curly quote: type a straight one"),
        _ if character.is_whitespace() && !character.is_ascii() => {
            Some(", which has a no-break or other unusual space: type a plain one")
        }
        _ => None,
    };
    text.lines().nth(line.saturating_sub(1)).and_then(|line| line.chars().find_map(hint)).unwrap_or_default()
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
