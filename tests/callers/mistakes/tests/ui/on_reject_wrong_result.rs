use resilience::resilient;

#[resilient(circuit, on_reject = |rejection| rejection.to_string())]
async fn fetch() -> std::io::Result<u32> {
    Ok(1)
}

fn main() {
    let _call = fetch();
}
