//! The function's new body. With `retry` it is, in outline:
//!
//! ```text
//! let mut call = SITE.call();
//! let ended = loop {
//!     // Take spares of the owned arguments.
//!     let outcome = call.attempt(pin!(async { body })).await;
//!     // Put the spares in their place.
//!     if let Some(ended) = call.settle(outcome, classify, on_reject) { break ended }
//! };
//! ended.result // Or the fallback's.
//! ```
//!
//! The body is inline and not a closure, since no closure can both lend `&mut` arguments and stay `Send`. `settle` is
//! synchronous, so the result never lives across an await, and the body is pinned in place, so it is stored once.

use proc_macro2::{Span, TokenStream};
use quote::{quote, quote_spanned};
use syn::spanned::Spanned;
use syn::visit_mut::{self, VisitMut};
use syn::{Result, Type};

use super::arguments::{Replay, Variable, variables};
use super::function::{Function, rename_self};
use super::options::Options;
use super::site::begin_call;
use crate::tokens::{blame, hidden, mentions, private};

pub fn expand(mut options: Options, mut function: Function) -> Result<TokenStream> {
    let variables = variables(&function);
    if let Some(renamed) = variables.first().filter(|first| function.rebindings.is_some() && first.name == "__self") {
        options.expressions().for_each(|code| *code = rename_self(code.clone(), &renamed.name));
    }
    let expansion = Expansion { options: &options, output: function.output.span() };
    let (rebind, attempts) = if options.can_hedge() {
        expansion.hedged(&mut function, &variables)?
    } else {
        expansion.in_turn(&mut function, &variables)
    };
    let (begin, end, ended) = (expansion.begin(), expansion.end(), hidden("ended"));
    Ok(function.with_body(quote!(#rebind let #ended = { #begin #attempts }; #end)))
}

struct Expansion<'a> {
    options: &'a Options,
    /// The return type, at which errors about it point.
    output: Span,
}

impl Expansion<'_> {
    fn path(&self, span: Span) -> TokenStream {
        private(self.options.krate.as_ref(), span)
    }

    fn begin(&self) -> TokenStream {
        let (call, site) = (hidden("call"), begin_call(self.options));
        let key = self.options.key.iter().map(|key| {
            let span = blame(key.span());
            let path = self.path(span);
            quote_spanned!(span=> #call.set_key(#path::key(&(#key)));)
        });
        let cost = self.options.cost.iter();
        let fallback = self.options.fallback.as_ref().map(|_| quote!(#call.set_fallback();));
        quote! {
            #[allow(unused_mut)]
            let mut #call = #site;
            #(#key)*
            #(#call.set_cost(#cost);)*
            #fallback
        }
    }

    /// One attempt at a time: in a loop with `retry`, and otherwise once. The first part is code for before the call.
    fn in_turn(&self, function: &mut Function, variables: &[Variable]) -> (TokenStream, TokenStream) {
        let (retries, after_body) = (self.options.can_retry(), self.options.after_body());
        let used: Vec<bool> = variables.iter().map(|variable| mentions(&function.body, &variable.name)).collect();
        let kept: Vec<bool> =
            variables.iter().map(|variable| retries || mentions(&after_body, &variable.name)).collect();
        let mut replay = Replay::default();
        let mut capture = TokenStream::new();
        if retries || kept.contains(&true) {
            for (index, variable) in variables.iter().enumerate().filter(|(index, _)| used[*index] && kept[*index]) {
                variable.keep(index, function, self.options.krate.as_ref(), &mut replay);
            }
        } else {
            // The block takes the arguments, last first, which is the order in which it will drop them. One that is
            // not used is left alone, for the compiler to warn about.
            capture = quote!(move);
            let taken = variables.iter().zip(used).filter(|(v, used)| *used || v.name.to_string().starts_with('_'));
            replay.in_body.extend(taken.rev().map(|(variable, _)| variable.capture()));
        }

        let Replay { before_call, before_scope, before_attempt, in_body, after_attempt, after_scope } = replay;
        let [call, outcome, ended] = ["call", "outcome", "ended"].map(hidden);
        let (path, body) = (self.path(Span::call_site()), self.body(function, &capture, &in_body));
        let attempt = quote! {
            #before_scope
            let #outcome = {
                #before_attempt
                let #outcome = #call.attempt(#path::pin!(#body)).await;
                #after_attempt
                #outcome
            };
            #after_scope
        };
        let (classify, reject) = (self.classify(), self.reject());
        if retries {
            let settle = quote!(#call.settle(#outcome, #classify, #reject));
            (before_call, quote!(loop { #attempt if let #path::Some(#ended) = #settle { break #ended; } }))
        } else {
            (before_call, quote!(#attempt #call.settle_last(#outcome, #classify, #reject)))
        }
    }

    /// Attempts that may overlap, which only a closure can make.
    fn hedged(&self, function: &mut Function, variables: &[Variable]) -> Result<(TokenStream, TokenStream)> {
        let mut replay = Replay::default();
        for variable in variables {
            if mentions(&function.body, &variable.name) {
                variable.share(function, self.options.krate.as_ref(), &mut replay)?;
            }
        }
        let call = hidden("call");
        let (body, classify, reject) =
            (self.body(function, &quote!(), &replay.in_body), self.classify(), self.reject());
        Ok((replay.before_call, quote!(#call.run(|| #body, #classify, #reject).await)))
    }

    /// The user's block as a future. A `return` that is never taken gives it its type, for `?` and for coercions.
    fn body(&self, function: &Function, capture: &TokenStream, prelude: &TokenStream) -> TokenStream {
        let mut output = function.output.clone();
        EraseImplTrait.visit_type_mut(&mut output);
        let (path, body) = (self.path(Span::call_site()), &function.body);
        quote!(async #capture {
            #prelude
            if false {
                return #path::never::<#output>();
            }
            { #body }
        })
    }

    fn classify(&self) -> TokenStream {
        let span = blame(self.output);
        let (path, [result, error]) = (self.path(span), ["result", "error"].map(|name| syn::Ident::new(name, span)));
        self.options.classify.clone().unwrap_or_else(|| {
            quote_spanned! {span=>
                |#result| #path::judge_result(#result, |#error| {
                    use #path::probes::*;
                    (&&&&&&#path::Probe::of(#error)).judge().verdict(#error)
                })
            }
        })
    }

    fn reject(&self) -> TokenStream {
        let span = blame(self.output);
        let path = self.path(span);
        match &self.options.on_reject {
            Some(on_reject) => on_reject.clone(),
            None if self.options.can_reject() => quote_spanned!(span=> #path::from_rejection),
            None => quote!(#path::never_rejected),
        }
    }

    fn end(&self) -> TokenStream {
        let [ended, result, error] = ["ended", "result", "error"].map(hidden);
        let Some(fallback) = &self.options.fallback else { return quote!(#ended.result) };
        let span = blame(fallback.span());
        let path = self.path(span);
        let call = quote_spanned!(span=> #path::fall_back(#error, #fallback).await);
        quote! {
            let #error = match #ended.unless_fallback() {
                #path::Ok(#result) => return #result,
                #path::Err(#error) => #error,
            };
            #call
        }
    }
}

/// `impl Trait` cannot be written inside a body, so it is left to inference there.
struct EraseImplTrait;

impl VisitMut for EraseImplTrait {
    fn visit_type_mut(&mut self, ty: &mut Type) {
        match ty {
            Type::ImplTrait(_) => *ty = Type::Verbatim(quote!(_)),
            _ => visit_mut::visit_type_mut(self, ty),
        }
    }
}
