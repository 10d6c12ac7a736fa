//! The annotated function. Its body stays opaque tokens, so that editors keep working on half-typed code.
//!
//! `#[async_trait]`, and `#[tracing::instrument]` if it stands above, have wrapped the body before we see it. Each leaves
//! a variable with a telling name, by which the user's own block is found again, so that only that is repeated.

use proc_macro2::{Delimiter, Ident, Span, TokenStream, TokenTree};
use quote::{ToTokens, quote, quote_spanned};
use syn::parse::{Parse, ParseStream, Parser};
use syn::{Attribute, Block, Error, Local, Pat, Result, ReturnType, Signature, Stmt, Type, Visibility, braced, token};

use crate::tokens::{mentions, regroup};

pub struct Function {
    attributes: Vec<Attribute>,
    visibility: Visibility,
    pub signature: Signature,
    brace: token::Brace,
    inner_attributes: Vec<Attribute>,
    /// Everything between the braces.
    contents: TokenStream,
    /// The indices of the groups that lead from `contents` to the user's own block.
    route: Vec<usize>,
    /// The inside of the user's own block.
    pub body: TokenStream,
    /// What the body returns.
    pub output: Type,
    /// For `#[async_trait]`: the statements by which it has rebound the arguments.
    pub rebindings: Option<Vec<Local>>,
}

impl Parse for Function {
    fn parse(input: ParseStream<'_>) -> Result<Self> {
        let (attributes, visibility) = (input.call(Attribute::parse_outer)?, input.parse()?);
        let misplaced = |error: Error| Error::new(error.span(), "`#[resilient]` goes on a function");
        let signature: Signature = input.parse().map_err(misplaced)?;
        if !input.peek(token::Brace) {
            let message = "`#[resilient]` needs a function with a body: put it on the implementation";
            return Err(Error::new(signature.ident.span(), message));
        }
        let content;
        let brace = braced!(content in input);
        let inner_attributes = content.call(Attribute::parse_inner)?;
        let contents: TokenStream = content.parse()?;

        let in_async_trait = signature.asyncness.is_none().then(|| inside_async_trait(&contents)).flatten();
        let (route, body, output, rebindings) = match (in_async_trait, &signature.output) {
            (Some(found), _) => found,
            (None, ReturnType::Type(_, output)) if signature.asyncness.is_none() && is_future(output) => {
                let message = "`#[resilient]` needs an `async fn`: add `async`, and return the `Result` itself";
                return Err(Error::new(signature.fn_token.span, message));
            }
            (None, ReturnType::Type(_, output)) if matches!(**output, Type::ImplTrait(_)) => {
                let message = "a `#[resilient]` function must return a `Result`, as in `Result<impl Trait, E>`";
                return Err(Error::new_spanned(output, message));
            }
            (None, ReturnType::Type(_, output)) => {
                let (route, body) = find_block(&contents, &is_instrumented).unwrap_or((Vec::new(), contents.clone()));
                (route, body, (**output).clone(), None)
            }
            (None, ReturnType::Default) => {
                let message = "a `#[resilient]` function must return a `Result`: add `-> Result<(), E>`";
                return Err(Error::new(signature.ident.span(), message));
            }
        };
        Ok(Self {
            attributes,
            visibility,
            signature,
            brace,
            inner_attributes,
            contents,
            route,
            body,
            output,
            rebindings,
        })
    }
}

impl Function {
    /// Whether it is a plain function, whose waits park the thread.
    pub fn is_blocking(&self) -> bool {
        self.signature.asyncness.is_none() && self.rebindings.is_none()
    }

    /// Whether `#[async_trait]` or `#[tracing::instrument]`, above us or below, takes charge of the arguments.
    pub fn is_wrapped(&self) -> bool {
        let instruments =
            |attribute: &Attribute| attribute.path().segments.last().is_some_and(|last| last.ident == "instrument");
        !self.route.is_empty() || self.attributes.iter().any(instruments)
    }

