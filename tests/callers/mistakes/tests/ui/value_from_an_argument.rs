use resilience::resilient;

#[resilient(retry(max = retries))]
async fn fetch(retries: u32) -> std::io::Result<u32> {
    Ok(retries)
}

fn main() {}
