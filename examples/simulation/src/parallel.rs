//! Spreads independent runs over the cores.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;

/// The result of `work` on each item, in the items' order.
pub fn map<T: Sync, R: Send + Sync>(items: &[T], work: impl Fn(&T) -> R + Sync) -> Vec<R> {
    let jobs: Vec<_> = items.iter().map(|item| (item, OnceLock::new())).collect();
    let next = AtomicUsize::new(0);
    thread::scope(|scope| {
        for _ in 0..thread::available_parallelism().map_or(1, usize::from) {
            scope.spawn(|| {
                while let Some((item, result)) = jobs.get(next.fetch_add(1, Ordering::Relaxed)) {
                    result.get_or_init(|| work(item));
                }
            });
        }
    });
    jobs.into_iter().filter_map(|(_, result)| result.into_inner()).collect()
}
