//! The variables that the arguments bind, and the code that gives each attempt its own start from them.

use proc_macro2::{Ident, Span, TokenStream};
use quote::{quote, quote_spanned};
use syn::visit_mut::{self, VisitMut};
use syn::{
    Attribute, Error, FnArg, Pat, PatIdent, Receiver, ReceiverKind, Result, Token, Type, TypeReference, parse_quote,
};

use super::function::Function;
use crate::tokens::{blame, hidden, private};

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Shared,
    Unique,
    /// `ref mut`: a unique reference into an owned argument.
    Inside,
    /// Or of a type that we cannot see.
    Owned,
}

pub struct Variable {
    pub name: Ident,
    mutability: Option<Token![mut]>,
    kind: Kind,
    /// The attributes that all code about it needs: the argument's `cfg`s, and leave to use a name with an underscore.
    conditions: TokenStream,
    /// The argument has other attributes, which may be about its lints.
    has_lint_levels: bool,
    /// The argument that binds it, if that is a plain name, whose `mut` can be changed in the signature.
    position: Option<usize>,
}

/// The code around one attempt, in order.
#[derive(Default)]
pub struct Replay {
    /// Whether `before_call` has rebound a variable.
    rebinds: bool,
    pub before_call: TokenStream,
    pub before_scope: TokenStream,
    pub before_attempt: TokenStream,
    pub in_body: TokenStream,
    pub after_attempt: TokenStream,
    pub after_scope: TokenStream,
}

