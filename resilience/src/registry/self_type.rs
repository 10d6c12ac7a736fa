//! Reads a function's `Self` type from the type name of something inside it.
//!
//! A macro on a function cannot see the `impl` or the trait around it, nor even whether there is one. But an item inside
//! the function is named as the function is declared, `Client<_>::get`, and a closure as it is called, `Client<Eu>::get`.

/// The `Self` of a call, unless it is the only one that the function can have.
pub(super) fn self_type<'a>(item: &str, closure: &'a str) -> Option<&'a str> {
    let declared = owner(split_last(item, "::")?.0);
    owner(closure).filter(|called| Some(*called) != declared)
}

/// A path without the steps that `async` bodies add to it.
pub(super) fn without_closures(path: &str) -> String {
    path.replace(CLOSURE, "")
}

const CLOSURE: &str = "::{{closure}}";

/// The type, trait or module that has the function. The parameters of the function and of a trait are left behind.
fn owner(function: &str) -> Option<&str> {
    let (parent, _) = split_last(function.trim_end_matches(CLOSURE), "::")?;
    let last = split_last(parent, "::").map_or(parent, |(_, last)| last);
    let Some(inside) = last.strip_prefix('<').and_then(|last| last.strip_suffix('>')) else { return Some(parent) };
    Some(match inside.strip_prefix("impl ") {
        Some(header) => split_last(header, " for ").map_or(header, |(_, owner)| owner),
        None => split_last(inside, " as ").map_or(inside, |(owner, _)| owner),
    })
}

/// As `rsplit_once`, but only outside angle brackets.
fn split_last<'a>(text: &'a str, separator: &str) -> Option<(&'a str, &'a str)> {
    let mut depth = 0;
    text.char_indices().rev().find_map(|(index, letter)| {
        let (before, rest) = text.split_at(index);
        match letter {
            '>' if !before.ends_with('-') => depth += 1,
            '<' => depth -= 1,
            _ => {}
        }
        Some((before, rest.strip_prefix(separator).filter(|_| depth == 0)?))
    })
}
