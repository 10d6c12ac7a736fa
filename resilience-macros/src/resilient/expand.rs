//! The function's new body. With `retry` it is, in outline:
//!
//! ```text
//! let mut call = SITE.call(..);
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

use proc_macro2::{Ident, Span, TokenStream};
use quote::{ToTokens, quote, quote_spanned};
use syn::spanned::Spanned;
use syn::visit_mut::{self, VisitMut};
use syn::{PathArguments, Result, Type};

use super::arguments::{Replay, Variable, name_wildcards, variables};
use super::function::{Function, rename_self};
use super::options::Options;
use super::site::begin_call;
use crate::tokens::{blame, ends, hidden, mentions, private};

pub fn expand(mut options: Options, mut function: Function) -> Result<TokenStream> {
    let is_blocking = function.is_blocking();
    if is_blocking {
        options.validate_for_blocking()?;
    }
    if !options.can_hedge() && !function.is_wrapped() {
        name_wildcards(&mut function);
    }
    let variables = variables(&function);
    if let Some(renamed) = variables.first().filter(|first| function.rebindings.is_some() && first.name == "__self") {
        options.expressions().for_each(|code| *code = rename_self(code.clone(), &renamed.name));
    }
    let mut output = function.output.clone();
    EraseImplTrait.visit_type_mut(&mut output);
    let expansion = Expansion { options: &options, error: error_span(&function.output), output, is_blocking };
    let (rebind, attempts) = if options.can_hedge() {
        expansion.hedged(&mut function, &variables)?
    } else {
        expansion.in_turn(&mut function, &variables)?
    };
    let (begin, end, ended) = (expansion.begin(&variables), expansion.end(), hidden("ended"));
    // A hedged call is moved into its future, and its first place must be out of scope by then, or it takes up room.
    let await_hedges = options.can_hedge().then(|| quote!(.await));
    let (returns, stand_in) = (hidden("returns"), expansion.returns());
    Ok(function
        .with_body(quote!(let #returns = #stand_in; #rebind let #ended = { #begin #attempts } #await_hedges; #end)))
}

struct Expansion<'a> {
    options: &'a Options,
    /// The return type, as a body can name it.
    output: Type,
    /// Where errors about the error type point.
    error: Span,
    /// The body is a closure that is called, and not a future that is awaited.
    is_blocking: bool,
}

impl Expansion<'_> {
    fn path(&self, span: Span) -> TokenStream {
        private(self.options.krate.as_ref(), span)
    }

    fn begin(&self, variables: &[Variable]) -> TokenStream {
        let ([call, cost, priority], site) =
            (["call", "cost", "priority"].map(hidden), begin_call(self.options, variables, self.is_blocking));
        let key = self.options.key.iter().map(|key| {
            let span = blame(key.span());
            let path = self.path(span);
            quote_spanned!(span=> #path::set_key(&(#key), &mut #call);)
        });
        let (tokens, given_priority) = (self.options.cost.iter(), self.options.priority.iter());
        let path = self.path(Span::call_site());
        let fallback = self.options.fallback.as_ref().map(|_| quote!(#call.set_fallback();));
        let is_light = self.options.key.is_none() && self.options.cost.is_none() && !self.options.can_hedge();
        let into_full = (!is_light).then(|| quote!(.into_full()));
        quote! {
            let mut #call = #site #into_full;
            #(#key)*
            #(#call.set_cost({ let #cost: ::core::primitive::u32 = #tokens; #cost });)*
            #(#call.set_priority({ let #priority: #path::Priority = #given_priority; #priority });)*
            #fallback
        }
    }

    /// One attempt at a time: in a loop with `retry`, and otherwise once. The first part is code for before the call.
    fn in_turn(&self, function: &mut Function, variables: &[Variable]) -> Result<(TokenStream, TokenStream)> {
        let (retries, after_body) = (self.options.can_retry(), self.options.after_body());
        let is_kept = |variable: &Variable| retries || mentions(&after_body, &variable.name);
        let uses: TokenStream = [&self.options.key, &self.options.cost, &self.options.priority]
            .into_iter()
            .flatten()
            .chain([&after_body, &function.body])
            .cloned()
            .collect();
        let is_used = |variable: &Variable| mentions(&uses, &variable.name);
        let mut replay = Replay::default();
        let mut capture = TokenStream::new();
        if retries || variables.iter().any(is_kept) {
            for (index, variable) in variables.iter().enumerate() {
                if retries && mentions(&function.body, &variable.name) {
                    variable.refuse_returned_borrow(function)?;
                }
                if !variable.is_mutable() && !mentions(&function.body, &variable.name) {
                    variable.carry(index, is_used(variable), function, &mut replay);
                } else if is_kept(variable) {
                    variable.keep(index, function, self.options.krate.as_ref(), &mut replay)?;
                } else {
                    variable.give(function, &mut replay);
                }
            }
        } else {
            // The block takes the arguments, last first, which is the order in which it will drop them.
            capture = quote!(move);
            replay.in_body.extend(variables.iter().rev().map(|variable| variable.capture(is_used(variable))));
        }

        let Replay { before_call, before_scope, before_attempt, in_body, after_attempt, after_scope, .. } = replay;
        let [call, outcome, ended, kept] = ["call", "outcome", "ended", "kept"].map(hidden);
        let in_body = if retries { quote!(#kept.clear(); #in_body) } else { in_body };
        let (path, body) = (self.path(Span::call_site()), self.body(function, &capture, &in_body));
        let run =
            if self.is_blocking { quote!(attempt_blocking(#body)) } else { quote!(attempt(#path::pin!(#body)).await) };
        let attempt = quote! {
            #before_scope
            let #outcome = {
                #before_attempt
                let #outcome = #call.#run;
                #after_attempt
                #outcome
            };
            #after_scope
        };
        let (returns, classify, reject) = (hidden("returns"), self.classify(), self.reject());
        let arguments = quote!(#returns.outcome(#outcome), #classify, #reject);
        let attempts = if retries {
            // Only `classify` can have a value retried, and the type of an `impl Trait` is not known here.
            let keeps_values = self.options.classify.is_some()
                && !mentions(&function.output.to_token_stream(), &Ident::new("impl", Span::call_site()));
            let (describe, on_retry) = (self.describe(), self.on_retry());
            let reporter = quote!(#path::Reporter { describe: #describe, on_retry: &mut #on_retry });
            let depth = if keeps_values { quote!(&&&) } else { quote!(&&) };
            let keeper = match (self.is_blocking, keeps_values) {
                (true, true) => quote!(#path::KeepResult::default()),
                (true, false) => quote!(#path::KeepError::default()),
                (false, _) => quote!({ use #path::dispatch::*; (#depth #returns).keeper() }),
            };
            quote! {
                let mut #kept = #keeper;
                loop { #attempt if let #path::Some(#ended) = #call.settle(#arguments, &mut #kept, #reporter) { break #ended; } }
            }
        } else {
            let describe = self.describe();
            quote!(#attempt #call.settle_last(#arguments, #describe))
        };
        Ok((before_call, attempts))
    }

    /// Attempts that may overlap, which only a closure can make.
    fn hedged(&self, function: &mut Function, variables: &[Variable]) -> Result<(TokenStream, TokenStream)> {
        let mut replay = Replay::default();
        for variable in variables {
            if mentions(&function.body, &variable.name) {
                variable.share(function, self.options.krate.as_ref(), &mut replay)?;
            }
        }
        let [call, returns] = ["call", "returns"].map(hidden);
        let (body, classify, reject) =
            (self.body(function, &quote!(), &replay.in_body), self.classify(), self.reject());
        let (describe, on_retry) = (self.describe(), self.on_retry());
        Ok((
            replay.before_call,
            quote!(#call.run(#returns.attempts(|| #body), #classify, #reject, #describe, #on_retry)),
        ))
    }

    /// The user's block as a future or a closure. A `return` that is never taken gives it its type, for `?` and for coercions.
    fn body(&self, function: &Function, capture: &TokenStream, prelude: &TokenStream) -> TokenStream {
        let (path, body, output) = (self.path(Span::call_site()), function.block(), &self.output);
        let head = if self.is_blocking { quote!(#capture ||) } else { quote!(async #capture) };
        quote!(#head {
            #prelude
            if false {
                return #path::never::<#output>();
            }
            #body
        })
    }

    /// The value that stands for the return type. Its call has the type's own span, or an error would come twice.
    fn returns(&self) -> TokenStream {
        let (path, output, (first, last)) = (self.path(Span::call_site()), &self.output, ends(&self.output));
        let (function, arguments) = (Ident::new("__returns", first), quote_spanned!(last=> ::<#output>()));
        quote!({ use #path::returns as #function; #function #arguments })
    }

    fn classify(&self) -> TokenStream {
        let span = blame(self.error);
        let (path, [result, error]) = (self.path(span), ["__result", "__error"].map(|name| Ident::new(name, span)));
        let Some(given) = &self.options.classify else {
            return quote_spanned! {span=>
                |#result| #path::judge_result(#result, |#error| {
                    use #path::dispatch::*;
                    (&&&&&&&&&#path::Dispatch::of(#error)).judge().verdict(#error)
                })
            };
        };
        let (path, [returns, result, error]) =
            (self.path(Span::call_site()), ["returns", "result", "error"].map(hidden));
        let usual = quote!(|#error| {
            use #path::dispatch::*;
            (&&&&#path::Dispatch::of(#error)).usual(#error)
        });
        if self.options.can_hedge() {
            quote!(#returns.classify_hedged(#given, #usual))
        } else {
            quote!(|#result| #returns.classify(#result, #given, #usual))
        }
    }

    fn describe(&self) -> TokenStream {
        let (path, [returns, error]) = (self.path(Span::call_site()), ["returns", "error"].map(hidden));
        quote!(#returns.describe(|#error| {
            use #path::dispatch::*;
            (&&&#path::Dispatch::of(#error)).text(#error)
        }))
    }

    fn on_retry(&self) -> TokenStream {
        let (path, returns) = (self.path(Span::call_site()), hidden("returns"));
        self.options.on_retry.as_ref().map_or_else(|| quote!(#path::NoHook), |hook| quote!(#returns.on_retry(#hook)))
    }

    fn reject(&self) -> TokenStream {
        let span = blame(self.error);
        let path = self.path(span);
        match &self.options.on_reject {
            Some(on_reject) => on_reject.clone(),
            None if self.options.can_reject() => {
                quote_spanned!(span=> |__rejection| #path::from_rejection(__rejection))
            }
            None => quote!(#path::never_rejected),
        }
    }

    fn end(&self) -> TokenStream {
        let [returns, ended, result, error] = ["returns", "ended", "result", "error"].map(hidden);
        let Some(fallback) = &self.options.fallback else { return quote!(#returns.result(#ended.result)) };
        let path = self.path(Span::call_site());
        let span = blame(fallback.span());
        let receiver = Ident::new(&returns.to_string(), span);
        let call = if self.is_blocking {
            quote_spanned!(span=> #receiver.blocking_fallback(#error, #fallback))
        } else {
            quote_spanned!(span=> #receiver.fallback(#error, #fallback).await)
        };
        quote! {
            let #error = match #ended.unless_fallback() {
                #path::Ok(#result) => return #returns.result(#result),
                #path::Err(#error) => #error,
            };
            #call
        }
    }
}

/// The `E` of `Result<T, E>`, or else the whole of an alias.
fn error_span(output: &Type) -> Span {
    if let Type::Path(path) = output
        && let Some(last) = path.path.segments.last()
    {
        return match &last.arguments {
            PathArguments::AngleBracketed(list) if list.args.len() == 2 => list.args[1].span(),
            _ => last.ident.span(),
        };
    }
    output.span()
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
