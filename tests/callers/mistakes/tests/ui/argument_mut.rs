use resilience::resilient;

#[resilient(retry)]
async fn fetch(mut ids: impl Iterator<Item = u32>) -> std::io::Result<u32> {
    Ok(ids.next().unwrap_or(0))
}

fn main() {}