    /// The user's block. Its own braces keep its edition's rules and make errors point at it; the empty statement keeps
    /// them from being called unnecessary.
    pub fn block(&self) -> TokenStream {
        let (mut span, mut tokens) = (self.brace.span.join(), self.contents.clone());
        for index in &self.route {
            if let Some(TokenTree::Group(group)) = tokens.clone().into_iter().nth(*index) {
                (span, tokens) = (group.span(), group.stream());
            }
        }
        let empty = quote!(;);
        quote_spanned!(span=> { #empty #tokens })
    }

    /// The function with `body` in place of the user's block.
    pub fn with_body(self, body: TokenStream) -> TokenStream {
        fn replace(tokens: TokenStream, route: &[usize], body: TokenStream) -> TokenStream {
            let [index, rest @ ..] = route else { return body };
            let mut tokens: Vec<TokenTree> = tokens.into_iter().collect();
            if let TokenTree::Group(group) = &tokens[*index] {
                tokens[*index] = regroup(group, replace(group.stream(), rest, body));
            }
            tokens.into_iter().collect()
        }
        let Self { attributes, visibility, signature, inner_attributes, .. } = &self;
        let contents = replace(self.contents.clone(), &self.route, body);
        let mut function = quote!(#(#attributes)* #visibility #signature);
        self.brace.surround(&mut function, |inside| quote!(#(#inner_attributes)* #contents).to_tokens(inside));
        function
    }
}

/// As far as its spelling tells: `impl Future`, `Pin<..>` or `BoxFuture<..>`.
fn is_future(output: &Type) -> bool {
    match output {
        Type::ImplTrait(_) => mentions(&output.to_token_stream(), &Ident::new("Future", Span::call_site())),
        Type::Path(path) => path
            .path
            .segments
            .last()
            .is_some_and(|last| last.ident == "Pin" || last.ident.to_string().ends_with("Future")),
        _ => false,
    }
}

/// The route to the first block whose tokens pass the test, and those tokens.
fn find_block(tokens: &TokenStream, test: &impl Fn(&[TokenTree]) -> bool) -> Option<(Vec<usize>, TokenStream)> {
    let trees: Vec<TokenTree> = tokens.clone().into_iter().collect();
    if test(&trees) {
        return Some((Vec::new(), tokens.clone()));
    }
    trees.iter().enumerate().find_map(|(index, tree)| {
        let TokenTree::Group(group) = tree else { return None };
        let (mut route, found) = find_block(&group.stream(), test)?;
        route.insert(0, index);
        Some((route, found))
    })
}

/// The place of the name in `let name`.
fn declaration(tokens: &[TokenTree], name: &str) -> Option<usize> {
    let is = |tree: &TokenTree, word: &str| matches!(tree, TokenTree::Ident(ident) if ident == word);
    tokens.windows(2).position(|pair| is(&pair[0], "let") && is(&pair[1], name)).map(|index| index + 1)
}

/// `if false { let __tracing_attr_fake_return … }`, then the body.
fn is_instrumented(tokens: &[TokenTree]) -> bool {
    let [.., TokenTree::Ident(condition), TokenTree::Group(guard), TokenTree::Group(_)] = tokens else { return false };
    condition == "false" && declaration(&Vec::from_iter(guard.stream()), "__tracing_attr_fake_return").is_some()
}

type Found = (Vec<usize>, TokenStream, Type, Option<Vec<Local>>);

/// `let` for each argument, then `let __ret: Output = { body };`.
fn inside_async_trait(contents: &TokenStream) -> Option<Found> {
    let (mut route, block) = find_block(contents, &|tokens| declaration(tokens, "__ret").is_some())?;
    if route.is_empty() {
        return None;
    }
    let tokens = Vec::from_iter(block.clone());
    let (index, body) = tokens.iter().enumerate().rev().find_map(|(index, tree)| match tree {
        TokenTree::Group(group) if group.delimiter() == Delimiter::Brace => Some((index, group.stream())),
        _ => None,
    })?;
    route.push(index);

    let statements = Block::parse_within.parse2(block).ok()?.into_iter();
    let mut locals: Vec<Local> =
        statements.filter_map(|s| if let Stmt::Local(local) = s { Some(local) } else { None }).collect();
    let Pat::Type(result) = locals.pop()?.pat else { return None };
    Some((route, body, *result.ty, Some(locals)))
}

/// Makes `self` in the attribute's expressions mean what `#[async_trait]` has renamed it to.
pub fn rename_self(tokens: TokenStream, renamed: &Ident) -> TokenStream {
    let mut trees = tokens.into_iter().peekable();
    let next = || {
        let tree = trees.next()?;
        let is_path = matches!(trees.peek(), Some(TokenTree::Punct(punct)) if punct.as_char() == ':');
        Some(match tree {
            TokenTree::Ident(ident) if ident == "self" && !is_path => {
                Ident::new(&renamed.to_string(), renamed.span().located_at(ident.span())).into()
            }
            TokenTree::Group(group) => regroup(&group, rename_self(group.stream(), renamed)),
            tree => tree,
        })
    };
    std::iter::from_fn(next).collect()
}
