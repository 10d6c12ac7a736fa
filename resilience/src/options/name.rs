//! What may be the name of a policy or a state.

/// The longest name, in bytes.
pub(crate) const MAX_NAME: usize = 250;

/// Why the text cannot be a name, if it cannot. With a space at an end it would look like another name, yet not be it.
pub(crate) const fn name_mistake(text: &str) -> Option<&'static str> {
    if text.is_empty() {
        return Some("a name must not be empty");
    }
    if text.len() > MAX_NAME {
        return Some("a name must not be longer than 250 bytes");
    }
    let first = text.split_at(text.ceil_char_boundary(1)).0;
    let last = text.split_at(text.floor_char_boundary(text.len() - 1)).1;
    if is_space(first) || is_space(last) { Some("a name must not begin or end with a space") } else { None }
}

/// Whether one character is white space, or a space of no width. A `const fn` has no `chars` to decode it.
const fn is_space(character: &str) -> bool {
    let code = match *character.as_bytes() {
        [ascii] => ascii as u32,
        [high, low] => (high as u32 & 0x1f) << 6 | low as u32 & 0x3f,
        [high, middle, low] => (high as u32 & 0x0f) << 12 | (middle as u32 & 0x3f) << 6 | low as u32 & 0x3f,
        _ => return false,
    };
    matches!(char::from_u32(code), Some(found) if found.is_whitespace() || matches!(found, '\u{200b}' | '\u{feff}'))
}
