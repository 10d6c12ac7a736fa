//! Small tools for tokens that are not parsed.

use proc_macro2::{Group, Ident, Span, TokenStream, TokenTree};
use quote::{ToTokens, quote};
use syn::Path;

/// Whether the tokens may name the variable or type parameter `ident`, be it inside a format string. It errs towards yes.
pub fn mentions(tokens: &TokenStream, ident: &Ident) -> bool {
    fn search(tokens: TokenStream, name: &str) -> bool {
        let mut dots = 0;
        tokens.into_iter().any(|token| {
            let is_member = dots == 1;
            dots = if matches!(&token, TokenTree::Punct(punct) if punct.as_char() == '.') { dots + 1 } else { 0 };
            match token {
                TokenTree::Group(group) => search(group.stream(), name),
                TokenTree::Ident(other) => !is_member && other.to_string().trim_start_matches("r#") == name,
                TokenTree::Literal(literal) => {
                    let text = literal.to_string();
                    let mut placeholders = text.split('{').skip(1).filter_map(|rest| rest.split('}').next());
                    placeholders
                        .any(|inside| inside.split(|c: char| c != '_' && !c.is_alphanumeric()).any(|word| word == name))
                }
                TokenTree::Punct(_) => false,
            }
        })
    }
    search(tokens.clone(), ident.to_string().trim_start_matches("r#"))
}

/// A name for a variable of ours, which the user's code cannot see.
pub fn hidden(name: &str) -> Ident {
    Ident::new(&format!("__{name}"), Span::mixed_site())
}

/// A span for code of ours whose errors should point at `span`. Lints still know it for a macro's.
pub fn blame(span: Span) -> Span {
    Span::mixed_site().located_at(span)
}

/// The spans of the first and the last token.
pub fn ends(tokens: &impl ToTokens) -> (Span, Span) {
    let mut spans = tokens.to_token_stream().into_iter().map(|token| token.span());
    let first = spans.next().unwrap_or_else(Span::call_site);
    (first, spans.last().unwrap_or(first))
}

/// The group with other contents.
pub fn regroup(group: &Group, contents: TokenStream) -> TokenTree {
    let mut new = Group::new(group.delimiter(), contents);
    new.set_span(group.span());
    new.into()
}

/// The module through which generated code names everything, shown as being at `span`.
pub fn private(krate: Option<&Path>, span: Span) -> TokenStream {
    let path = krate.map_or_else(|| quote!(::resilience::__private), |krate| quote!(#krate::__private));
    path.into_iter()
        .map(|mut token| {
            token.set_span(token.span().located_at(span));
            token
        })
        .collect()
}
