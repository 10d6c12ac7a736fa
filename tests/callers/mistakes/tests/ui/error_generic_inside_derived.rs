use resilience::{Classify, resilient};

#[derive(Classify)]
struct Wrapper<E>(E);

#[resilient(retry)]
async fn fetch<E>(make: fn() -> E) -> Result<u32, Wrapper<E>> {
    Err(Wrapper(make()))
}

fn main() {}
