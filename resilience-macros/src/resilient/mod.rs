//! `#[resilient]`: parse the options and the function, validate them, and expand to a loop that drives the engine.

mod arguments;
mod expand;
mod function;
mod options;
mod site;

use proc_macro2::TokenStream;

use function::Function;
use options::Options;

/// After an error the function is left as it was, so that its callers show no errors of their own.
pub fn expand(options: TokenStream, item: TokenStream) -> TokenStream {
    let expansion = syn::parse2::<Options>(options).and_then(|options| {
        options.validate()?;
        expand::expand(options, syn::parse2::<Function>(item.clone())?)
    });
    expansion.unwrap_or_else(|error| error.into_compile_error().into_iter().chain(item).collect())
}
