use resilience::resilient;

#[resilient(retry(3))]
async fn fetch() -> std::io::Result<u32> {
    Ok(1)
}

fn main() {
    let _call = fetch();
}
