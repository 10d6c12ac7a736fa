use resilience::resilient;

#[resilient(circuit, fallback)]
async fn fetch() -> std::io::Result<u32> {
    Ok(1)
}

fn main() {
    let _call = fetch();
}
