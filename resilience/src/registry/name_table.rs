//! Objects by name, where a name that comes back finds its old object if anyone still holds it.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Weak};

pub(super) struct NameTable<T> {
    current: BTreeMap<Arc<str>, Arc<T>>,
    retired: HashMap<Arc<str>, Weak<T>>,
    /// Dead entries are swept when `retired` has doubled, which keeps it in proportion to the living.
    sweep_at: usize,
}

impl<T> Default for NameTable<T> {
    fn default() -> Self {
        Self { current: BTreeMap::new(), retired: HashMap::new(), sweep_at: 0 }
    }
}

impl<T> NameTable<T> {
    pub fn get(&self, name: &str) -> Option<&Arc<T>> {
        self.current.get(name)
    }

    pub fn iter(&self) -> impl Iterator<Item = (&Arc<str>, &Arc<T>)> {
        self.current.iter()
    }

    /// The object of this name, if there is one or a retired one can be brought back.
    pub fn revive(&mut self, name: &Arc<str>) -> Option<Arc<T>> {
        if let Some(retired) = self.retired.remove(name).and_then(|weak| weak.upgrade()) {
            self.insert(name, retired);
        }
        self.get(name).cloned()
    }

    pub fn insert(&mut self, name: &Arc<str>, object: Arc<T>) {
        self.current.insert(name.clone(), object);
    }

    pub fn retire(&mut self, name: &Arc<str>) {
        let Some(object) = self.current.remove(name) else { return };
        if self.retired.len() >= self.sweep_at {
            self.retired.retain(|_, weak| weak.strong_count() > 0);
            self.sweep_at = 2 * self.retired.len() + 16;
        }
        self.retired.insert(name.clone(), Arc::downgrade(&object));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_retired_object_comes_back_while_it_is_held_however_many_dead_ones_are_swept() {
        let (mut table, held, name) = (NameTable::default(), Arc::new(0), Arc::from("held"));
        table.insert(&name, held.clone());
        table.retire(&name);
        for number in 1..1_000 {
            let name = number.to_string().into();
            table.insert(&name, Arc::new(number));
            table.retire(&name);
            assert!(table.retired.len() <= 18);
        }
        assert_eq!((table.revive(&name), table.revive(&"999".into())), (Some(held), None));
    }
}
