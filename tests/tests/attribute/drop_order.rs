//! Locals and arguments are dropped in the plain function's order.

use futures_util::FutureExt;
use resilience::resilient;
use tests::{Fault, Recorder};

struct Noisy(&'static str, Recorder<&'static str>);

impl Noisy {
    fn touch(&self) {}
}

impl Drop for Noisy {
    fn drop(&mut self) {
        self.1.push(self.0);
    }
}

#[derive(Clone, Copy)]
enum End {
    Return,
    Cancel,
    NeverPolled,
}

macro_rules! drops_under {
    ($(#[$attribute:meta])*) => {{
        struct Receiver(Noisy);
        impl Receiver {
            $(#[$attribute])*
            #[allow(unused_variables, clippy::too_many_arguments)]
            async fn run(self, a: Noisy, _: Noisy, (c, d): (Noisy, Noisy), _e: Noisy, f: Noisy, g: Noisy, end: End) -> Result<(), Fault> {
                let _local = Noisy("local", a.1.clone());
                for argument in [&d, &g, &self.0, &c] {
                    argument.touch();
                }
                if matches!(end, End::Cancel) {
                    std::future::pending::<()>().await;
                }
                Ok(())
            }
        }
        [End::Return, End::Cancel, End::NeverPolled].map(|end| {
            let log = Recorder::default();
            let new = |name| Noisy(name, log.clone());
            let call = Receiver(new("self")).run(new("a"), new("_"), (new("c"), new("d")), new("e"), new("f"), new("g"), end);
            match end {
                End::NeverPolled => drop(call),
                _ => drop(call.now_or_never()),
            }
            log.take()
        })
    }};
}

#[tokio::test]
async fn on_return_and_on_cancellation_the_order_is_the_plain_functions() {
    let plain = drops_under!();
    assert_eq!(plain[0], ["local", "g", "f", "e", "d", "c", "_", "a", "self"]);
    assert_eq!(drops_under!(#[resilient(circuit)]), plain);
    assert_eq!(drops_under!(#[resilient(retry)]), plain);
}

#[tokio::test]
async fn the_slot_is_freed_only_after_the_body_and_its_arguments_are_dropped() {
    struct Witness(Recorder<bool>);
    impl Drop for Witness {
        fn drop(&mut self) {
            self.0.push(matches!(other().now_or_never(), Some(Err(Fault::Rejected(_)))));
        }
    }
    #[resilient(bulkhead(name = "drop_order", concurrency = 1, queue = 0))]
    async fn hang(argument: Witness) -> Result<(), Fault> {
        let _local = Witness(argument.0.clone());
        std::future::pending().await
    }
    #[resilient(bulkhead = "drop_order")]
    async fn other() -> Result<(), Fault> {
        Ok(())
    }
    let was_held = Recorder::default();
    assert_eq!(hang(Witness(was_held.clone())).now_or_never(), None);
    assert_eq!(was_held.take(), [true, true]);
    assert_eq!(other().await, Ok(()));
}
