use resilience::resilient;

#[resilient(policy = "payments ")]
async fn fetch() -> std::io::Result<u32> {
    Ok(1)
}

fn main() {
    let _call = fetch();
}
