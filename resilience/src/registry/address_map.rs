//! A map from constant strings that only grows, and is read without a lock or a write.

use once_cell::sync::OnceCell;

/// A binary tree that branches on the bits of a key's address. So equal strings at two addresses are two keys.
pub(super) struct AddressMap<T>(OnceCell<Box<Node<T>>>);

struct Node<T> {
    key: &'static str,
    value: T,
    branches: [AddressMap<T>; 2],
}

impl<T> AddressMap<T> {
    pub const fn new() -> Self {
        Self(OnceCell::new())
    }

    /// `make` runs under no lock, and in a race more than once.
    pub fn get_or_insert(&self, key: &'static str, make: impl Fn() -> T) -> &T {
        // Strings lie close together, so their addresses are scattered first.
        let mut turns = (key.as_ptr().addr() as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        let mut place = &self.0;
        loop {
            let node = place.get().unwrap_or_else(|| {
                let node = Box::new(Node { key, value: make(), branches: [Self::new(), Self::new()] });
                place.get_or_init(|| node)
            });
            if std::ptr::eq(node.key, key) {
                return &node.value;
            }
            turns = turns.rotate_left(1);
            place = &node.branches[turns as usize & 1].0;
        }
    }
}