/// Names each owned `_` argument that has to be dropped before an earlier one, so that the body can take it too.
pub fn name_wildcards(function: &mut Function) {
    let owned = function.signature.inputs.iter_mut().filter(|argument| match argument {
        FnArg::Receiver(receiver) => receiver_kind(receiver) == Kind::Owned,
        FnArg::Typed(typed) => type_kind(&typed.ty) == Kind::Owned,
    });
    for (index, argument) in owned.enumerate().skip(1) {
        if let FnArg::Typed(typed) = argument
            && matches!(*typed.pat, Pat::Wild(_))
        {
            let name = hidden(&format!("unnamed{index}"));
            *typed.pat = parse_quote!(#name);
        }
    }
}

/// In order of declaration.
pub fn variables(function: &Function) -> Vec<Variable> {
    let mut variables = Vec::new();
    let mut rebindings = function.rebindings.iter().flatten();
    for (position, argument) in function.signature.inputs.iter().enumerate() {
        let (attributes, kind) = match argument {
            FnArg::Receiver(receiver) => (&receiver.attrs, receiver_kind(receiver)),
            FnArg::Typed(typed) => (&typed.attrs, type_kind(&typed.ty)),
        };
        let (conditions, others): (Vec<&Attribute>, Vec<_>) =
            attributes.iter().partition(|attribute| attribute.path().is_ident("cfg"));
        let (conditions, has_lint_levels) = (quote!(#(#conditions)*), !others.is_empty());
        let mut add = |name: &Ident, mutability, kind, position| {
            let allow = name
                .to_string()
                .starts_with('_')
                .then(|| quote!(#[allow(clippy::no_effect_underscore_binding, clippy::used_underscore_binding)]));
            variables.push(Variable {
                name: name.clone(),
                mutability,
                kind,
                conditions: quote!(#conditions #allow),
                has_lint_levels,
                position,
            });
        };
        // `#[async_trait]` rebinds every argument but those of a reference type.
        let by_reference = matches!(argument, FnArg::Typed(typed) if matches!(*typed.ty, Type::Reference(_)));
        let rebinding = if by_reference { None } else { rebindings.next() };
        let (pattern, position) = match (rebinding, argument) {
            (Some(local), _) => (&local.pat, None),
            (None, FnArg::Typed(typed)) => (&*typed.pat, Some(position)),
            (None, FnArg::Receiver(receiver)) => {
                add(&Ident::from(receiver.self_token), receiver.mutability, kind, Some(position));
                continue;
            }
        };
        match pattern {
            Pat::Ident(PatIdent { ident, by_ref: None, subpat: None, mutability, .. }) if is_variable(ident) => {
                add(ident, *mutability, kind, position);
            }
            _ => {
                let is_owned = kind == Kind::Owned;
                // Matching through a reference binds references.
                let kind = if matches!(pattern, Pat::Reference(_)) { Kind::Owned } else { kind };
                let mut bind = Bindings(|binding: &PatIdent| match (binding.by_ref, binding.mutability) {
                    (None, mutability) => add(&binding.ident, mutability, kind, None),
                    (Some(_), None) => add(&binding.ident, None, Kind::Shared, None),
                    (Some(_), Some(_)) if is_owned => add(&binding.ident, None, Kind::Inside, None),
                    (Some(_), Some(_)) => add(&binding.ident, None, Kind::Unique, None),
                });
                bind.visit_pat_mut(&mut pattern.clone());
            }
        }
    }
    variables
}

struct Bindings<F>(F);

impl<F: FnMut(&PatIdent)> VisitMut for Bindings<F> {
    fn visit_pat_ident_mut(&mut self, binding: &mut PatIdent) {
        if is_variable(&binding.ident) {
            self.0(binding);
        }
        visit_mut::visit_pat_ident_mut(self, binding);
    }
}

/// Finds the references in a type, but not those in the signature of a function that it holds.
struct References<F>(F);

impl<F: FnMut(&TypeReference)> VisitMut for References<F> {
    fn visit_type_mut(&mut self, ty: &mut Type) {
        match ty {
            Type::Reference(reference) => self.0(reference),
            Type::Path(_) | Type::Tuple(_) | Type::Array(_) | Type::Group(_) => visit_mut::visit_type_mut(self, ty),
            _ => {}
        }
    }
}

/// As opposed to a unit struct, which only its capital tells apart.
fn is_variable(name: &Ident) -> bool {
    !name.to_string().starts_with(char::is_uppercase)
}

fn receiver_kind(receiver: &Receiver) -> Kind {
    match &receiver.kind {
        ReceiverKind::Reference(_, _, None) => Kind::Shared,
        ReceiverKind::Reference(..) => Kind::Unique,
        ReceiverKind::Typed(_, ty) => type_kind(ty),
        _ => Kind::Owned,
    }
}

fn type_kind(ty: &Type) -> Kind {
    match ty {
        Type::Reference(reference) if reference.mutability.is_some() => Kind::Unique,
        Type::Reference(_) => Kind::Shared,
        Type::Group(group) => type_kind(&group.elem),
        Type::Paren(paren) => type_kind(&paren.elem),
        _ => Kind::Owned,
    }
}

impl Variable {
    fn is_self(&self) -> bool {
        self.name == "self"
    }

    /// Our code uses every variable, so a namesake draws the warning that an unused one is due.
    fn warn_unused(&self) -> Option<TokenStream> {
        let Self { name, conditions, .. } = self;
        (!self.is_self() && !self.is_underscored()).then(|| quote!(#conditions { let #name = 0; }))
    }

    fn is_underscored(&self) -> bool {
        self.name.to_string().starts_with('_')
    }

    /// Whether, being unused, it must be left where its own `allow` or `expect` applies.
    fn stays_put(&self) -> bool {
        self.has_lint_levels && !self.is_underscored()
    }

    /// Code that makes an `async move` block take the whole variable.
    pub fn capture(&self, is_used: bool) -> TokenStream {
        let Self { name, conditions, .. } = self;
        if !is_used && self.stays_put() {
            return TokenStream::new();
        }
        let warn = self.warn_unused().filter(|_| !is_used);
        quote!(#conditions let _ = &#name; #warn)
    }

    /// Makes a block that is not `move` take the variable all the same: a borrow would need its type to be `Sync`.
    pub fn give(&self, function: &mut Function, replay: &mut Replay) {
        let Self { name, mutability, conditions, .. } = self;
        match self.kind {
            Kind::Shared => {}
            Kind::Unique if self.is_self() => replay.in_body.extend(quote!(let _ = &mut *#name;)),
            _ if self.is_self() => {}
            _ => {
                self.hand_over_mut(function, replay);
                let mutability = mutability.filter(|_| name != "__self" || self.kind != Kind::Unique);
                replay.in_body.extend(quote!(#conditions let #mutability #name = #name;));
            }
        }
    }

    /// Whether the body may change it. Such a variable is kept even if it seems unused, as a macro may name it.
    pub fn is_mutable(&self) -> bool {
        self.mutability.is_some() && self.kind != Kind::Unique
    }

    /// Takes a variable that the body does not use into each attempt and out again, so that it is dropped in its turn.
    pub fn carry(&self, index: usize, is_used: bool, function: &mut Function, replay: &mut Replay) {
        let Self { name, conditions, .. } = self;
        if self.kind == Kind::Owned && !self.is_self() && !self.stays_put() {
            let next = self.lend(index, function, replay);
            replay.before_call.extend(self.warn_unused().filter(|_| !is_used));
            replay.after_attempt.extend(quote!(#conditions { #next = #name; }));
        }
    }

    /// Gives each attempt a binding of its own, as mutable as was declared. The attempt has to set the returned
    /// variable to what the next one starts from.
    fn lend(&self, index: usize, function: &mut Function, replay: &mut Replay) -> Ident {
        let Self { name, mutability, conditions, .. } = self;
        let next = hidden(&format!("next{index}"));
        // Rebinding a variable moves it up in the drop order, so all later ones have to follow it.
        if replay.rebinds || !self.declare(function, true) {
            replay.rebinds = true;
            self.hand_over_mut(function, replay);
            replay.before_call.extend(quote!(#conditions let mut #name = #name;));
        }
        if !self.is_self() {
            replay.before_attempt.extend(quote!(#conditions let #mutability #name = #name;));
        }
        replay.before_scope.extend(quote!(#conditions let #next;));
        replay.after_scope.extend(quote!(#conditions { #name = #next; }));
        next
    }

    /// Changes the `mut` in the signature, where that is possible. It is no part of the function's type.
    fn declare(&self, function: &mut Function, mutable: bool) -> bool {
        let mutability = mutable.then(|| Token![mut](Span::mixed_site()));
        match self.position.map(|position| &mut function.signature.inputs[position]) {
            Some(FnArg::Receiver(receiver)) => receiver.mutability = mutability,
            Some(FnArg::Typed(typed)) => match &mut *typed.pat {
                Pat::Ident(binding) => binding.mutability = mutability,
                _ => return false,
            },
            None => return false,
        }
        true
    }

    /// Moves the user's `mut` from the variable to the body's own binding of it, where their lints will judge it.
    fn hand_over_mut(&self, function: &mut Function, replay: &mut Replay) {
        let Self { name, conditions, .. } = self;
        if self.mutability.is_some() && !self.declare(function, false) {
            replay.before_call.extend(quote!(#conditions let _ = &mut #name;));
        }
    }

    /// Arranges that the variable is, after an attempt, what the caller passed.
    pub fn keep(
        &self,
        index: usize,
        function: &mut Function,
        krate: Option<&syn::Path>,
        replay: &mut Replay,
    ) -> Result<()> {
        let Self { name, mutability, conditions, .. } = self;
        match self.kind {
            Kind::Shared if mutability.is_none() => {}
            Kind::Inside => return Err(self.changes_in_place()),
            // Capturing the reference uniquely keeps the future `Send` even if the body only reads what is not `Sync`.
            Kind::Unique if self.is_self() => replay.in_body.extend(quote!(let _ = &mut *#name;)),
            Kind::Unique => {
                self.hand_over_mut(function, replay);
                // `#[async_trait]` makes up a `mut` of its own for `&mut self`.
                let mutability = mutability.filter(|_| name != "__self");
                replay.in_body.extend(quote!(#conditions let #mutability #name = &mut *#name;));
            }
            Kind::Shared | Kind::Owned => self.keep_owned(index, function, krate, replay),
        }
        Ok(())
    }

    /// Refuses a result that borrows from this `&mut` argument, for which the borrow checker has no readable words.
    pub fn refuse_returned_borrow(&self, function: &Function) -> Result<()> {
        let inputs = &function.signature.inputs;
        let lifetime = match self.position.filter(|_| self.kind == Kind::Unique).map(|position| &inputs[position]) {
            Some(FnArg::Receiver(Receiver { kind: ReceiverKind::Reference(_, lifetime, _), .. })) => lifetime,
            Some(FnArg::Typed(typed)) if let Type::Reference(reference) = &*typed.ty => &reference.lifetime,
            _ => return Ok(()),
        };
        let elided_is_ours = self.is_self()
            || function.signature.receiver().is_none_or(|receiver| receiver_kind(receiver) == Kind::Owned);
        let mut borrow = None;
        References(|reference: &TypeReference| {
            let is_ours = if reference.lifetime.is_some() {
                reference.lifetime.as_ref().map(|named| &named.ident) == lifetime.as_ref().map(|named| &named.ident)
            } else {
                elided_is_ours
            };
            borrow = borrow.or(is_ours.then_some(reference.and_token.span));
        })
        .visit_type_mut(&mut function.output.clone());
        borrow.map_or(Ok(()), |span| {
            let message = format!(
                "a retried function cannot return a borrow of `{}`, which the next attempt takes by `&mut`: return an \
                 owned value or an index; if the borrow is of something else, name its lifetime",
                self.name
            );
            Err(Error::new(span, message))
        })
    }

    fn changes_in_place(&self) -> Error {
        let message = "`ref mut` would let one attempt change what the next starts from: write `mut` in its place";
        Error::new(self.name.span(), message)
    }

    /// After an attempt the variable is assigned its spare if it is `Clone`, and else the attempt's own binding, which
    /// compiles only if the body has neither consumed nor changed it.
    fn keep_owned(&self, index: usize, function: &mut Function, krate: Option<&syn::Path>, replay: &mut Replay) {
        let Self { name, mutability, conditions, .. } = self;
        let span = blame(name.span());
        let private = private(krate, span);
        let (spare, next) = (hidden(&format!("spare{index}")), self.lend(index, function, replay));
        let method = if self.is_self() { quote!(spare_or_freeze) } else { quote!(spare) };
        let take_spare = match mutability {
            Some(_) => quote_spanned!(span=> #private::Restartable::spare(&#name)),
            None => quote!({ use #private::dispatch::*; (&#private::Dispatch::of(&#name)).#method(&#name) }),
        };
        replay.before_attempt.extend(quote!(#conditions let #spare = #take_spare;));
        // The borrow checker points at the whole of a macro call, so that is made to be the argument.
        let [next, spare] = [next, spare].map(|ours| Ident::new(&ours.to_string(), span));
        replay.after_attempt.extend(quote_spanned! {span=>
            #conditions
            #private::to_be_retried_this_argument_must_be_clone_or_only_borrowed! { #next, #spare, #name }
        });
    }

    /// Gives each of several concurrent attempts its own copy.
    pub fn share(&self, function: &mut Function, krate: Option<&syn::Path>, replay: &mut Replay) -> Result<()> {
        let Self { name, mutability, conditions, .. } = self;
        if self.kind == Kind::Inside {
            return Err(self.changes_in_place());
        }
        if self.kind == Kind::Unique || (self.is_self() && mutability.is_some()) {
            let message = "hedged attempts run side by side, so they cannot share this mutably: take it by `&`, or use \
                           `retry` in place of `hedge`";
            return Err(Error::new(name.span(), message));
        }
        if !self.is_self() && (self.kind == Kind::Owned || mutability.is_some()) {
            self.hand_over_mut(function, replay);
            let span = blame(name.span());
            let private = private(krate, span);
            let copy = quote_spanned!(span=> #private::Shareable::share(&#name));
            replay.in_body.extend(quote!(#conditions let #mutability #name = #copy;));
        }
        Ok(())
    }
}
