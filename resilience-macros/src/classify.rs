//! `#[derive(Classify)]`.

use proc_macro2::{Ident, Span, TokenStream};
use quote::{ToTokens, quote, quote_spanned};
use syn::ext::IdentExt;
use syn::spanned::Spanned;
use syn::{Attribute, Data, DeriveInput, Error, Field, Fields, Member, Path, Result, Type, parse_quote};

use crate::tokens::{blame, hidden, mentions, private};

const VERDICTS: [&str; 4] = ["transient", "permanent", "fatal", "conflict"];

/// What the `#[classify(..)]` attributes of a type or a variant say.
#[derive(Default)]
struct Marks {
    verdict: Option<Ident>,
    not_sent: Option<Ident>,
    krate: Option<Path>,
}

/// A struct, or a variant of an enum.
struct Case<'a> {
    /// `None` for a struct.
    variant: Option<&'a Ident>,
    verdict: Option<TokenStream>,
    /// The error that decides in the absence of a mark.
    wrapped: Option<(Member, &'a Type)>,
}

/// After an error the type is still `Classify`, so that its uses show no errors of their own.
pub fn expand(input: &DeriveInput) -> TokenStream {
    let parsed = Marks::parse(&input.attrs).and_then(|marks| Ok((cases(input, &marks)?, marks)));
    match parsed {
        Ok((cases, marks)) => implement(input, &marks, &cases),
        Err(error) => error.into_compile_error().into_iter().chain(implement(input, &Marks::default(), &[])).collect(),
    }
}

impl Marks {
    fn parse(attributes: &[Attribute]) -> Result<Self> {
        const EXPECTED: &str = "expected `#[classify(transient)]`, or `permanent`, `fatal` or `conflict` in its place";
        let mut marks = Self::default();
        for attribute in attributes.iter().filter(|attribute| attribute.path().is_ident("classify")) {
            if !attribute.meta.require_list().is_ok_and(|list| !list.tokens.is_empty()) {
                return Err(Error::new_spanned(attribute, EXPECTED));
            }
            attribute.parse_nested_meta(|meta| {
                match meta.path.get_ident() {
                    Some(word) if word == "crate" => marks.krate = Some(meta.value()?.parse()?),
                    Some(word) if word == "not_sent" => marks.not_sent = Some(word.clone()),
                    Some(word) if VERDICTS.iter().any(|verdict| word == verdict) => {
                        if let Some(first) = marks.verdict.replace(word.clone()) {
                            return Err(meta.error(format!("this is `{first}` already: keep one verdict")));
                        }
                    }
                    _ => return Err(meta.error(EXPECTED)),
                }
                Ok(())
            })?;
        }
        if let (Some(word), None) = (&marks.not_sent, &marks.verdict) {
            let message = "`not_sent` goes beside a verdict, as in `#[classify(permanent, not_sent)]`";
            return Err(Error::new(word.span(), message));
        }
        Ok(marks)
    }

    /// The verdict, as it is written after `Verdict::`.
    fn verdict(&self) -> Option<TokenStream> {
        let verdict = Ident::new(&self.verdict.as_ref()?.to_string(), Span::call_site());
        let not_sent = self.not_sent.as_ref().map(|_| quote!(.not_sent()));
        Some(quote!(#verdict() #not_sent))
    }
}

fn cases<'a>(input: &'a DeriveInput, marks: &Marks) -> Result<Vec<Case<'a>>> {
    match &input.data {
        Data::Struct(data) => Ok(vec![Case::new(None, marks.verdict(), &data.fields)?]),
        Data::Enum(data) => {
            let case = |variant: &'a syn::Variant| {
                Case::new(Some(&variant.ident), Marks::parse(&variant.attrs)?.verdict(), &variant.fields)
            };
            data.variants.iter().map(case).collect()
        }
        Data::Union(data) => {
            Err(Error::new(data.union_token.span, "`Classify` can be derived for an enum or a struct"))
        }
    }
}

