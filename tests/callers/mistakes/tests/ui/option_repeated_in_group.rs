use resilience::resilient;

#[resilient(retry(max = 1, max = 2))]
async fn fetch() -> std::io::Result<u32> {
    Ok(1)
}

fn main() {
    let _call = fetch();
}
