use resilience::resilient;

#[resilient(timeout = "5s", deadline = "1s")]
async fn fetch() -> std::io::Result<u32> {
    Ok(1)
}

fn main() {
    let _call = fetch();
}
