use resilience::{Bulkhead, resilient};

const POOL: Bulkhead = Bulkhead::new().concurrency(0);

#[resilient(bulkhead = POOL)]
async fn fetch() -> std::io::Result<u32> {
    Ok(1)
}

fn main() {}
