//! The macros of the `resilience` crate, which re-exports them. They parse and forward, and hold no policy logic.

#![forbid(unsafe_code)]

mod classify;
mod resilient;
mod tokens;

use proc_macro::TokenStream;

#[doc = include_str!("resilient.md")]
#[proc_macro_attribute]
pub fn resilient(options: TokenStream, item: TokenStream) -> TokenStream {
    resilient::expand(options.into(), item.into()).into()
}

/// Derives `Classify` from `#[classify(transient | permanent | fatal | conflict)]` on variants or on the type.
///
/// An unmarked variant is judged by the error that it wraps, else by the type's mark, else is transient. The wrapped
/// error is the field with `#[source]` or `#[from]`, the field named `source`, or the only field; if its type is generic
/// it must be `Classify`. A type without type parameters keeps its verdicts inside `anyhow::Error` and `Box<dyn Error>`.
/// For an error that is raised before anything is sent, add `not_sent`: `#[classify(permanent, not_sent)]`.
/// `#[classify(crate = path)]` says where `resilience` is, if it is renamed or re-exported.
#[proc_macro_derive(Classify, attributes(classify))]
pub fn derive_classify(item: TokenStream) -> TokenStream {
    classify::expand(&syn::parse_macro_input!(item)).into()
}
