//! One way to protect a call, with its type erased around whole batches so that no call pays for the erasure.

use std::hint::black_box;
use std::ops::Range;
use std::task::{Context, Waker};

use tokio::runtime::Handle;

use crate::allocator;
use crate::dependency::{Reply, Request};

/// Makes protected calls. Each thread gets a clone, and clones share one policy.
pub trait Caller: Clone + Send + Sync + 'static {
    type Error;

    fn call(&mut self, request: Request) -> impl Future<Output = Result<u32, Self::Error>>;
}

impl<C, F, E> Caller for C
where
    C: Fn(Request) -> F + Clone + Send + Sync + 'static,
    F: Future<Output = Result<u32, E>>,
{
    type Error = E;

    fn call(&mut self, request: Request) -> impl Future<Output = Result<u32, E>> {
        self(request)
    }
}

/// Lets futures borrow a policy, so that no contender is charged for an `Arc` that is not its own.
pub fn leak<T>(policy: T) -> &'static T {
    Box::leak(Box::new(policy))
}

pub struct Contender {
    pub name: &'static str,
    caller: Box<dyn Batches>,
    succeeds: bool,
    can_wait: bool,
}

impl Contender {
    pub fn new(name: &'static str, caller: impl Caller) -> Self {
        Self { name, caller: Box::new(caller), succeeds: true, can_wait: true }
    }

    /// Opens the contender's circuit with real failures. From then on every call must be refused.
    pub fn tripped(mut self) -> Self {
        self.succeeds = false;
        self.run(0..100, Reply::Failure);
        self
    }

    /// Its body blocks, so a call is never parked.
    pub fn blocking(self) -> Self {
        Self { can_wait: false, ..self }
    }

    pub fn succeeds(&self) -> bool {
        self.succeeds
    }

    /// Makes one call for each id, one after another, and asserts each outcome.
    pub fn run(&self, ids: Range<u32>, reply: Reply) {
        let mut batch = Some(ids);
        self.run_batches(&mut || batch.take(), reply);
    }

    /// As `run`, for each batch of ids that `next` gives.
    pub fn run_batches(&self, next: &mut dyn FnMut() -> Option<Range<u32>>, reply: Reply) {
        self.caller.run(self, next, reply);
    }

    /// The bytes, future and heap, that `calls` calls hold while they wait for the dependency.
    pub fn parked_bytes(&self, calls: usize) -> isize {
        if self.can_wait { self.caller.parked_bytes(calls) } else { 0 }
    }
}

trait Batches: Sync {
    fn run(&self, contender: &Contender, next: &mut dyn FnMut() -> Option<Range<u32>>, reply: Reply);
    fn parked_bytes(&self, calls: usize) -> isize;
}

impl<C: Caller> Batches for C {
    fn run(&self, contender: &Contender, next: &mut dyn FnMut() -> Option<Range<u32>>, reply: Reply) {
        let &Contender { name, succeeds, .. } = contender;
        let mut caller = self.clone();
        Handle::current().block_on(async {
            while let Some(ids) = next() {
                for id in ids {
                    let outcome = caller.call(Request { id: black_box(id), reply: black_box(reply) }).await;
                    assert!(outcome.ok() == succeeds.then_some(id), "{name}: wrong outcome");
                }
            }
        });
    }

    fn parked_bytes(&self, calls: usize) -> isize {
        let mut callers = vec![self.clone(); calls];
        let mut parked = Vec::with_capacity(calls);
        let before = allocator::live_bytes();
        for (caller, id) in callers.iter_mut().zip(0..) {
            let mut call = Box::pin(caller.call(Request { id, reply: Reply::Never }));
            // Outside `block_on`, whose cooperative budget could stop a call short of the dependency.
            assert!(call.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_pending());
            parked.push(call);
        }
        allocator::live_bytes() - before
    }
}
