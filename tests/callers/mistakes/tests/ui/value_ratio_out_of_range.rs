use resilience::resilient;

#[resilient(circuit(failure_ratio = 50))]
async fn fetch() -> std::io::Result<u32> {
    Ok(1)
}

fn main() {
    let _call = fetch();
}
