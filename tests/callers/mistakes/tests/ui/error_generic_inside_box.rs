use resilience::resilient;

#[resilient(retry)]
async fn fetch<E: std::error::Error>(make: fn() -> E) -> Result<u32, Box<E>> {
    Err(Box::new(make()))
}

fn main() {}
