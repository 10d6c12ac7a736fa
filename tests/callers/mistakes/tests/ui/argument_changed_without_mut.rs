use resilience::resilient;

#[resilient(retry)]
async fn fetch(ids: Vec<u32>) -> std::io::Result<u32> {
    Ok(ids.pop().unwrap_or(0))
}

fn main() {}
