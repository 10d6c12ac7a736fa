use resilience::resilient;

#[resilient(rate_limit(burst = 5))]
async fn fetch() -> std::io::Result<u32> {
    Ok(1)
}

fn main() {
    let _call = fetch();
}
