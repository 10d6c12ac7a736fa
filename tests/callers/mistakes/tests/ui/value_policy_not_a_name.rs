use resilience::resilient;

#[resilient(policy = 3)]
async fn fetch() -> std::io::Result<u32> {
    Ok(1)
}

fn main() {
    let _call = fetch();
}
