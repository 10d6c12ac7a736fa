//! The variables that the arguments bind, and the code that gives each attempt its own start from them.

use proc_macro2::{Ident, Span, TokenStream};
use quote::{quote, quote_spanned};
use syn::visit_mut::{self, VisitMut};
use syn::{Attribute, Error, FnArg, Pat, PatIdent, Receiver, ReceiverKind, Result, Token, Type};

use super::function::Function;
use crate::tokens::{blame, hidden, private};

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Shared,
    Unique,
    /// Or of a type that we cannot see.
    Owned,
}

pub struct Variable {
    pub name: Ident,
    mutability: Option<Token![mut]>,
    kind: Kind,
    /// The argument's `cfg`s, which all code about it needs.
    conditions: TokenStream,
    /// The argument that binds it, if that is a plain name, whose `mut` can be changed in the signature.
    position: Option<usize>,
}

/// The code around one attempt, in order.
#[derive(Default)]
pub struct Replay {
    pub before_call: TokenStream,
    pub before_scope: TokenStream,
    pub before_attempt: TokenStream,
    pub in_body: TokenStream,
    pub after_attempt: TokenStream,
    pub after_scope: TokenStream,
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
        let conditions = attributes.iter().filter(|attribute: &&Attribute| attribute.path().is_ident("cfg"));
        let conditions = quote!(#(#conditions)*);
        let mut add = |name: &Ident, mutability, kind, position| {
            variables.push(Variable { name: name.clone(), mutability, kind, conditions: conditions.clone(), position });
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
                // Matching through a reference binds references.
                let kind = if matches!(pattern, Pat::Reference(_)) { Kind::Owned } else { kind };
                let mut bind = Bindings(|binding: &PatIdent| match (binding.by_ref, binding.mutability) {
                    (None, mutability) => add(&binding.ident, mutability, kind, None),
                    (Some(_), None) => add(&binding.ident, None, Kind::Shared, None),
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

    /// Code that makes an `async move` block take the whole variable.
    pub fn capture(&self) -> TokenStream {
        let Self { name, conditions, .. } = self;
        quote!(#conditions #[allow(clippy::used_underscore_binding)] let _ = &#name;)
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
    pub fn keep(&self, index: usize, function: &mut Function, krate: Option<&syn::Path>, replay: &mut Replay) {
        let Self { name, mutability, conditions, .. } = self;
        match self.kind {
            Kind::Shared if mutability.is_none() => {}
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
    }

    /// The body gets the variable under a binding as mutable as it was declared. Afterwards it is assigned its spare if
    /// it is `Clone`, and else that binding again, which compiles only if the body has neither consumed nor changed it.
    fn keep_owned(&self, index: usize, function: &mut Function, krate: Option<&syn::Path>, replay: &mut Replay) {
        let Self { name, mutability, conditions, .. } = self;
        let span = blame(name.span());
        let private = private(krate, span);
        let [spare, next] = ["spare", "next"].map(|role| hidden(&format!("{role}{index}")));
        if !self.declare(function, true) {
            self.hand_over_mut(function, replay);
            replay.before_call.extend(quote!(#conditions let mut #name = #name;));
        }

        if !self.is_self() {
            replay.before_attempt.extend(quote!(#conditions let #mutability #name = #name;));
        }
        let method = if self.is_self() { quote!(spare_or_freeze) } else { quote!(spare) };
        let take_spare = match mutability {
            Some(_) => quote_spanned!(span=> #private::Restartable::spare(&#name)),
            None => quote!({ use #private::probes::*; (&#private::Probe::of(&#name)).#method(&#name) }),
        };
        replay.before_attempt.extend(quote!(#conditions let #spare = #take_spare;));
        replay.before_scope.extend(quote!(#conditions let #next;));
        replay.after_attempt.extend(quote! {
            #conditions
            #private::to_be_retried_this_argument_must_be_clone_or_only_borrowed! { #next, #spare, #name }
        });
        replay.after_scope.extend(quote!(#conditions { #name = #next; }));
    }

    /// Gives each of several concurrent attempts its own copy.
    pub fn share(&self, function: &mut Function, krate: Option<&syn::Path>, replay: &mut Replay) -> Result<()> {
        let Self { name, mutability, conditions, .. } = self;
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
