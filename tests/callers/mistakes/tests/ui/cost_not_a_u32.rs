use resilience::resilient;

#[resilient(rate_limit(rate = 10), cost = items.len())]
async fn fetch(items: &[u32]) -> std::io::Result<u32> {
    Ok(items[0])
}

fn main() {}
