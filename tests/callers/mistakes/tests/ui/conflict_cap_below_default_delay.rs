use resilience::resilient;

#[resilient(retry(max_delay = "10ms"))]
async fn fetch() -> std::io::Result<u32> {
    Ok(1)
}

fn main() {
    let _call = fetch();
}
