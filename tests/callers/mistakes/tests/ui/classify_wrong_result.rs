use resilience::resilient;

#[resilient(retry, classify = |result| result.is_ok())]
async fn fetch() -> std::io::Result<u32> {
    Ok(1)
}

fn main() {
    let _call = fetch();
}
