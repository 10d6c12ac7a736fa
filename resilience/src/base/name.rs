//! The name in a rejection.
//!
//! An outage refuses calls by the million, and counting the references to one name would be much of what each costs.
//! So a name that is dropped is left with its thread, for the next rejection to take.

use std::cell::Cell;
use std::ops::Deref;
use std::sync::Arc;

thread_local! {
    static LAST: Cell<Option<Arc<str>>> = const { Cell::new(None) };
}

/// `None` only while it is dropped.
#[derive(Clone)]
pub(crate) struct Name(Option<Arc<str>>);

impl Name {
    #[inline]
    pub fn new(name: &Arc<str>) -> Self {
        let last = LAST.try_with(Cell::take).ok().flatten();
        Self(last.filter(|last| Arc::ptr_eq(last, name)).or_else(|| Some(name.clone())))
    }
}

impl Deref for Name {
    type Target = str;

    fn deref(&self) -> &str {
        self.0.as_deref().unwrap_or_default()
    }
}

impl std::fmt::Debug for Name {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        (**self).fmt(f)
    }
}

impl Drop for Name {
    #[inline]
    fn drop(&mut self) {
        self.0.take().into_iter().for_each(leave_with_thread);
    }
}

#[inline(never)]
fn leave_with_thread(name: Arc<str>) {
    let _ = LAST.try_with(|last| last.set(Some(name)));
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_thread_keeps_one_reference_which_only_the_same_name_takes() {
        let (orders, stock) = (Arc::from("orders"), Arc::from("stock"));
        drop([Name::new(&orders), Name::new(&orders)]);
        assert_eq!(Arc::strong_count(&orders), 2);
        let again = Name::new(&orders);
        assert_eq!((format!("{again:?}"), Arc::strong_count(&orders)), ("\"orders\"".into(), 2));
        drop(again);
        assert_eq!((&*Name::new(&stock), Arc::strong_count(&orders)), ("stock", 1));
    }
}
