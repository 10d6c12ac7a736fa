//! What calls allocate and hold, and whether state grows with use.

use crate::allocator;
use crate::contender::Contender;
use crate::dependency::Reply;
use crate::ours;

/// Calls over which allocations are averaged, after as many again have set up whatever is made on first use.
const COUNTED_CALLS: u32 = 10_000;

/// Few enough that all get a slot in the bulkhead.
const PARKED_CALLS: usize = 64;

pub struct Footprint {
    /// Per successful call, ready and pending.
    pub allocations: [f64; 2],
    pub parked_bytes: isize,
}

impl Footprint {
    pub fn allocates(&self) -> bool {
        self.allocations.iter().any(|&count| count > 0.0)
    }
}

pub fn footprint(contender: &Contender) -> Footprint {
    Footprint {
        allocations: [Reply::Ready, Reply::Pending].map(|reply| allocations_per_call(contender, reply)),
        parked_bytes: contender.parked_bytes(PARKED_CALLS) / PARKED_CALLS as isize,
    }
}

fn allocations_per_call(contender: &Contender, reply: Reply) -> f64 {
    // Read between batches, which leaves out the cost of cloning the caller and of entering the runtime.
    let mut counts = Vec::with_capacity(3);
    let mut next_batch = || {
        counts.push(allocator::allocations());
        (counts.len() < 3).then_some(0..COUNTED_CALLS)
    };
    contender.run_batches(&mut next_batch, reply);
    (counts[2] - counts[1]) as f64 / f64::from(COUNTED_CALLS)
}

/// Live heap early and late in a long run.
pub struct Growth {
    pub bytes: [(&'static str, isize); 2],
    pub fault: Option<&'static str>,
}

pub fn circuit_growth() -> Growth {
    let [early, late] = live_heap_after([1_000, 10_000_000], ours::lone_circuit);
    Growth {
        bytes: [("a policy and its circuit, after 1,000 calls", early), ("after 10 million calls", late)],
        fault: (late > early).then_some("a circuit's memory grew with its calls"),
    }
}

pub fn key_growth() -> Growth {
    const KEYS: u32 = 10_000;
    let [early, late] = live_heap_after([KEYS, 10_000_000], ours::new_key_each_call);
    Growth {
        bytes: [
            ("each idle key, after 10,000 keys", early / KEYS as isize),
            ("all keys, after 10 million distinct keys", late),
        ],
        fault: None,
    }
}

/// The heap that a new contender holds after each total of calls.
fn live_heap_after(totals: [u32; 2], build: fn() -> Contender) -> [isize; 2] {
    let before = allocator::live_bytes();
    let contender = build();
    [0..totals[0], totals[0]..totals[1]].map(|ids| {
        contender.run(ids, Reply::Ready);
        allocator::live_bytes() - before
    })
}
