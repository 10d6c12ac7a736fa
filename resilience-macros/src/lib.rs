//! The macros of the `resilience` crate, which re-exports them. They parse and forward, and hold no policy logic.

#![forbid(unsafe_code)]

mod classify;
mod resilient;
mod tokens;

use proc_macro::TokenStream;

/// Protects an async function that returns a `Result`. Its signature stays as written.
///
/// ```text
/// #[resilient(circuit = "orders", retry(max = 3, backoff = "exp"), bulkhead(concurrency = 100))]
/// async fn fetch_order(id: u64) -> Result<Order, OrderError> { … }
/// ```
///
/// | Option | Form |
/// |---|---|
/// | `circuit`, `bulkhead`, `rate_limit` | bare, `= "name"`, or `(…)` with the options of `Circuit`, `Bulkhead`, `RateLimit` |
/// | `retry`, `hedge` | bare, or `(…)` with the options of `Retry`, `Hedge` |
/// | `timeout`, `deadline` | a duration such as `"250ms"`: for each attempt, and for the whole call |
/// | `policy` | the policy's name, in place of the function's path; alone, it refers to a policy defined elsewhere |
/// | `extends`, `max_keys` | a policy to start from; the bound on the states that `key` creates |
/// | `key`, `cost` | expressions, which may use the arguments: a string, and the tokens that an attempt takes |
/// | `priority` | a `Priority`, which may use the arguments: who goes first in the queues |
/// | `classify` | `fn(&Result<T, E>) -> Verdict`, in place of the error's `Classify` |
/// | `on_reject` | `fn(Rejection) -> E`, in place of `From<Rejection>` |
/// | `on_retry` | `fn(&E, Retrying)`, shown each error that another attempt is to follow; it may use the arguments |
/// | `fallback` | a path or closure from `E` to a future of `Result<T, E>` |
/// | `crate` | the path of `resilience`, if it is renamed or re-exported |
///
/// A value may also be a constant of the builder's type. With `retry`, each attempt starts from the caller's arguments:
/// an owned one that is `Clone` is cloned before each attempt, and any other can only be borrowed by the body.
#[proc_macro_attribute]
pub fn resilient(options: TokenStream, item: TokenStream) -> TokenStream {
    resilient::expand(options.into(), item.into()).into()
}

/// Derives `Classify` from `#[classify(transient | permanent | fatal | conflict)]` on variants or on the type.
///
/// An unmarked variant is judged by the error that it wraps, else by the type's mark, else is transient. The wrapped
/// error is the field with `#[source]` or `#[from]`, the field named `source`, or the only field; if its type is generic
/// it must be `Classify`. A type without type parameters keeps its verdicts inside `anyhow::Error` and `Box<dyn Error>`.
/// `#[classify(crate = path)]` says where `resilience` is, if it is renamed or re-exported.
#[proc_macro_derive(Classify, attributes(classify))]
pub fn derive_classify(item: TokenStream) -> TokenStream {
    classify::expand(&syn::parse_macro_input!(item)).into()
}