impl<'a> Case<'a> {
    fn new(variant: Option<&'a Ident>, verdict: Option<TokenStream>, fields: &'a Fields) -> Result<Self> {
        let find = |field: &'a Field, name: &str| field.attrs.iter().find(|attribute| attribute.path().is_ident(name));
        if let Some(misplaced) = fields.iter().find_map(|field| find(field, "classify")) {
            return Err(Error::new_spanned(
                misplaced,
                "`#[classify]` goes on the variant or on the type, not on a field",
            ));
        }
        let candidates = || fields.members().zip(fields);
        let marked = candidates().find(|(_, field)| find(field, "source").or(find(field, "from")).is_some());
        let named = || candidates().find(|(_, field)| field.ident.as_ref().is_some_and(|name| name == "source"));
        let only = || candidates().next().filter(|_| fields.len() == 1);
        let wrapped = marked.or_else(named).or_else(only).filter(|_| verdict.is_none());
        Ok(Self { variant, verdict, wrapped: wrapped.map(|(member, field)| (member, &field.ty)) })
    }
}

fn implement(input: &DeriveInput, marks: &Marks, cases: &[Case<'_>]) -> TokenStream {
    let (name, path, error) = (&input.ident, private(marks.krate.as_ref(), Span::call_site()), hidden("error"));
    let otherwise = marks.verdict().unwrap_or_else(|| quote!(transient()));
    let otherwise = quote!(#path::Verdict::#otherwise);
    let arms = cases.iter().map(|Case { variant, verdict: mark, wrapped }| {
        let case = variant.map_or_else(|| quote!(Self), |variant| quote!(Self::#variant));
        let kind = variant.unwrap_or(name).unraw().to_string();
        match (mark, wrapped) {
            (Some(mark), _) => quote!(#case { .. } => #path::Verdict::#mark.with_kind(#kind),),
            (None, Some((member, ty))) => {
                let judge =
                    quote_spanned!(blame(ty.span())=> (&&&&&&&&&#path::Dispatch::of(#error)).judge().verdict(#error));
                quote!(#case { #member: #error, .. } => #judge.unwrap_or(#otherwise).within(#kind),)
            }
            (None, None) => quote!(#case { .. } => #otherwise.with_kind(#kind),),
        }
    });

    // A generic error shows only its bounds, so without this one its verdict would be lost.
    let mut bounded = input.generics.clone();
    for (_, ty) in cases.iter().filter_map(|case| case.wrapped.as_ref()) {
        let tokens = ty.to_token_stream();
        let is_generic = input.generics.type_params().any(|parameter| mentions(&tokens, &parameter.ident));
        if is_generic && !mentions(&tokens, name) {
            bounded.make_where_clause().predicates.push(parse_quote!(#ty: #path::Classify));
        }
    }
    let (parameters, arguments, declared) = input.generics.split_for_impl();
    let bounds = &bounded.where_clause;

    let registration = (input.generics.params.len() == input.generics.lifetimes().count()).then(|| {
        let lifetimes = input.generics.lifetimes().map(|_| quote!('static));
        quote!(#path::submit!(#path::Known(|#error| {
            use #path::dispatch::*;
            (&#path::Dispatch::<#name<#(#lifetimes),*>>(::core::marker::PhantomData)).find(#error)
        }));)
    });
    quote! {
        #[automatically_derived]
        impl #parameters #path::Classify for #name #arguments #bounds {
            #[allow(deprecated)]
            fn classify(&self) -> #path::Verdict {
                use #path::dispatch::*;
                match self {
                    #(#arms)*
                    _ => #otherwise,
                }
            }

            fn describe(&self) -> #path::Option<#path::String> {
                use #path::dispatch::*;
                (&&&#path::Dispatch::of(self)).text(self)
            }
        }

        #[automatically_derived]
        impl #parameters #path::Derived for #name #arguments #declared {}

        #registration
    }
}
