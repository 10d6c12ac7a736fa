//! A lock whose readers write no memory that other threads use.
//!
//! Each stripe has a reference to the value, under a lock of its own. A writer takes those references back, which leaves
//! it the only one, and each reader fetches its own again when it next comes.

use std::sync::Arc;

use super::{Mutex, MutexGuard, Stripe, StripeSet, Striped};

pub(crate) struct ReadMostly<T> {
    loans: Striped<Mutex<Option<Arc<T>>>>,
    /// Locked before any loan.
    owner: Mutex<Owner<T>>,
}

struct Owner<T> {
    value: Arc<T>,
    lent_to: StripeSet,
}

impl<T> ReadMostly<T> {
    pub fn new(value: T) -> Self {
        Self {
            loans: Striped::wide(),
            owner: Mutex::new(Owner { value: Arc::new(value), lent_to: StripeSet::default() }),
        }
    }

    #[inline(always)]
    pub fn read<R>(&self, read: impl FnOnce(&T) -> R) -> R {
        let stripe = Stripe::current();
        let loan = Some(self.loans.get(stripe).lock()).filter(|loan| loan.is_some());
        let loan = loan.unwrap_or_else(|| self.lend(stripe));
        read(loan.as_ref().expect("it has been lent"))
    }

    #[cold]
    fn lend(&self, stripe: Stripe) -> MutexGuard<'_, Option<Arc<T>>> {
        let mut owner = self.owner.lock();
        self.loans.add_to(&mut owner.lent_to, stripe);
        let mut loan = self.loans.get(stripe).lock();
        *loan = Some(owner.value.clone());
        loan
    }

    pub fn write<R>(&self, write: impl FnOnce(&mut T) -> R) -> R {
        let mut owner = self.owner.lock();
        self.loans.among(std::mem::take(&mut owner.lent_to)).for_each(|loan| *loan.lock() = None);
        write(Arc::get_mut(&mut owner.value).expect("every loan was taken back"))
    }
}
