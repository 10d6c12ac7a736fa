use resilience::resilient;

#[resilient(retry(backoff = "exponential"))]
async fn fetch() -> std::io::Result<u32> {
    Ok(1)
}

fn main() {
    let _call = fetch();
}
