//! The `static` that tells the registry about the function, and the constant that checks its options.

use proc_macro2::{Span, TokenStream};
use quote::{ToTokens, quote, quote_spanned};
use syn::spanned::Spanned;
use syn::{Expr, Lit, UnOp};

use super::arguments::Variable;
use super::options::{Entry, Options};
use crate::tokens::{blame, ends, mentions, private};

/// An expression that begins a call.
pub fn begin_call(options: &Options, variables: &[Variable], is_blocking: bool) -> TokenStream {
    let path = private(options.krate.as_ref(), Span::call_site());
    let entries = options.entries.iter().map(|Entry { word, inner, value }| {
        let word = word.to_string();
        let inner = optional(inner.as_ref().map(ToString::to_string), &path);
        let input = match value {
            None => quote!(#path::Input::Flag(true)),
            Some(value) if is_run_time(value, variables) => quote!(#path::Input::Other),
            Some(value) => input(value, options),
        };
        quote!(#path::Entry { word: #word, inner: #inner, input: #input })
    });
    // One call for each entry, so that the call which panics is where the mistake is.
    let checks = options.entries.iter().enumerate().map(|(index, entry)| {
        let first = entry.inner.as_ref().unwrap_or(&entry.word).span();
        let last = entry.value.as_ref().map_or(first, |value| ends(value).1);
        let function = syn::Ident::new("__check", first);
        let arguments = quote_spanned!(last=> (&__FINDING, #index));
        quote!(#function #arguments;)
    });
    let policy = optional(options.policy.as_ref(), &path);
    let (retry, hedge, reject) = (options.can_retry(), options.can_hedge(), options.can_reject());
    let cut_short = !is_blocking;
    quote!({
        const __ENTRIES: &[#path::Entry<'static>] = &[#(#entries),*];
        const _: () = {
            use #path::check_entry as __check;
            const __FINDING: #path::Finding = #path::check_attribute(__ENTRIES);
            #(#checks)*
        };
        fn __path() -> &'static ::core::primitive::str {
            #path::type_name_of_val(&__path)
        }
        static __SITE: #path::Site = #path::Site::new(
            __path,
            #policy,
            __ENTRIES,
            #path::Abilities { retry: #retry, hedge: #hedge, reject: #reject, cut_short: #cut_short },
            (::core::file!(), ::core::line!()),
        );
        #path::submit!(&__SITE);
        __SITE.call(#path::type_name_of_val(&|| ()))
    })
}

/// Whether the value is plainly no constant. The table then says what is wrong, which may be a misspelt `fallback`.
fn is_run_time(value: &Expr, variables: &[Variable]) -> bool {
    match value {
        Expr::Group(group) => is_run_time(&group.expr, variables),
        Expr::Closure(_) => true,
        Expr::Path(path) => {
            path.path.segments.last().is_some_and(|last| last.ident.to_string().starts_with(char::is_lowercase))
        }
        Expr::Field(field) => variables.iter().any(|variable| mentions(&field.base.to_token_stream(), &variable.name)),
        Expr::MethodCall(call) => {
            matches!(*call.receiver, Expr::Path(_) | Expr::Field(_)) && is_run_time(&call.receiver, variables)
        }
        _ => false,
    }
}

fn optional(value: Option<impl ToTokens>, path: &TokenStream) -> TokenStream {
    value.map_or_else(|| quote!(#path::None), |value| quote!(#path::Some(#value)))
}

fn input(value: &Expr, options: &Options) -> TokenStream {
    let span = blame(value.span());
    let path = private(options.krate.as_ref(), span);
    match value {
        Expr::Group(group) => input(&group.expr, options),
        Expr::Lit(literal) => literal_input(&literal.lit, 1, &path),
        Expr::Unary(unary) if let (UnOp::Neg(_), Expr::Lit(literal)) = (&unary.op, &*unary.expr) => {
            literal_input(&literal.lit, -1, &path)
        }
        Expr::Array(array) if matches!(array.elems.first(), Some(Expr::Lit(first)) if matches!(first.lit, Lit::Str(_))) =>
        {
            quote!(#path::Input::Words(&#array))
        }
        Expr::Array(array) => quote!(#path::Input::Wholes(&#array)),
        _ => quote_spanned!(span=> { use #path::NoInput as _; #path::constant(&(#value)).input() }),
    }
}

fn literal_input(literal: &Lit, sign: i64, path: &TokenStream) -> TokenStream {
    // `5s` is a number with the suffix `s`.
    let is_plain = ["", "u32", "f64"].contains(&literal.suffix());
    match literal {
        Lit::Bool(flag) => quote!(#path::Input::Flag(#flag)),
        Lit::Int(whole) if is_plain && let Ok(whole) = whole.base10_parse::<i64>().map(|whole| sign * whole) => {
            quote!(#path::Input::Whole(#whole))
        }
        Lit::Float(number)
            if is_plain && let Some(number) = number.base10_parse::<f64>().ok().filter(|n| n.is_finite()) =>
        {
            let number = sign as f64 * number;
            quote!(#path::Input::Number(#number))
        }
        Lit::Str(text) => {
            let duration = humantime::parse_duration(&text.value()).ok().map(|duration| {
                let (seconds, nanos) = (duration.as_secs(), duration.subsec_nanos());
                quote!(#path::Duration::new(#seconds, #nanos))
            });
            let duration = optional(duration, path);
            quote!(#path::Input::Text(#text, #duration))
        }
        _ => quote!(#path::Input::Other),
    }
}
