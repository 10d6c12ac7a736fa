//! What is written between the attribute's parentheses. Only the options that are code are known here; the rest are
//! forwarded to the option table, which checks them when the constants are evaluated.

use proc_macro2::{Ident, Span, TokenStream};
use quote::ToTokens;
use syn::ext::IdentExt;
use syn::parse::{Parse, ParseStream};
use syn::{Error, Expr, Lit, Path, Result, Token, parenthesized, token};

/// `word`, `word = value` or `word(inner = value)`.
pub struct Entry {
    pub word: Ident,
    pub inner: Option<Ident>,
    pub value: Option<Expr>,
}

#[derive(Default)]
pub struct Options {
    pub entries: Vec<Entry>,
    pub policy: Option<Expr>,
    pub krate: Option<Path>,
    pub key: Option<TokenStream>,
    pub cost: Option<TokenStream>,
    pub priority: Option<TokenStream>,
    pub classify: Option<TokenStream>,
    pub on_reject: Option<TokenStream>,
    pub on_retry: Option<TokenStream>,
    pub fallback: Option<TokenStream>,
    /// Every word at the top level.
    words: Vec<Ident>,
}

impl Parse for Options {
    fn parse(input: ParseStream<'_>) -> Result<Self> {
        let mut options = Self::default();
        options.words = parse_list(input, |word, input| {
            let value = |example: &str| {
                let hint = || Error::new(word.span(), format!("`{word}` needs a value, as in `{word} = {example}`"));
                parse_value(word, input)?.ok_or_else(hint)
            };
            let code = |example| value(example).map(|value| Some(value.into_token_stream()));
            match word.to_string().as_str() {
                "policy" => options.policy = Some(value("\"payments\"")?),
                "crate" => options.krate = Some(parse_crate(value("my_crate::resilience")?)?),
                "key" => options.key = code("tenant")?,
                "cost" => options.cost = code("items.len() as u32")?,
                "priority" => options.priority = code("Priority::High")?,
                "classify" => options.classify = code("|result| Verdict::transient()")?,
                "on_reject" => options.on_reject = code("MyError::Unavailable")?,
                "on_retry" => options.on_retry = code("|error, retry| warn!(%error, retry.attempt)")?,
                "fallback" => options.fallback = code("|_| cached(id)")?,
                _ if input.peek(token::Paren) => options.parse_group(word, input)?,
                _ => options.entries.push(Entry { word: word.clone(), inner: None, value: parse_value(word, input)? }),
            }
            Ok(())
        })?;
        Ok(options)
    }
}

/// Parses items that each begin with a different word, and returns the words.
fn parse_list(
    input: ParseStream<'_>,
    mut item: impl FnMut(&Ident, ParseStream<'_>) -> Result<()>,
) -> Result<Vec<Ident>> {
    let mut words = Vec::new();
    while !input.is_empty() {
        let expected = |error: Error| Error::new(error.span(), "expected an option, written as `name = value`");
        let word = input.call(Ident::parse_any).map_err(expected)?;
        if words.contains(&word) {
            return Err(Error::new(word.span(), format!("`{word}` is given twice: keep one of them")));
        }
        item(&word, input)?;
        if !input.is_empty() && input.parse::<Option<Token![,]>>()?.is_none() {
            return Err(input.error("expected `,` between options, each written as `name = value`"));
        }
        words.push(word);
    }
    Ok(words)
}

fn parse_value(word: &Ident, input: ParseStream<'_>) -> Result<Option<Expr>> {
    let Some(equals) = input.parse::<Option<Token![=]>>()? else { return Ok(None) };
    if input.is_empty() || input.peek(Token![,]) {
        return Err(Error::new(equals.span, format!("`{word}` needs a value after `=`")));
    }
    input.parse().map(Some)
}

fn parse_crate(value: Expr) -> Result<Path> {
    let message = "`crate` takes a path without quotes, as in `crate = my_crate::resilience`";
    syn::parse2(value.to_token_stream()).map_err(|_| Error::new_spanned(value, message))
}

impl Options {
    fn parse_group(&mut self, word: &Ident, input: ParseStream<'_>) -> Result<()> {
        let content;
        parenthesized!(content in input);
        let inner_words = parse_list(&content, |inner, input| {
            let value = parse_value(inner, input)?;
            self.entries.push(Entry { word: word.clone(), inner: Some(inner.clone()), value });
            Ok(())
        })?;
        if inner_words.is_empty() {
            self.entries.push(Entry { word: word.clone(), inner: None, value: None });
        }
        Ok(())
    }

    pub fn validate(&self) -> Result<()> {
        if self.entries.is_empty() && self.policy.is_none() && self.fallback.is_none() {
            let message =
                "`#[resilient]` needs a policy to apply, as in `#[resilient(circuit, retry, timeout = \"2s\")]`";
            return Err(Error::new(Span::call_site(), message));
        }
        if let Some(Expr::Lit(literal)) = &self.policy
            && !matches!(&literal.lit, Lit::Str(name) if !name.value().is_empty())
        {
            return Err(Error::new_spanned(literal, "`policy` must be a name, as in `policy = \"payments\"`"));
        }
        if let Some(word) = self.word("on_retry").filter(|_| !self.can_retry() && !self.can_hedge()) {
            return Err(Error::new(word.span(), "`on_retry` would never run: add `retry` or `hedge`"));
        }
        Ok(())
    }

    pub fn validate_for_blocking(&self) -> Result<()> {
        let Some(word) = self.word("timeout").or(self.word("hedge")) else { return Ok(()) };
        let message = format!(
            "`{word}` needs an `async fn`, since blocking code cannot be cut short: make this one, and run its body in \
             `resilience::spawn_blocking`"
        );
        Err(Error::new(word.span(), message))
    }

    fn word(&self, word: &str) -> Option<&Ident> {
        self.words.iter().find(|given| *given == word)
    }

    /// Whether the policy is defined elsewhere, in whole or in part, and so may retry or reject.
    fn is_open_ended(&self) -> bool {
        (self.policy.is_some() && self.entries.is_empty()) || self.word("extends").is_some()
    }

    pub fn can_hedge(&self) -> bool {
        self.word("hedge").is_some()
    }

    pub fn can_retry(&self) -> bool {
        !self.can_hedge() && (self.word("retry").is_some() || self.is_open_ended())
    }

    pub fn can_reject(&self) -> bool {
        const REJECTING: [&str; 7] = ["circuit", "bulkhead", "rate_limit", "timeout", "deadline", "chaos", "on_reject"];
        self.is_open_ended() || REJECTING.iter().any(|word| self.word(word).is_some())
    }

    /// The options that are expressions over the function's arguments.
    pub fn expressions(&mut self) -> impl Iterator<Item = &mut TokenStream> {
        let Self { key, cost, priority, classify, on_reject, on_retry, fallback, .. } = self;
        [key, cost, priority, classify, on_reject, on_retry, fallback].into_iter().flatten()
    }

    /// Those of them that run after the body.
    pub fn after_body(&self) -> TokenStream {
        [&self.classify, &self.on_reject, &self.on_retry, &self.fallback].into_iter().flatten().cloned().collect()
    }
}
