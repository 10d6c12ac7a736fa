use resilience::resilient;

#[resilient(retry)]
fn fetch() -> std::io::Result<u32> {
    Ok(1)
}

fn main() {
    let _result = fetch();
}
