//! The future grows by a constant.

use std::hint::black_box;
use std::pin::pin;
use std::task::{Context, Waker};

use resilience::resilient;
use tests::Fault;

const MOST_GROWTH: usize = 400;

/// The bytes of a future that is waiting in its body, with what it holds on the heap.
fn footprint<F: Future>(make: impl Fn() -> F) -> usize {
    let mut cx = Context::from_waker(Waker::noop());
    // The first call sets up the registry, which is no part of any future.
    assert!(pin!(make()).poll(&mut cx).is_pending());
    let mut future = pin!(make());
    let heap = allocation_counter::measure(|| assert!(future.as_mut().poll(&mut cx).is_pending()));
    size_of::<F>() + usize::try_from(heap.bytes_current).unwrap()
}

macro_rules! footprints {
    ($(#[$attribute:meta])*) => {{
        $(#[$attribute])*
        async fn hold<const N: usize>(id: u64, name: &str) -> Result<usize, Fault> {
            let buffer = [0_u8; N];
            std::future::pending::<()>().await;
            Ok(black_box(&buffer).len() + name.len() + id as usize)
        }
        [footprint(|| hold::<8>(1, "a")), footprint(|| hold::<16_384>(1, "a"))]
    }};
}

#[tokio::test(start_paused = true)]
async fn the_future_is_at_most_400_bytes_larger_for_a_small_body_and_a_large_one() {
    let _guard = resilience::testing::isolate();
    let plain = footprints!();
    assert!(plain[1] > 16_384);
    let protected = [
        ("circuit", footprints!(#[resilient(circuit)])),
        ("retry", footprints!(#[resilient(retry)])),
        ("hedge", footprints!(#[resilient(hedge(after = "1s"), circuit, key = "tenant")])),
        (
            "everything",
            footprints!(#[resilient(
                circuit, retry, bulkhead, rate_limit(rate = 100), timeout = "1s", deadline = "5s", key = "tenant", cost = 2,
                fallback = |_| async { Ok(0) },
            )]),
        ),
    ];
    let growth = protected.map(|(name, sizes)| (name, [sizes[0] - plain[0], sizes[1] - plain[1]]));
    println!("{growth:?}");
    assert!(growth.iter().flat_map(|(_, growth)| growth).all(|&growth| growth <= MOST_GROWTH), "{growth:?}");
}
